"""A robust fit of a value's centre and spread given its parents, as simple as the rows allow."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

from elsewise.mechanisms.variants import sandwich_changes
from elsewise.networks.regression import GaussNewton, RegressionNetwork
from elsewise.training.stage import clearly_lower

# Student's t with this many degrees of freedom shrugs off outliers, yet loses almost
# nothing when the noise is Gaussian.
_DEGREES = 10.0
_LOG_SCALES = (-16.0, 6.0)
_EVIDENCE_TO_BEND = 2.0

Tick = Callable[[], None]
"""Called before each step. It raises `TimeoutError` once the time is up."""


@dataclass
class Targets:
    """Inputs and standardised values. `side` is -1 or 1 where the value is only a bound."""

    x: Tensor
    y: Tensor
    side: Tensor

    def __getitem__(self, rows: Tensor) -> "Targets":
        return Targets(self.x[rows], self.y[rows], self.side[rows])

    def less(self, offset: Tensor) -> "Targets":
        return Targets(self.x, self.y - offset, self.side)

    def loss(self, location: Tensor, log_scale: Tensor) -> Tensor:
        log_scale = log_scale.clamp(*_LOG_SCALES)
        residual = (self.y - location) / log_scale.exp()
        seen = log_scale + (_DEGREES + 1) / 2 * torch.log1p(residual**2 / _DEGREES)
        if not self.side.any():
            return seen
        return torch.where(self.side == 0, seen, -torch.special.log_ndtr(-self.side * residual))

    def derivatives(
        self, location: Tensor, log_scale: Tensor, is_robust: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss's slope and curvature by the location, and its slope by the log scale."""
        scale = log_scale.clamp(*_LOG_SCALES).exp()
        residual = (self.y - location) / scale
        weight = (_DEGREES + 1) / (_DEGREES + residual**2) if is_robust else torch.ones_like(scale)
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
        return self.location(x), self.log_spread(x)

    def log_spread(self, x: Tensor) -> Tensor:
        return self.log_scale(self.within_limits(x)).clamp(*_LOG_SCALES)

    def fit_straight(self, rows: Targets) -> None:
        self.limits = torch.stack([rows.x.amin(0), rows.x.amax(0)])
        # An enormous precision pins the spread's slopes at zero until it is allowed to vary.
        self.log_scale.precisions[1:] = 1e30
        self.descend(rows, 1)
        self.log_scale.weights[0] = (rows.y - self.location(rows.x)).std().clamp(min=1e-7).log()
        self.descend(rows, 30)

    def try_bending(
        self, train: Targets, held_out: Targets, generator: Generator | None, tick: Tick
    ) -> None:
        """Keep the form with the best evidence, unless the held-out rows speak against it."""
        best, best_evidence = self, self.descend(train, 30)

        def bent(start: LocationScale, part: str) -> LocationScale:
            nonlocal best, best_evidence
            candidate = copy.deepcopy(start)
            getattr(candidate, part).bend(train.x, generator)
            evidence = candidate.descend(train, 60, tick)
            margin = _EVIDENCE_TO_BEND * (candidate.bends - best.bends)
            if evidence > best_evidence + margin and not clearly_lower(
                held_out.loss(*best(held_out.x)), held_out.loss(*candidate(held_out.x))
            ):
                best, best_evidence = candidate, evidence
            return candidate

        try:
            bent(bent(self, "location"), "log_scale")
            if best.log_scale.is_bent:
                bent(self, "log_scale")
        finally:
            # A half-fitted form is never compared, so the clock cannot favour one.
            self.load_state_dict(best.state_dict())

    def try_bending_spread(self, errors: Targets, generator: Generator | None, tick: Tick) -> None:
        """The same for the spread alone, around a mean that is already taken out."""
        evidence, candidate = self.descend(errors, 30, is_centred=True), copy.deepcopy(self)
        candidate.log_scale.bend(errors.x, generator)
        if candidate.descend(errors, 30, tick, is_centred=True) > evidence + 2 * _EVIDENCE_TO_BEND:
            self.load_state_dict(candidate.state_dict())

    @property
    def bends(self) -> int:
        return self.location.is_bent + self.log_scale.is_bent

    def descend(
        self, rows: Targets, steps: int, tick: Tick | None = None, is_centred: bool = False
    ) -> float:
        """Alternate steps on both networks until they settle; returns the log evidence."""
        location = GaussNewton(self.location, rows.x)
        log_scale = GaussNewton(self.log_scale, self.within_limits(rows.x))
        if is_centred:
            location.output = torch.zeros_like(rows.y)
        information = torch.full_like(rows.y, 2.0)
        history = []
        for step in range(steps):
            if tick is not None:
                tick()
            adapt = step >= 8
            if not is_centred:
                slope, curvature, _ = rows.derivatives(location.output, log_scale.output)
                location.step(
                    lambda output: rows.loss(output, log_scale.output).sum(),
                    slope,
                    curvature,
                    adapt,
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

    def vary_spread(
        self, errors: Targets, multipliers: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Changes in the spread's coefficients under a bootstrap, and in each row's log spread."""
        network = self.log_scale
        *_, slope = errors.derivatives(torch.zeros_like(errors.y), self.log_spread(errors.x))
        jacobian = network.jacobian(self.within_limits(errors.x)).double()
        jacobian = jacobian if network.is_bent else jacobian[:, :1]
        size = jacobian.shape[1]
        precisions = network.precisions[:size].clamp(min=1)
        steps, _ = sandwich_changes(-slope[:, None] * jacobian, precisions, multipliers, generator)
        return nn.functional.pad(steps, (0, 0, 1, len(network.weights) - size)), jacobian @ steps

    def within_limits(self, x: Tensor) -> Tensor:
        # A log scale extrapolated in a straight line would grow exponentially.
        return x.clamp(self.limits[0], self.limits[1])
