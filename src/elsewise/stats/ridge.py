"""Bayesian linear regression, whose prior is learned from the rows (MacKay 1992)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from elsewise.stats.least_squares import with_intercept

FIXED = -1
"""The group of the coefficients whose prior is too weak to matter, and is not learned."""

_WEAK_PRECISION = 0.05
_MAX_ROUNDS, _SETTLED = 15, 0.15


class Levels(NamedTuple):
    """A category whose levels' effects share one prior."""

    codes: Tensor
    count: int  # type: ignore[assignment]


class Prior(NamedTuple):
    """Coefficients are `fixed + root @ β`, where the entries of β in a group share a variance."""

    fixed: Tensor
    root: Tensor
    groups: Tensor


def learned_precisions(determined: Tensor, squares: Tensor, groups: Tensor) -> Tensor:
    """Each weight's next prior precision, Σγ / Σw² over its group. It climbs the evidence.

    `determined` is γ: how far the rows, and not the prior, determine each weight. With H the
    Hessian of the loss and A the prior's precisions, γⱼ = 1 − Aⱼⱼ(H + A)⁻¹ⱼⱼ.
    """
    return (groups.bincount(determined) / (groups.bincount(squares) + 1e-30))[groups]


@dataclass
class Ridge:
    """The posterior of β in y = Xβ + noise. With Λ = diag(`penalties`),

    β = (XᵀX + Λ)⁻¹ Xᵀy, and its covariance is `noise` · (XᵀX + Λ)⁻¹.
    """

    coefficients: Tensor
    inverse: Tensor
    penalties: Tensor
    noise: float

    @classmethod
    def by_evidence(
        cls, gram: Tensor, moments: Tensor, squares: float, rows: int, groups: Tensor
    ) -> "Ridge":
        """From XᵀX, Xᵀy and yᵀy. The coefficients in each of the `groups` share a penalty."""
        is_learned, group = groups != FIXED, groups.clamp(min=0)
        # Indicators are collinear, so with no noise at all the matrix would be singular.
        floor = 1e-11 * gram.diagonal() + 1e-30
        penalties = torch.where(is_learned, 1.0, _WEAK_PRECISION).to(gram).maximum(floor)
        dof = max(1, rows - int((~is_learned).sum()))
        for _ in range(_MAX_ROUNDS):
            inverse = _inverse(gram + penalties.diag())
            coefficients = inverse @ moments
            left = max(squares - float(coefficients @ moments), 1e-15 * squares, 1e-30)
            fit = cls(coefficients, inverse, penalties, left / dof)
            determined = (1 - penalties * inverse.diagonal()).clamp(min=1e-12) * is_learned
            precisions = learned_precisions(determined, coefficients**2 * is_learned, group)
            learned = (fit.noise * precisions).clamp(max=1e10)
            weak = _WEAK_PRECISION * left / max(squares, 1e-30)
            penalties = torch.where(is_learned, learned, weak).maximum(floor)
            moved = group.bincount(determined * (penalties / fit.penalties).log().abs())
            if (moved < _SETTLED * group.bincount(determined).clamp(min=1)).all() and (
                is_learned.all() or weak > fit.penalties[~is_learned].min() / 100
            ):
                break
        return fit

    def prior_draws(self, count: int, generator: Generator | None) -> Tensor:
        """Added to resampled moments, these turn a bootstrap into draws from the posterior.

        A bootstrap alone would be surest of what the prior has shrunk to zero.
        """
        normal = torch.randn(len(self.penalties), count, dtype=torch.float64, generator=generator)
        return (self.noise * self.penalties).sqrt()[:, None] * normal


class Line:
    """A weighted regression on an intercept, columns `x`, and pooled categories.

    The categories' indicators are never written out. Targets and residuals here are *weighted*:
    each row is multiplied by its `root_weight`.
    """

    def __init__(self, x: Tensor, pooled: Sequence[Levels], root_weight: Tensor, y: Tensor) -> None:
        self.dense, self.root_weight = with_intercept(x), root_weight[:, None]
        self.sizes = [self.dense.shape[1], *(levels.count for levels in pooled)]
        self.places = [
            levels.codes + sum(self.sizes[: 1 + position]) for position, levels in enumerate(pooled)
        ]
        groups = torch.repeat_interleave(torch.tensor(self.sizes))
        # Slopes go unshrunk, as shrinking a confounder's would bias a cause's, unless rows are few.
        groups[: 1 if 2 * x.shape[1] > len(x) else self.sizes[0]] = FIXED
        self.is_learned = groups != FIXED
        moments = self._moments(y[:, None])[:, 0]
        self.ridge = Ridge.by_evidence(self._gram(), moments, float(y @ y), len(y), groups)

    def coefficients(self, targets: Tensor) -> Tensor:
        """For each column of `targets`."""
        return self.ridge.inverse @ self._moments(targets)

    def fitted(self, coefficients: Tensor) -> Tensor:
        total = self.dense @ coefficients[: self.sizes[0]]
        for places in self.places:
            total += coefficients[places]
        return total * self.root_weight

    def residuals(self, targets: Tensor) -> Tensor:
        return targets - self.fitted(self.coefficients(targets))

    def leverage(self) -> Tensor:
        """The diagonal of X(XᵀX + Λ)⁻¹Xᵀ."""
        inverse, size = self.ridge.inverse, self.sizes[0]
        total = (self.dense @ inverse[:size, :size] * self.dense).sum(1)
        for places in self.places:
            total += 2 * (inverse[places, :size] * self.dense).sum(1)
            total += sum(inverse[places, others] for others in self.places)
        return total * self.root_weight[:, 0] ** 2

    def _moments(self, targets: Tensor) -> Tensor:
        targets = targets * self.root_weight
        moments = targets.new_zeros(sum(self.sizes), targets.shape[1])
        moments[: self.sizes[0]] = self.dense.T @ targets
        for places in self.places:
            moments.index_add_(0, places, targets)
        return moments

    def _gram(self) -> Tensor:
        gram, size = self.dense.new_zeros(sum(self.sizes), sum(self.sizes)), self.sizes[0]
        gram[:, :size] = self._moments(self.dense * self.root_weight)
        gram[:size] = gram[:, :size].T.clone()
        for places in self.places:
            for others in self.places:
                gram.index_put_((places, others), self.root_weight[:, 0] ** 2, accumulate=True)
        return gram


def _inverse(matrix: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    # Rounding can leave a projected matrix slightly indefinite.
    return torch.linalg.pinv(matrix, hermitian=True) if failed else torch.cholesky_inverse(factor)
