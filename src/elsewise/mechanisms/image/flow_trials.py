"""Trials on held-out images, which settle what part a trained flow takes in counterfactuals."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from elsewise.data.rows import Rows
from elsewise.mechanisms.image.parent_effects import ImageEffects
from elsewise.randomness import torch_generator
from elsewise.stats.least_squares import least_squares
from elsewise.training.budget import Budget
from elsewise.training.stage import clearly_lower

if TYPE_CHECKING:
    from elsewise.mechanisms.image.flow_matching import FlowMatching

_TRIAL_GUIDANCE, _MAX_GUIDANCE = 0.25, 0.35
_TRIAL_CASES = 192
# Wrong parents raise the loss by 20% or more on digits, faces and shapes, and under 1% if idle.
_MIN_LOSS_FROM_WRONG_PARENTS = 0.02


class FlowTrials:
    def __init__(self, mechanism: "FlowMatching", effects: ImageEffects) -> None:
        self.mechanism, self.effects, self.flow = mechanism, effects, mechanism.flow

    def decide(self, held_out: Rows, budget: Budget) -> None:
        mechanism, held_out = self.mechanism, held_out.at_most(_TRIAL_CASES)
        is_needed = self._leftover_depends_on_parents(held_out, budget.part("test", 0.3))
        if is_needed and self.effects.gain.strengths.any():
            self._find_parents_that_act_by_gain(held_out.at_most(max(16, 2**17 // mechanism.size)))
            is_needed = not mechanism.acts_by_gain.all()
        mechanism.flow_edits.fill_(is_needed)
        if is_needed:
            self._calibrate_guidance(held_out, budget.part("guidance", 0.7))

    def _standard(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The rows' standard images, and their features."""
        features = self.mechanism.features(rows.parents, len(rows))
        return self.effects.remove(self.mechanism.scaling(rows.value), features), features

    def _loss(self, standard: Tensor, features: Tensor, seed: int) -> Tensor:
        return self.flow.loss(standard, self.mechanism.condition(features), torch_generator(seed))

    def _leftover_depends_on_parents(self, held_out: Rows, budget: Budget) -> bool:
        """Whether the flow finds cases odd once only their mean has moved to other parents'."""
        real, moved, clock = [], [], budget.clock()
        for step, (rows, donors) in enumerate(self.mechanism.swaps(held_out + held_out[::-1])):
            if step > 1 and clock.has_run_out(step):
                break
            standard, old = self._standard(rows)
            new = self.mechanism.features(donors.parents, len(rows))
            shifted = standard - self.effects.mean(old) + self.effects.mean(new)
            real.append(self._loss(standard, old, step))
            moved.append(self._loss(shifted, new, step))
        tolerated = (1 + _MIN_LOSS_FROM_WRONG_PARENTS) * torch.cat(real)
        return clearly_lower(tolerated, torch.cat(moved), standard_errors=1.0)

    def _find_parents_that_act_by_gain(self, rows: Rows) -> None:
        """Those whose effect on the mean is mostly the gain's, and that the flow hardly uses."""
        mechanism, effects, (standard, features) = (
            self.mechanism,
            self.effects,
            self._standard(rows),
        )
        is_hidden = features.new_zeros(features.shape[1], dtype=torch.bool)
        tolerated = (1 + _MIN_LOSS_FROM_WRONG_PARENTS) * self._loss(standard, features, 0).mean()
        for position, (name, values) in enumerate(rows.parents.items()):
            others = rows.parents | {name: values.roll(len(rows) // 3, 0)}
            swapped = mechanism.features(others, len(rows))
            left = (effects.mean(swapped) - effects.mean(features)).norm()
            whole = (effects.expected(swapped) - effects.expected(features)).norm()
            if left < whole / 2 and self._loss(standard, swapped, 0).mean() < tolerated:
                mechanism.acts_by_gain[position] = True
                is_hidden |= (swapped != features).any(0)
        centred = (features - features.mean(0)).double().cpu()
        following = least_squares(centred * ~is_hidden.cpu(), centred).to(features)
        mechanism.visible_step.copy_(following.where(is_hidden, mechanism.visible_step))

    def _calibrate_guidance(self, held_out: Rows, budget: Budget) -> None:
        """As much as makes edits go, on average, as far as the mean image does.

        Categories are left as they are, unless there is nothing else: their edits are large, and
        would hide a shortfall in the others.
        """
        mechanism, kinds = self.mechanism, self.mechanism.parent_kinds
        names = [name for name, kind in kinds.items() if kind.is_ordered] or list(kinds)
        asked, achieved, clock = 0.0, [0.0, 0.0], budget.clock()
        for step, (rows, donors) in enumerate(mechanism.swaps(held_out)):
            if step and clock.has_run_out(step):
                break
            standard, old = self._standard(rows)
            swapped = rows.parents | {name: donors.parents[name] for name in names}
            new = mechanism.as_the_flow_sees(old, mechanism.features(swapped, len(rows)))
            direction = self.effects.mean(new) - self.effects.mean(old)
            asked += float(direction.square().sum())
            for trial, guidance in enumerate((0.0, _TRIAL_GUIDANCE)):
                self.flow.guidance.fill_(guidance)
                edited = self.flow.edit(
                    standard, mechanism.condition(old), mechanism.condition(new)
                )
                achieved[trial] += float(((edited - standard) * direction).sum())
        plain, guided = achieved
        needed = _TRIAL_GUIDANCE * (asked - plain) / (guided - plain) if guided > plain else 0.0
        self.flow.guidance.fill_(min(max(needed, 0.0), _MAX_GUIDANCE))
