"""Linear regression in float64, on NumPy's arrays or on PyTorch's.

Discovery never waits for PyTorch, so it is imported only once a tensor is given.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")

_RANK_TOLERANCE = 1e-7


def with_intercept(x: "Tensor") -> "Tensor":
    import torch

    return torch.cat([x.new_ones(len(x), 1), x], 1)


def least_squares(x: Array, y: Array) -> Array:
    """The weights of least norm, as indicator columns are collinear."""
    return _solved(x, y)[0]


def residuals(x: Array, y: Array) -> tuple[Array, int]:
    """What `x` leaves of each column of `y`, and the degrees of freedom that remain."""
    weights, rank = _solved(x, y)
    return y - x @ weights, len(x) - rank


class FTest(NamedTuple):
    """For each column of y. With no degree of freedom on either side, they are 0 and 1."""

    statistic: np.ndarray
    p_value: np.ndarray


def f_test(given: "Tensor", added: "Tensor", y: "Tensor") -> FTest:
    """Whether the columns `added` explain more of the standardised `y` than `given` alone does."""
    before, dof_before = residuals(given.numpy(), y.numpy())
    after, dof = residuals(np.hstack([given, added]), y.numpy())
    if not 0 < dof < dof_before:
        return FTest(np.zeros(y.shape[1]), np.ones(y.shape[1]))
    gain = ((before**2).sum(0) - (after**2).sum(0)).clip(0) / (dof_before - dof)
    statistic = gain / ((after**2).sum(0) / dof + 1e-12)
    return FTest(statistic, special.fdtrc(dof_before - dof, dof, statistic))


def _solved(x: Array, y: Array) -> tuple[Array, int]:
    if isinstance(x, np.ndarray):
        weights, _, rank, _ = np.linalg.lstsq(x, y, rcond=_RANK_TOLERANCE)
        return weights, int(rank)
    import torch

    fit = torch.linalg.lstsq(x, y.double(), rcond=_RANK_TOLERANCE, driver="gelsd")
    return fit.solution, int(fit.rank)
