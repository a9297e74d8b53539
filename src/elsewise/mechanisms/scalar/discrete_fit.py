"""A generalised linear model by penalised likelihood, and how sure that fit is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from elsewise.mechanisms.variants import sandwich_changes
from elsewise.stats.ridge import learned_precisions

_LEVELS_PRECISION = 1 / 25
_POOLING_ROUNDS = 4
# The variants need a matrix of this side, and a table of rows by weights.
_MAX_VARIED_WEIGHTS, _MAX_SCORES = 2500, 2**26


@dataclass
class DiscreteFit:
    """predictors = x·slopes + level_effects[places] + offset. `solve` sets the weights in place.

    Attributes:
        places: For each pooled parent, each row's place in `level_effects`.
        level_counts: The number of levels of each pooled parent.
        levels: The likelihood's own weights, such as thresholds.
        log_mass: From the predictors to each row's log likelihood.
        slope_penalty: From slopes to their negative log prior.
    """

    x: Tensor
    places: Sequence[Tensor]
    level_counts: list[int]
    offset: Tensor | float
    slopes: Tensor
    levels: Tensor
    level_effects: Tensor
    level_precisions: Tensor
    log_mass: Callable[[Tensor], Tensor]
    slope_penalty: Callable[[Tensor], Tensor]

    def solve(self) -> None:
        anchor = self.levels.detach().clone()
        self._descend(anchor)
        for _ in range(_POOLING_ROUNDS if self.places else 0):
            self._learn_pooling()
            self._descend(anchor)

    def predictors(self) -> Tensor:
        effects = (self.level_effects[places] for places in self.places)
        return sum(effects, self.x @ self.slopes + self.offset)

    def vary(
        self,
        layers: Mapping[Tensor, Tensor],
        level_scores: Tensor,
        multipliers: Tensor,
        generator: Generator | None,
    ) -> tuple[dict[Tensor, Tensor], float] | None:
        """The weights' changes for each column of `multipliers`, and the loss of left-out rows.

        `layers` has the weights of any linear layer behind `offset`, with that layer's inputs.
        `level_scores` has the slope of each row's log mass by each of `levels`.
        """
        varied, count = [self.slopes, *layers, self.level_effects, self.levels], len(self.x)
        sizes = [weights.numel() for weights in varied]
        if sum(sizes) > _MAX_VARIED_WEIGHTS or sum(sizes) * count > _MAX_SCORES:
            return None
        by_predictor = _gradient(self.log_mass, self.predictors()).float()
        by_level = torch.zeros(count, *self.level_effects.shape, dtype=torch.float32)
        for places in self.places:
            by_level[torch.arange(count), places] = by_predictor
        scores = [
            self.x.float()[:, :, None] * by_predictor[:, None],
            *(by_predictor[:, :, None] * inputs.float()[:, None] for inputs in layers.values()),
            by_level,
            level_scores.float(),
        ]
        # A Gaussian prior stands in for each slope's own, and pulls it as hard.
        slopes = self.slopes.abs().clamp(min=1e-6)
        precisions = [
            _gradient(self.slope_penalty, slopes) / slopes,
            *map(torch.ones_like, layers),
            self.level_precisions[:, None].expand_as(self.level_effects),
            torch.full_like(self.levels, _LEVELS_PRECISION),
        ]
        steps, optimism = sandwich_changes(
            torch.cat([part.flatten(1) for part in scores], 1),
            torch.cat([part.flatten().double() for part in precisions]),
            multipliers,
            generator,
        )
        loss = optimism - float(self.log_mass(self.predictors()).sum())
        return dict(zip(varied, steps.split(sizes), strict=True)), loss

    def _descend(self, anchor: Tensor) -> None:
        weights = self.slopes, self.levels, self.level_effects
        optimiser = torch.optim.LBFGS(
            [parameter for parameter in weights if parameter.numel()],
            max_iter=60,
            history_size=10,
            tolerance_change=1e-3 / len(self.x),
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimiser.zero_grad()
            prior = self.slope_penalty(self.slopes)
            prior = prior + _LEVELS_PRECISION * (self.levels - anchor).square().sum() / 2
            prior = prior + (self.level_precisions @ self.level_effects**2).sum() / 2
            loss = (prior - self.log_mass(self.predictors()).sum()) / len(self.x)
            loss.backward()
            return loss.detach()

        optimiser.step(objective)

    def _learn_pooling(self) -> None:
        # One curvature serves all rows, as a level's own few would give a poor one.
        curvature = _gradient(self.log_mass, self.predictors()).square().mean(0)
        rows = torch.cat([*self.places]).bincount(minlength=len(self.level_effects))[:, None]
        determined = 1 / (1 + self.level_precisions[:, None] / (rows * curvature))
        parents = torch.repeat_interleave(torch.tensor(self.level_counts))
        learned = learned_precisions(determined.sum(1), self.level_effects.square().sum(1), parents)
        self.level_precisions.copy_(learned.clamp(0.05, 1e4))


@torch.enable_grad()
def _gradient(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    at = at.detach().requires_grad_()
    return torch.autograd.grad(function(at).sum(), at)[0]
