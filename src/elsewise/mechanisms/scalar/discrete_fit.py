"""How a mechanism for categories, levels or counts is fitted, and how sure that fit is."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from elsewise.data.rows import Rows
from elsewise.mechanisms.variants import Assessment, as_variants, sandwich_changes

if TYPE_CHECKING:
    from elsewise.mechanisms.scalar.discrete import Discrete

_LEVELS_PRECISION = 1 / 25
_POOLING_ROUNDS = 4
# The variants need a matrix of this side, and a table of rows by weights.
_MAX_VARIED_WEIGHTS, _MAX_SCORES = 2500, 2**26


class DiscreteFit:
    def __init__(self, mechanism: "Discrete", rows: Rows) -> None:
        self.mechanism, self.rows = mechanism, rows
        self.x = mechanism.terms(mechanism.features.of(rows))
        self.places = mechanism.level_places({name: rows.parent(name) for name in mechanism.pooled})
        is_reading = bool(mechanism.features.embedded)
        correction = None if is_reading else mechanism.correction(rows.parents, len(rows))
        self.offset = 0.0 if correction is None else correction.detach()

    def solve(self) -> None:
        anchor = self.mechanism.levels.detach().clone()
        self._descend(anchor)
        for _ in range(_POOLING_ROUNDS if self.places else 0):
            self._learn_pooling()
            self._descend(anchor)

    def assess(self, multipliers: Tensor) -> Assessment | None:
        mechanism, count = self.mechanism, len(self.rows)
        inputs = {mechanism.slopes: self.x}
        if mechanism.network is not None and mechanism.is_corrected:
            hidden = mechanism.network[:-1](mechanism.features(self.rows.parents, count))
            inputs[mechanism.network[-1].weight] = hidden  # type: ignore[index]
        varied = [*inputs, mechanism.level_effects, mechanism.levels]
        sizes = [weights.numel() for weights in varied]
        if sum(sizes) > _MAX_VARIED_WEIGHTS or sum(sizes) * count > _MAX_SCORES:
            return None
        predictors = self._predictors()
        by_predictor = self._slopes(predictors).float()
        by_level = torch.zeros(count, *mechanism.level_effects.shape, dtype=torch.float32)
        for places in self.places:
            by_level[torch.arange(count), places] = by_predictor
        line, *network = (x.float()[:, :, None] * by_predictor[:, None] for x in inputs.values())
        scores = [line, *(part.mT for part in network), by_level]
        scores.append(mechanism.level_scores(self.rows.value, predictors).float())
        precisions = [
            self._slope_precisions(),
            *(torch.full((part[0].numel(),), 1.0) for part in network),
            mechanism.level_precisions[:, None].expand_as(mechanism.level_effects),
            torch.full_like(mechanism.levels, _LEVELS_PRECISION),
        ]
        steps, optimism = sandwich_changes(
            torch.cat([part.flatten(1) for part in scores], 1),
            torch.cat([part.flatten().double() for part in precisions]),
            multipliers,
            self.rows.generator,
        )
        loss = optimism - float(mechanism.log_mass(self.rows.value, predictors).sum())
        counts = self.rows.value.unique(return_counts=True)[1].double()
        without_parents = -float(counts @ (counts / count).log())
        return Assessment(
            as_variants(mechanism, dict(zip(varied, steps.split(sizes), strict=True))),
            1 - loss / without_parents if without_parents else torch.nan,
        )

    def _predictors(self) -> Tensor:
        effects = (self.mechanism.level_effects[places] for places in self.places)
        return sum(effects, self.x @ self.mechanism.slopes + self.offset)

    @torch.enable_grad()
    def _slopes(self, predictors: Tensor) -> Tensor:
        """Of each row's log mass, by its predictors."""
        predictors = predictors.detach().requires_grad_()
        total = self.mechanism.log_mass(self.rows.value, predictors).sum()
        return torch.autograd.grad(total, predictors)[0]

    @torch.enable_grad()
    def _slope_precisions(self) -> Tensor:
        """Those of the Gaussian prior that pulls each slope as hard as its own prior does."""
        slopes = self.mechanism.slopes
        kept = slopes.detach().clone()
        slopes.data.copy_(kept.abs().clamp(min=1e-6))
        precisions = (
            torch.autograd.grad(self.mechanism.slope_penalty(), slopes)[0] / slopes.detach()
        )
        slopes.data.copy_(kept)
        return precisions

    def _descend(self, anchor: Tensor) -> None:
        mechanism, count = self.mechanism, len(self.rows)
        weights = mechanism.slopes, mechanism.levels, mechanism.level_effects
        optimiser = torch.optim.LBFGS(
            [parameter for parameter in weights if parameter.numel()],
            max_iter=60,
            history_size=10,
            tolerance_change=1e-3 / count,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimiser.zero_grad()
            prior = mechanism.slope_penalty()
            prior = prior + _LEVELS_PRECISION * (mechanism.levels - anchor).square().sum() / 2
            prior = prior + (mechanism.level_precisions @ mechanism.level_effects**2).sum() / 2
            loss = (prior - mechanism.log_mass(self.rows.value, self._predictors()).sum()) / count
            loss.backward()
            return loss.detach()

        optimiser.step(objective)

    def _learn_pooling(self) -> None:
        """Each parent's precision moves to Σγ / Σeffect², as in `Ridge.by_evidence`."""
        mechanism = self.mechanism
        # One curvature serves all rows, as a level's own few would give a poor one.
        curvature = self._slopes(self._predictors()).square().mean(0)
        sizes = list(mechanism.pooled.values())
        rows = torch.cat(self.places).bincount(minlength=sum(sizes))[:, None]
        determined = 1 / (1 + mechanism.level_precisions[:, None] / (rows * curvature))
        parts = (mechanism.level_precisions, determined, mechanism.level_effects)
        for precisions, shares, effects in zip(*(part.split(sizes) for part in parts), strict=True):
            precisions.fill_((shares.sum() / (effects.square().sum() + 1e-9)).clamp(0.05, 1e4))
