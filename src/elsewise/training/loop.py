"""Gradient descent on one stage, stopped by held-out loss, steps or the budget."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from elsewise.data.rows import Rows
from elsewise.diagnostics import ConvergenceWarning, TimeLimitWarning, warn
from elsewise.progress import progress_bar
from elsewise.randomness import as_global, numpy_generator, torch_generator
from elsewise.training.budget import Budget
from elsewise.training.check_timer import CheckTimer
from elsewise.training.checkpoint import Tensors, prefixed, unprefixed
from elsewise.training.devices import CPU
from elsewise.training.distributed import PlainFabric, Workers
from elsewise.training.muon import Muon
from elsewise.training.stage import Stage, clearly_lower

_WARM_UP_SHARE, _DECAY_SHARE = 0.03, 0.7
_SECONDS_FOR_LAST_CHECK = 1.0


@dataclass(frozen=True)
class Settings:
    """Everything that follows from whether a stage is heavy.

    Attributes:
        check_interval: The share of the stage between two checks of the held-out loss.
        patience: It stops after this many checks without a better one.
        clock_ticks: With many, the learning rate follows the clock. With one, the clock only stops.
        enough_steps: A time limit that allows fewer is warned of.
    """

    fabric: Any
    workers: Workers
    scales_gradients: bool
    held_out_rows: int
    held_out_batch_size: int
    check_interval: float
    patience: int
    clock_ticks: int
    enough_steps: int

    @classmethod
    def of(cls, stage: Stage, workers: Workers) -> "Settings":
        if stage.heavy:
            return cls(
                workers.fabric,
                workers,
                scales_gradients=workers.fabric.strategy.precision.precision == "16-mixed",
                held_out_rows=8 * stage.batch_size,
                held_out_batch_size=stage.batch_size,
                check_interval=0.1,
                patience=6,
                clock_ticks=100,
                enough_steps=min(100, stage.steps),
            )
        return cls(
            PlainFabric(),
            Workers(device=CPU),
            scales_gradients=False,
            held_out_rows=4000,
            held_out_batch_size=4000,
            check_interval=20 / stage.steps,
            patience=3,
            clock_ticks=1,
            enough_steps=stage.steps,
        )


@contextmanager
def reseeded(rows: Rows, seed: int, *labels: object) -> Iterator[Rows]:
    """The rows with a new generator. Where they had the global one, that is seeded instead."""
    generator = torch_generator(seed, *labels)
    if rows.generator is None:
        with as_global(generator):
            yield rows
    else:
        yield replace(rows, generator=generator)


class _MeanLoss(nn.Module):
    """Fabric sets the precision, and averages gradients, around a module's `forward`."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.trained, self.loss = stage.module, stage.loss

    def forward(self, batch: Callable[[], Rows]) -> Tensor:
        # Handed the rows themselves, Fabric would round their codes to its precision.
        return self.loss(batch()).mean()


class TrainingLoop:
    """Each step's rows and noise follow from its number, so `state` needs no generator.

    Attributes:
        owner: The mechanism that holds the stage's module. It is in training mode only in a step.
        done: The share of the stage behind it, by steps or by the clock, whichever is further.
    """

    def __init__(
        self,
        owner: nn.Module,
        name: str,
        stage: Stage,
        settings: Settings,
        train: Rows,
        held_out: Rows,
        seed: int,
        budget: Budget,
    ) -> None:
        self.owner, self.name, self.stage, self.settings = owner, name, stage, settings
        self.train, self.held_out = train, held_out.at_most(settings.held_out_rows)
        self.seed, self.fabric, self.workers = seed, settings.fabric, settings.workers
        # Fabric cannot clip scaled gradients for a fused optimiser.
        optimiser = Muon(stage.module.parameters(), stage.matrices, not settings.scales_gradients)
        with self.workers.communicating():
            # Fabric would change the current GPU as it moved the module.
            self.mean_loss, self.optimiser = self.fabric.setup(
                _MeanLoss(stage).to(self.fabric.device), optimiser, move_to_device=False
            )
        self.step, self.done, self.history = 0, 0.0, list[float]()
        self._epoch, self._order = -1, np.zeros(0, int)
        # A light stage's checks are what stops it, and a proof needs every row.
        rations_checks = budget.is_timed and stage.heavy and not stage.must_prove
        self.timer = CheckTimer(budget if rations_checks else Budget(), self.workers)
        if rations_checks:
            # Time may allow only the first rows, which must stand for all.
            order = numpy_generator(seed, "held out").permutation(len(self.held_out))
            self.held_out = self.held_out[order]
        self.first_losses = self.best_losses = self._first_losses()
        self.first_weights = self.best_weights = copy.deepcopy(stage.module.state_dict())

    def run(self, budget: Budget, after_step: Callable[[], None]) -> None:
        """Leave the module with its best weights."""
        clock = budget.part(reserve=_SECONDS_FOR_LAST_CHECK).clock(self.settings.clock_ticks)
        clock.resume(self.done)
        time_spent = clock.share_spent(self.step, self.workers.of_first)
        with progress_bar(f"Fitting {self.name}") as report:
            while max(self.done, time_spent) < 1 and not self._has_stalled():
                if not self._take_step():
                    message = (
                        f"The loss of {self.name!r} turned NaN at step {self.step}. Its fit "
                        "stopped and keeps the last good weights. Look for extreme values in it "
                        "or its parents."
                    )
                    warn(ConvergenceWarning(message, [self.name]))
                    break
                self.step += 1
                time_spent = clock.share_spent(self.step, self.workers.of_first)
                check_at = self._next_check()
                self.done = max(self.step / self.stage.steps, time_spent)
                report(self.done)
                if self.done >= 1:
                    self._check()
                elif self.done >= check_at:
                    self.timer.run_if_affordable(self._check)
                after_step()
        budget.record.by_stage[budget.name] = self.step
        if time_spent >= 1 and self.step < self.settings.enough_steps:
            message = (
                f"time_limit left only {self.step} training steps for {self.name!r}"
                f"{f' ({self.stage.name})' if self.stage.name else ''}. Allow more time."
            )
            warn(TimeLimitWarning(message, [self.name]))
        unproven = self.stage.must_prove and not clearly_lower(self.best_losses, self.first_losses)
        self.stage.module.load_state_dict(self.first_weights if unproven else self.best_weights)

    def state(self) -> Tensors:
        """Everything but the current weights."""
        state = {
            "step": torch.tensor(self.step),
            "done": torch.tensor(self.done, dtype=torch.float64),
            "history": torch.tensor(self.history, dtype=torch.float64),
            "best_losses": self.best_losses,
            **prefixed("best", self.best_weights),
        }
        for index, moments in self.optimiser.state_dict()["state"].items():
            state |= prefixed(f"optimiser/{index}", moments)
        return state

    def restore(self, state: Tensors) -> None:
        self.step, self.done = int(state["step"]), float(state["done"])
        self.history, self.best_losses = state["history"].tolist(), state["best_losses"]
        self.best_weights = unprefixed("best", state)
        for index, weight in enumerate(self.optimiser.param_groups[0]["params"]):
            for key, moment in unprefixed(f"optimiser/{index}", state).items():
                # Fused Adam walks memory in order, so moments need their weight's layout.
                self.optimiser.state[weight][key] = (
                    moment.to(weight.device)
                    if key == "step"
                    else torch.empty_like(weight).copy_(moment)
                )

    def _batch(self) -> Rows:
        size = min(self.stage.batch_size, len(self.train))
        epoch, place = divmod(self.step, len(self.train) // size)
        if epoch != self._epoch:
            generator = numpy_generator(self.seed, epoch, self.workers.rank)
            self._epoch, self._order = epoch, generator.permutation(len(self.train))
        return self.train[self._order[place * size : (place + 1) * size]]

    def _take_step(self) -> bool:
        """False if the loss or its gradient is not finite."""
        if not self.owner.training:
            self.owner.train()
        self.optimiser.zero_grad()
        with reseeded(self._batch(), self.seed, self.step, self.workers.rank) as batch:
            loss = self.mean_loss(lambda: batch)
        self.fabric.backward(loss)
        norm = self.fabric.clip_gradients(
            self.mean_loss, self.optimiser, max_norm=1.0, error_if_nonfinite=False
        )
        # In float16 an overflowing gradient only means that the scaler must back off.
        can_step = bool(norm.isfinite()) or self.settings.scales_gradients
        if can_step:
            schedule = min(0.1 + self.done / _WARM_UP_SHARE, 1, (1 - self.done) / _DECAY_SHARE)
            self.optimiser.param_groups[0]["lr"] = self.stage.learning_rate * schedule
            self.optimiser.step()
        return can_step and not self.workers.any(not loss.isfinite())

    def _next_check(self) -> float:
        """Checks that a slow step has passed over are not made up for."""
        interval = self.settings.check_interval
        count = int(self.done / interval)
        return count * interval if count * interval > self.done else (count + 1) * interval

    def _check(self) -> None:
        losses = self._held_out_losses()
        is_kept = bool(losses.mean() < self.best_losses.mean())
        if is_kept:
            self.best_losses = losses
        elif self.stage.prefers_last and losses.isfinite().all():
            is_kept = not clearly_lower(self.best_losses, losses)
        if is_kept:
            losses = self.best_losses
            self.best_weights = copy.deepcopy(self.stage.module.state_dict())
        self.history.append(float(losses.mean().nan_to_num(math.inf)))

    def _has_stalled(self) -> bool:
        # The start does not count: a warm one is left behind until the rate decays.
        if not self.history:
            return False
        checks_since_best = self.history[::-1].index(min(self.history))
        return checks_since_best >= self.settings.patience

    def _first_losses(self) -> Tensor:
        with self._judging(self.held_out) as (loss, rows):
            losses = self.timer.first_losses(loss, rows, self.settings.held_out_batch_size)
        return self.workers.of_first(losses)

    def _held_out_losses(self) -> Tensor:
        size = self.settings.held_out_batch_size
        with self._judging(self.held_out[: len(self.best_losses)]) as (loss, rows):
            losses = torch.cat([loss(batch) for batch in rows.batches(size)])
        return self.workers.of_first(losses.cpu())

    @contextmanager
    def _judging(self, rows: Rows) -> Iterator[tuple[Callable[[Rows], Tensor], Rows]]:
        self.owner.eval()
        # The same noise at every check, so that checks are comparable.
        with torch.no_grad(), reseeded(rows, 0, "held out") as seeded_rows:
            yield self.stage.criterion or self.stage.loss, seeded_rows
