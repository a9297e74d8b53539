"""The centre and spread of a value given its parents, as simple as the rows allow."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

from elsewise.networks.regression import GaussNewton, RegressionNetwork
from elsewise.training.budget import Budget
from elsewise.training.stage import clearly_lower

# Student's t with this many degrees of freedom shrugs off outliers, yet loses almost
# nothing when the noise is Gaussian.
_DEGREES = 10.0
_LOG_SCALES = (-16.0, 6.0)
_EVIDENCE_TO_BEND = 2.0


@dataclass
class Targets:
    """Inputs and standardised values. `side` is -1 or 1 where the value is only a bound."""

    x: Tensor
    y: Tensor
    side: Tensor

    def loss(self, location: Tensor, log_scale: Tensor) -> Tensor:
        log_scale = log_scale.clamp(*_LOG_SCALES)
        residual = (self.y - location) / log_scale.exp()
        seen = log_scale + (_DEGREES + 1) / 2 * torch.log1p(residual**2 / _DEGREES)
        if not self.side.any():
            return seen
        return torch.where(self.side == 0, seen, -torch.special.log_ndtr(-self.side * residual))

    def derivatives(self, location: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss's slope and curvature by the location, and its slope by the log scale."""
        scale = log_scale.clamp(*_LOG_SCALES).exp()
        residual = (self.y - location) / scale
        weight = (_DEGREES + 1) / (_DEGREES + residual**2)
        pull, by_scale = weight * residual, 1 - weight * residual**2
        if self.side.any():
            bound, gap = self.side != 0, -self.side * residual
            hazard = (-(gap**2) / 2 - torch.special.log_ndtr(gap)).exp() / math.sqrt(2 * math.pi)
            pull = torch.where(bound, hazard * self.side, pull)
            weight = torch.where(bound, (hazard * (hazard + gap)).clamp(1e-6, 1), weight)
            by_scale = torch.where(bound, hazard * gap, by_scale)
        return -pull / scale, weight / scale**2, by_scale


class LocationScale(nn.Module):
    """Starts as a straight line with constant spread, and bends each only on good evidence."""

    limits: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.location = RegressionNetwork(inputs, units=16, shrink_slopes=False)
        self.log_scale = RegressionNetwork(inputs, units=5, shrink_slopes=True)
        self.register_buffer("limits", torch.zeros(2, inputs, dtype=torch.float64))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.location(x), self.log_scale(self._within_limits(x)).clamp(*_LOG_SCALES)

    def fit(
        self, train: Targets, held_out: Targets, generator: Generator | None, budget: Budget
    ) -> bool:
        """Keep the form with the best evidence. False if the budget left some form untried."""
        self.limits = torch.stack([train.x.amin(0), train.x.amax(0)])
        # An enormous precision pins the spread's slopes at zero until it is allowed to vary.
        self.log_scale.precisions[1:] = 1e30
        self.descend(train, 1)
        self.log_scale.weights[0] = (train.y - self.location(train.x)).std().clamp(min=1e-7).log()
        best, best_evidence = self, self.descend(train, 30)
        if not self.location.inputs or len(train.y) < 30:
            return True
        clock, steps = budget.clock(), itertools.count()

        def is_out_of_time() -> bool:
            return clock.has_run_out(next(steps))

        def try_bending(start: LocationScale, part: str) -> LocationScale:
            nonlocal best, best_evidence
            candidate = copy.deepcopy(start)
            getattr(candidate, part).bend(train.x, generator)
            evidence = candidate.descend(train, 60, is_out_of_time)
            margin = _EVIDENCE_TO_BEND * (candidate.bends - best.bends)
            if evidence > best_evidence + margin and not clearly_lower(
                held_out.loss(*best(held_out.x)), held_out.loss(*candidate(held_out.x))
            ):
                best, best_evidence = candidate, evidence
            return candidate

        try:
            curved = try_bending(self, "location")
            try_bending(curved, "log_scale")
            if best.log_scale.is_bent:
                try_bending(self, "log_scale")
        except TimeoutError:
            # A half-fitted form is never compared, so the clock cannot favour one.
            return False
        finally:
            self.load_state_dict(best.state_dict())
        return True

    @property
    def bends(self) -> int:
        return self.location.is_bent + self.log_scale.is_bent

    def descend(
        self, rows: Targets, steps: int, is_out_of_time: Callable[[], bool] | None = None
    ) -> float:
        """Alternate steps on both networks until they settle; returns the log evidence."""
        location = GaussNewton(self.location, rows.x)
        log_scale = GaussNewton(self.log_scale, self._within_limits(rows.x))
        information = torch.full_like(rows.y, 2.0)
        history = []
        for step in range(steps):
            if is_out_of_time is not None and is_out_of_time():
                raise TimeoutError
            adapt = step >= 8
            slope, curvature, _ = rows.derivatives(location.output, log_scale.output)
            location.step(
                lambda output: rows.loss(output, log_scale.output).sum(), slope, curvature, adapt
            )
            *_, slope = rows.derivatives(location.output, log_scale.output)
            log_scale.step(
                lambda output: rows.loss(location.output, output).sum(), slope, information, adapt
            )
            fit = -float(rows.loss(location.output, log_scale.output).sum())
            history.append(fit - location.occam_factor - log_scale.occam_factor)
            min_steps, window, tolerance = (16, 5, 0.5) if self.bends else (2, 2, 0.01)
            recent = history[-window:]
            if step >= min_steps and max(recent) - min(recent) < tolerance:
                break
        return history[-1]

    def _within_limits(self, x: Tensor) -> Tensor:
        # A log scale extrapolated in a straight line would grow exponentially.
        return x.clamp(self.limits[0], self.limits[1])
