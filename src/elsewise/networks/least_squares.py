"""Linear regression in float64."""

import torch
from torch import Tensor


def with_intercept(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(len(x), 1), x], 1)


def least_squares(x: Tensor, y: Tensor) -> Tensor:
    """The weights of least norm, as indicator columns are collinear."""
    return torch.linalg.lstsq(x, y.double(), rcond=1e-7, driver="gelsd").solution
