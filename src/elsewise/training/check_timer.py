"""A stage's checks of its held-out loss, kept to a small part of its time."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from elsewise.data.rows import Rows
from elsewise.training.budget import Budget
from elsewise.training.distributed import Workers

_FIRST_CHECK_SHARE, _ALL_CHECKS_SHARE = 0.02, 0.05
_TICKS = 200


class CheckTimer:
    """Times checks on a clock that the budget records, so that a repeated fit checks alike."""

    def __init__(self, budget: Budget, workers: Workers) -> None:
        self._clock, self._workers = budget.part("checks").clock(_TICKS), workers
        self._looks = itertools.count()
        self._share_checking = 0.0

    def first_losses(self, loss: Callable[[Rows], Tensor], rows: Rows, size: int) -> Tensor:
        """Of as many batches as time allows, and at least one. Later checks keep to those."""
        losses = []
        for batch in rows.batches(size):
            losses.append(loss(batch).cpu())
            self._share_checking = self._share_spent()
            if self._share_checking >= _FIRST_CHECK_SHARE:
                break
        return torch.cat(losses)

    def run_if_affordable(self, check: Callable[[], None]) -> None:
        started = self._share_spent()
        if self._share_checking <= _ALL_CHECKS_SHARE * started:
            check()
            self._share_checking += self._share_spent() - started

    def _share_spent(self) -> float:
        return self._clock.share_spent(next(self._looks), self._workers.of_first)
