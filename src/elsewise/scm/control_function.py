"""How much of a variable is owed to the hidden causes that it shares with earlier ones.

Let c be the expected noises of those earlier variables, given what each row shows, times the
inverse of their correlation matrix. Under a Gaussian copula, on the variable's latent scale,

    v = g(parents) + λᵀc + e,

where only the variables that it shares a cause with have a λ, and e is independent of all that is
earlier. So c is a control function (Heckman and Robb 1985; Drton, Eichler and Richardson 2009).

c is a known curve of the treatment, so its shape alone could seem to tell it from g. To prevent
that, λ is fitted by two-stage least squares, which uses only what instruments explain of c.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.stats.least_squares import least_squares, residuals
from elsewise.stats.transforms import normal_log_density, normal_log_mass, truncated_normal

_PROBIT_ROUNDS, _FAR = 12, 12.0


@dataclass
class ControlFunction:
    """The fit of that equation.

    Attributes:
        strengths: λ.
        fitted: g(parents) + λᵀc in each row.
        errors: e. For a discrete variable, its working residual.
        influence: (rows, controls): how a change in each row's v moves λ.
        variance: Of e.
    """

    strengths: Tensor
    fitted: Tensor
    errors: Tensor
    influence: Tensor
    variance: float

    @classmethod
    def of(
        cls, v: Tensor, weights: Tensor, curves: Tensor, controls: Tensor, instruments: Tensor
    ) -> "ControlFunction":
        """`curves` spans g, with an intercept."""
        root = weights.sqrt()[:, None]
        left, _ = residuals(curves * root, torch.cat([v[:, None], controls, instruments], 1) * root)
        y, c, z = left.tensor_split([1, 1 + controls.shape[1]], 1)
        explained = z @ least_squares(z, c)
        influence = explained @ torch.linalg.pinv(explained.T @ explained, hermitian=True)
        strengths = (influence.T @ y)[:, 0]
        errors = (y[:, 0] - c @ strengths) / root[:, 0]
        return cls(strengths, v - errors, errors, influence * root, float(errors.var()))


class LatentScale:
    """The scale on which a hidden cause adds to a variable.

    It is the value itself, or its normal rank if a bound is in the way. For labels and counts it is
    that of an ordered probit.
    """

    def __init__(self, kind: Kind, value: Tensor) -> None:
        self.kind, self.value, self.is_ranked = kind, value, False
        self.levels, self.level, counts = value.unique(return_inverse=True, return_counts=True)
        self.shares = counts.cumsum(0).double() / len(value)
        self.ranks = torch.special.ndtri(self.shares - counts / (2 * len(value)))
        self.thresholds = torch.special.ndtri(self.shares[:-1])

    def fit(self, curves: Tensor, controls: Tensor, instruments: Tensor) -> ControlFunction:
        ones = torch.ones_like(self.value)
        if self.kind.is_continuous:
            fit = ControlFunction.of(self.value, ones, curves, controls, instruments)
            drive = controls @ fit.strengths
            moved = self.value - drive + drive.roll(1)
            self.is_ranked = bool(
                ((moved < self.kind.low) | (moved > self.kind.high)).double().mean() > 0.005
            )
            if self.is_ranked:
                return ControlFunction.of(
                    self.ranks[self.level], ones, curves, controls, instruments
                )
            return fit
        index = torch.zeros_like(self.value)
        for _ in range(_PROBIT_ROUNDS):
            low, high = self._range(index)
            mass = normal_log_mass(low, high)
            at_low, at_high = ((normal_log_density(end) - mass).exp() for end in (low, high))
            slope = at_low - at_high
            weights = (slope**2 - low * at_low + high * at_high).clamp(1e-3, 1)
            fit = ControlFunction.of(
                index + slope / weights, weights, curves, controls, instruments
            )
            index = fit.fitted.clamp(-_FAR / 2, _FAR / 2)
            self._match_shares(index)
        fit.variance = 1.0
        return fit

    def shifted(self, fit: ControlFunction, shift: Tensor, generator: Generator) -> Tensor:
        """The codes that the rows would have, had that been added on this scale."""
        if not self.kind.is_continuous:
            index = fit.fitted.clamp(-_FAR / 2, _FAR / 2)
            latent = index + truncated_normal(*self._range(index), generator) + shift
            return self.levels[torch.searchsorted(self.thresholds, latent)]
        if self.is_ranked:
            return torch.tensor(np.interp(self.ranks[self.level] + shift, self.ranks, self.levels))
        moved = self.value + shift
        return moved.where((moved > self.kind.low) & (moved < self.kind.high), self.value)

    def _range(self, index: Tensor) -> tuple[Tensor, Tensor]:
        edges = torch.cat(
            [self.thresholds[:1] - _FAR, self.thresholds, self.thresholds[-1:] + _FAR]
        )
        return edges[self.level] - index, edges[self.level + 1] - index

    def _match_shares(self, index: Tensor) -> None:
        """Put the thresholds where they give each level its share of the rows."""
        grid = torch.linspace(-_FAR, _FAR, 600, dtype=torch.float64)
        some = index.quantile((torch.arange(500).double() + 0.5) / 500)
        below = torch.special.ndtr(grid[:, None] - some).mean(1)
        self.thresholds = torch.tensor(np.interp(self.shares[:-1], below, grid))
