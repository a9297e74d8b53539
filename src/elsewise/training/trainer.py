"""The one trainer: it takes a mechanism through its stages, within a budget."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from elsewise.diagnostics import TimeLimitWarning, warn
from elsewise.mechanisms.base import Mechanism, Rows, Stage
from elsewise.randomness import seeded
from elsewise.training.checkpoint import Checkpoint, prefixed, under
from elsewise.training.distributed import Workers, best_device
from elsewise.training.loop import Descent

_STEP_FACTOR_WITH_TIME_LIMIT = 4


def share_of(deadline: float, shares: Sequence[float]) -> float:
    """The deadline for the first of the remaining `shares` of work."""
    now = time.monotonic()
    return now + (deadline - now) * shares[0] / sum(shares)


def settle(mechanism: Mechanism) -> None:
    """Ready a fitted mechanism for queries."""
    mechanism.eval().zero_grad()
    if mechanism.kind.is_array and mechanism.is_heavy:
        mechanism.to(best_device())


@dataclass
class Trainer:
    """By default it works alone, keeps no checkpoint, and takes each stage's own budget.

    Attributes:
        steps: For all the networks of one mechanism together.
    """

    workers: Workers = field(default_factory=Workers)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    steps: int | None = None

    def fit(
        self, mechanism: Mechanism, train: Rows, held_out: Rows, deadline: float, key: str
    ) -> None:
        """`key` names this piece of work in the checkpoint."""
        mechanism.eval()
        if weights := self.checkpoint.get(f"{key}/fitted"):
            mechanism.load_state_dict(weights)
        else:
            self._fit_anew(mechanism, train, held_out, deadline, key)
            self.workers.align(mechanism)
            state = prefixed("fitted", mechanism.state_dict())
            self.checkpoint.put(key, state, at_once=mechanism.is_heavy)
        settle(mechanism)

    def run(
        self,
        owner: nn.Module,
        name: str,
        stage: Stage,
        train: Rows,
        held_out: Rows,
        deadline: float,
        key: str = "",
    ) -> None:
        """Train `stage.module`, a part of `owner`, and leave it with its best weights."""
        seed, earlier = int(torch.randint(2**31, ())), self.checkpoint.get(key)
        if self._share_left(key) == 0:
            owner.load_state_dict(under("weights", earlier))
            return
        if not stage.heavy and time.monotonic() >= deadline:
            return
        if stage.heavy and math.isfinite(deadline) and self.steps is None:
            stage = replace(stage, steps=stage.steps * _STEP_FACTOR_WITH_TIME_LIMIT)
        workers = self.workers if stage.heavy else Workers()
        device = workers.fabric.device if stage.heavy else torch.device("cpu")
        train, held_out = (replace(rows, device=device) for rows in (train, held_out))
        owner.to(device).train()
        try:
            if stage.prepare is not None:
                with torch.no_grad(), seeded(seed, "prepare", workers.rank):
                    train, held_out = stage.prepare(
                        train, held_out, stage.steps, deadline, workers.autocast
                    )
            workers.align(owner)
            descent = Descent(name, stage, train, held_out, workers, seed)
            if earlier:
                owner.load_state_dict(under("weights", earlier))
                descent.restore(earlier)

            def keep_if_due() -> None:
                if stage.heavy and self.checkpoint.is_due:
                    weights = prefixed("weights", owner.state_dict())
                    self.checkpoint.put(key, weights | descent.state())

            spare = min(3.0, 0.1 * (deadline - time.monotonic())) if stage.conclude else 0
            descent.run(deadline - spare, keep_if_due)
            if stage.conclude is not None:
                with torch.no_grad(), seeded(seed, "conclude"):
                    stage.conclude(held_out, deadline)
        finally:
            owner.cpu().eval()
        if stage.heavy:
            self.checkpoint.put(key, prefixed("weights", owner.state_dict()))

    def _fit_anew(
        self, mechanism: Mechanism, train: Rows, held_out: Rows, deadline: float, key: str
    ) -> None:
        with torch.no_grad():
            mechanism.start(train, held_out, deadline)
        stages = self._budgeted(mechanism.stages(len(train)))
        if stages and not mechanism.is_heavy and time.monotonic() > deadline:
            warn(
                TimeLimitWarning(
                    f"time_limit cut short the fit of {mechanism.name!r}, which may miss a curve. "
                    "Allow more time.",
                    [mechanism.name],
                )
            )
        # The last moments are for `finish`.
        end = deadline - min(2.0, 0.1 * (deadline - time.monotonic()))
        keys = [f"{key}/stage {position}" for position in range(len(stages))]
        shares = [
            max(1e-9, stage.share * self._share_left(own))
            for stage, own in zip(stages, keys, strict=True)
        ]
        for position, stage in enumerate(stages):
            own_end = share_of(end, shares[position:])
            self.run(mechanism, mechanism.name, stage, train, held_out, own_end, keys[position])
        with torch.no_grad():
            mechanism.finish(train, held_out, deadline - 0.3)

    def _budgeted(self, stages: list[Stage]) -> list[Stage]:
        total = sum(stage.steps for stage in stages if stage.heavy)
        return [
            replace(stage, steps=max(1, round(stage.steps * self.steps / total)))
            if stage.heavy and self.steps
            else stage
            for stage in stages
        ]

    def _share_left(self, key: str) -> float:
        """A finished stage has weights in the checkpoint, and no state of its descent."""
        state = self.checkpoint.get(key)
        return max(1e-9, 1 - float(state["done"])) if "done" in state else float(not state)
