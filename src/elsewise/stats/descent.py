"""Gradient descent on an objective of its own, with no rows to batch or to hold out."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor


def adam_steps(
    loss: Callable[[], Tensor],
    rates: Mapping[Tensor, float],
    steps: int,
    *,
    decay: float,
    betas: tuple[float, float] = (0.9, 0.99),
) -> Iterator[int]:
    """Lower `loss` by the tensors in `rates`, and yield the number of each step once it is taken.

    The rates fall in a line to zero over the last share `decay` of the steps. First gradients can
    be thousands of times the later ones, so `betas` forget them sooner than Adam's usual ones do.
    """
    groups = [{"params": [tensor.requires_grad_()]} for tensor in rates]
    optimiser = torch.optim.Adam(groups, betas=betas, fused=True)
    for step in range(steps):
        for group, rate in zip(optimiser.param_groups, rates.values(), strict=True):
            group["lr"] = rate * (min(1, (1 - step / steps) / decay) if decay else 1)
        optimiser.zero_grad()
        with torch.enable_grad():
            loss().backward()
        optimiser.step()
        yield step + 1
