"""Linear regression in float64."""

import torch
from torch import Tensor


def with_intercept(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(len(x), 1), x], 1)


def least_squares(x: Tensor, y: Tensor) -> Tensor:
    """The weights of least norm, as indicator columns are collinear."""
    return torch.linalg.lstsq(x, y.double(), rcond=1e-7, driver="gelsd").solution


def residuals(x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """What `x` leaves of each column of `y`, and the degrees of freedom that remain."""
    fit = torch.linalg.lstsq(x, y, rcond=1e-7, driver="gelsd")
    return y - x @ fit.solution, len(x) - int(fit.rank)
