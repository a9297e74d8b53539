"""How a mechanism describes gradient descent to the trainer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from elsewise.data.rows import Rows
from elsewise.training.budget import Budget

Autocast = Callable[[], AbstractContextManager[Any]]


@dataclass
class Stage:
    """One run of gradient descent, which ends on the weights with the best held-out loss.

    Args:
        loss: Takes a batch of `Rows` and gives one figure a row.
        module: Its parameters are the ones trained.
        steps: How many to take when the user gives neither `steps` nor `time_limit`.
        batch_size: Rows a step.
        learning_rate: Adam's peak rate, between a short warm-up and a linear decay.
        matrices: Hidden weight matrices, which get orthogonalised (Muon) updates.
        share: Of the mechanism's time, relative to its other stages.
        heavy: True for a network that gains from an accelerator and from any time that the user
            allows. Other stages run on the CPU and stop as soon as they stall.
        must_prove: Undo the stage unless it clearly lowers the held-out loss.
        criterion: What to judge held-out rows by, if not `loss`.
        prepare: Makes the rows to train on and to hold out, from the real ones. It is also given
            the steps, the stage's `Budget`, and the context for fast arithmetic.
        conclude: Sets what later stages need, from held-out rows and within a `Budget`.
        name: What `steps_taken` calls it.
        only_if: Asked when the stage's turn comes. If it says no, the stage is skipped and its
            time and steps go to the later ones. Several processes follow the first one's answer.
        prefers_last: End on later weights unless earlier ones are clearly better. Where the
            held-out loss is noisy, its lowest value is mostly luck.

    >>> import torch
    >>> line = torch.nn.Linear(1, 1).double()
    >>> def loss(rows):
    ...     return (line(rows.parents["x"][:, None])[:, 0] - rows.value) ** 2
    >>> ew.mechanisms.Stage(loss, line, steps=500, batch_size=64, learning_rate=0.01).heavy
    False
    """

    loss: Callable[[Rows], Tensor]
    module: nn.Module
    steps: int
    batch_size: int
    learning_rate: float
    matrices: Sequence[Tensor] = ()
    share: float = 1.0
    heavy: bool = False
    must_prove: bool = False
    criterion: Callable[[Rows], Tensor] | None = None
    prepare: Callable[[Rows, Rows, int, Budget, Autocast], tuple[Rows, Rows]] | None = None
    conclude: Callable[[Rows, Budget], None] | None = None
    name: str = ""
    only_if: Callable[[], bool] | None = None
    prefers_last: bool = False


def clearly_lower(losses: Tensor, baseline: Tensor, standard_errors: float = 2.5) -> bool:
    """A paired test on per-row losses."""
    gain = (baseline - losses).double()
    return len(gain) > 2 and bool(gain.mean() > standard_errors * gain.std() / len(gain) ** 0.5)
