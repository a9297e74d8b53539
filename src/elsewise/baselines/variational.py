"""The variational posterior of Decoder BCD, and the parts that it shares with BCD Nets.

W = (P L Pᵀ)ᵀ with P a permutation and L strictly lower triangular, so every draw is acyclic.
Parameters have a leading axis of independent problems, which train side by side.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

_WIDTH, _TEMPERATURE, _SINKHORN_STEPS, LARGEST_LOGIT = 64, 0.2, 20, 10.0


@dataclass
class Draws:
    """With leading axes (problems, draws). `weights` is [cause, effect]."""

    weights: Tensor
    log_scales: Tensor


class VariationalDag(nn.Module):
    """q(P | L, Σ) q(L, Σ): Gumbel-Sinkhorn given a Gaussian.

    Args:
        generator: The source of the first weights and of every draw.
        orders: (problems, d) variables, causes first; None learns them.
        fixed: (problems, d, d) weights to hold, NaN where free.
    """

    def __init__(
        self,
        problems: int,
        variables: int,
        generator: torch.Generator,
        orders: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.variables, self.fixed, self.generator = variables, fixed, generator
        self.below = torch.tril_indices(variables, variables, -1)
        self.sizes = [self.below.shape[1], 1]
        size = sum(self.sizes)
        self.mean = _constant(0.0, problems, 1, size)
        self.log_spread = _constant(-1.0, problems, 1, size)
        self.permutation = None
        if orders is None:
            self.inner = nn.Parameter(self._normal(problems, size, _WIDTH) / size**0.5)
            self.outer = _constant(0.0, problems, _WIDTH, variables**2)
            self.bias = _constant(0.0, problems, 1, variables**2)
        else:
            self.permutation = nn.functional.one_hot(orders).mT.float()[:, None]

    def forward(self, count: int) -> Draws:
        problems, _, size = self.mean.shape
        drawn = self.mean + self.log_spread.exp() * self._normal(problems, count, size)
        lower, log_scales = drawn.split(self.sizes, 2)
        permutation = self.permutation
        if permutation is None:
            logits = nn.functional.gelu(drawn @ self.inner) @ self.outer + self.bias
            logits = LARGEST_LOGIT * (logits / LARGEST_LOGIT).tanh()
            logits = logits.unflatten(2, (self.variables, -1))
            permutation = gumbel_sinkhorn(logits, self.generator)
        triangle = drawn.new_zeros(*drawn.shape[:2], self.variables, self.variables)
        triangle[..., self.below[0], self.below[1]] = lower
        weights = (permutation @ triangle @ permutation.mT).mT
        if self.fixed is not None:
            weights = torch.where(self.fixed.isnan()[:, None], weights, self.fixed[:, None])
        return Draws(weights, log_scales.expand(-1, -1, self.variables))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)


def _constant(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, value, dtype=torch.float32))


def gumbel_sinkhorn(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A hard permutation, with the gradient of a soft one (Mena et al. 2018)."""
    gumbel = -torch.empty_like(logits).exponential_(generator=generator).log()
    soft = noisy = (logits + gumbel) / _TEMPERATURE
    for _ in range(_SINKHORN_STEPS):
        soft = soft.log_softmax(-1).log_softmax(-2)
    # After divergence the NaN stays in `soft`, and so reaches the loss, where the caller sees it.
    matrices = noisy.detach().nan_to_num().flatten(0, 1).numpy()
    matches = [linear_sum_assignment(matrix, maximize=True)[1] for matrix in matrices]
    hard = nn.functional.one_hot(torch.tensor(np.array(matches))).view_as(soft)
    return hard + (soft.exp() - soft.exp().detach())
