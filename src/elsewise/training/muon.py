"""Muon (Jordan et al. 2024) for weight matrices and convolution kernels, and Adam for the rest."""

from collections import defaultdict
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
        by_shape = defaultdict(list)
        for weight in self.matrices:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        # Small products are much faster in batches.
        for weights in by_shape.values():
            updates = torch.stack([self._with_momentum(weight).flatten(1) for weight in weights])
            tallness = max(1, updates.shape[1] / updates.shape[2])
            for weight, update in zip(weights, _orthogonalised(updates), strict=True):
                weight.sub_(update.view(weight.shape), alpha=rate * tallness**0.5)
                weight.grad = None  # So that Adam passes over it.
        super().step()

    def _with_momentum(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        if "momentum" not in self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(self.state[weight]["momentum"].lerp_(weight.grad, 0.1), 0.9)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps X ← aX + (bXXᵀ + c(XXᵀ)²)X, which push each singular value to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT.contiguous()
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
