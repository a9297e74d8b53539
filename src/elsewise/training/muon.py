"""Muon (Jordan et al. 2024) for weight matrices and convolution kernels, and Adam for the rest."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_MATRIX_RATE_FACTOR = 8


class Muon(torch.optim.Adam):
    """Momentum, orthogonalised. PyTorch's own takes no kernels and works in bfloat16 only.

    It is one optimiser for both sorts of weight, as a gradient scaler steps only one at a time.
    """

    def __init__(self, weights: Iterable[Tensor], matrices: Sequence[Tensor], fused: bool) -> None:
        super().__init__(weights, betas=(0.9, 0.99), fused=fused)
        self.matrices = list(matrices)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rate = _MATRIX_RATE_FACTOR * self.param_groups[0]["lr"]
        for weight in self.matrices:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 0.1)
            update = weight.grad.lerp(momentum, 0.9).flatten(1)
            tallness = max(1, update.shape[0] / update.shape[1])
            weight.sub_(_orthogonalised(update).view(weight.shape), alpha=rate * tallness**0.5)
            weight.grad = None  # So that Adam passes over it.
        super().step()


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps X ← aX + (bXXᵀ + c(XXᵀ)²)X, which push each singular value to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
