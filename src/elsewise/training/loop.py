"""Gradient descent on one stage, stopped by held-out loss, steps or the clock."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from elsewise.diagnostics import ConvergenceWarning, TimeLimitWarning, warn
from elsewise.mechanisms.base import Rows, Stage, clearly_lower
from elsewise.progress import progress_bar
from elsewise.randomness import numpy_generator, seeded
from elsewise.training.checkpoint import Tensors, prefixed, under
from elsewise.training.distributed import Workers, best_precision
from elsewise.training.muon import Muon

_MUON_RATE_FACTOR = 8
_LIGHT_PATIENCE, _HEAVY_PATIENCE = 3, 6
_MIN_STEPS = 100
_LIGHT_CHECK_INTERVAL = 20
_HEAVY_CHECKS = 10


class Descent:
    """Each step's rows and noise follow from its number, so `state` needs no generator."""

    def __init__(
        self, name: str, stage: Stage, train: Rows, held_out: Rows, workers: Workers, seed: int
    ) -> None:
        self.name, self.stage, self.train = name, stage, train
        self.workers, self.seed = workers, seed
        self.held_out = held_out.at_most(8 * stage.batch_size if stage.heavy else 4000)
        self.check_interval = (
            1 / _HEAVY_CHECKS if stage.heavy else _LIGHT_CHECK_INTERVAL / stage.steps
        )
        self.patience = _HEAVY_PATIENCE if stage.heavy else _LIGHT_PATIENCE
        self.autocast = workers.autocast if stage.heavy else nullcontext
        self.scaler = torch.amp.GradScaler(
            train.device.type, enabled=stage.heavy and best_precision() == "16-mixed"
        )
        self.parameters = list(stage.module.parameters())
        matrices = set(stage.matrices)
        others = [parameter for parameter in self.parameters if parameter not in matrices]
        self.optimisers: list[tuple[torch.optim.Optimizer, float]] = [
            (torch.optim.Adam(others, betas=(0.9, 0.99), fused=True), stage.learning_rate)
        ]
        if matrices:
            self.optimisers.append(
                (Muon(stage.matrices, 0.0), _MUON_RATE_FACTOR * stage.learning_rate)
            )
        self.step, self.done, self.history = 0, 0.0, list[float]()
        self._epoch, self._order = -1, np.zeros(0, int)
        started = time.monotonic()
        self.first_losses = self.best_losses = self._held_out_losses()
        self.check_seconds = time.monotonic() - started
        self.first_weights = self.best_weights = copy.deepcopy(stage.module.state_dict())

    def run(self, deadline: float, after_step: Callable[[], None]) -> None:
        """Leave the module with its best weights. A heavy stage paces itself by the clock."""
        is_timed = self.stage.heavy and math.isfinite(deadline)
        started, done_before = time.monotonic(), self.done
        # Stop early enough for one more step and the last check.
        seconds = self.workers.of_first(deadline - started - 3 * self.check_seconds)
        with progress_bar(f"Fitting {self.name}") as report:
            while seconds > 0 and self.done < 1 and not self._has_stalled():
                spent = torch.tensor((time.monotonic() - started) / seconds)
                if not self._take_step(spent):
                    warn(
                        ConvergenceWarning(
                            f"The loss of {self.name!r} turned NaN at step {self.step}. Its fit "
                            "stopped and keeps the last good weights. Look for extreme values in it "
                            "or its parents.",
                            [self.name],
                        )
                    )
                    break
                self.step += 1
                clock = done_before + (1 - done_before) * float(spent)
                self.done = max(
                    self.step / self.stage.steps, clock if is_timed or spent >= 1 else 0
                )
                report(self.done)
                if self.done >= min(1, (len(self.history) + 1) * self.check_interval):
                    self._check()
                after_step()
        ran_out = self.done >= 1 or seconds <= 0
        if is_timed and ran_out and self.step < min(_MIN_STEPS, self.stage.steps):
            warn(
                TimeLimitWarning(
                    f"time_limit left only {self.step} training steps for {self.name!r}. Allow more "
                    "time.",
                    [self.name],
                )
            )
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
        for position, (optimiser, _) in enumerate(self.optimisers):
            for index, moments in optimiser.state_dict()["state"].items():
                state |= prefixed(f"optimiser {position}/{index}", moments)
        return state

    def restore(self, state: Tensors) -> None:
        self.step, self.done = int(state["step"]), float(state["done"])
        self.history, self.best_losses = state["history"].tolist(), state["best_losses"]
        self.best_weights = under("best", state)
        for position, (optimiser, _) in enumerate(self.optimisers):
            for index, weight in enumerate(optimiser.param_groups[0]["params"]):
                for key, moment in under(f"optimiser {position}/{index}", state).items():
                    # Fused Adam walks memory in order, so moments need their weight's layout.
                    optimiser.state[weight][key] = (
                        torch.empty_like(weight).copy_(moment)
                        if moment.shape == weight.shape
                        else moment.to(weight.device)
                    )

    def _batch(self) -> Rows:
        size = min(self.stage.batch_size, len(self.train))
        epoch, place = divmod(self.step, len(self.train) // size)
        if epoch != self._epoch:
            generator = numpy_generator(self.seed, epoch, self.workers.rank)
            self._epoch, self._order = epoch, generator.permutation(len(self.train))
        return self.train[self._order[place * size : (place + 1) * size]]

    def _take_step(self, spent: Tensor) -> bool:
        """False if the loss is not finite. `spent` becomes its average over the processes."""
        self.stage.module.zero_grad()
        with seeded(self.seed, self.step, self.workers.rank), self.autocast():
            loss = self.stage.loss(self._batch()).mean()
        self.scaler.scale(loss).backward()
        loss = loss.detach().float()
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        self.workers.average([loss, spent, *gradients])
        for optimiser, _ in self.optimisers:
            self.scaler.unscale_(optimiser)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        if norm.isfinite():
            warm_up_then_decay = min(0.1 + self.done / 0.03, 1, (1 - self.done) / 0.7)
            for optimiser, rate in self.optimisers:
                optimiser.param_groups[0]["lr"] = rate * warm_up_then_decay
                optimiser.step()
        self.scaler.update()
        # In float16 an overflowing gradient only means that the scaler must back off.
        return bool(loss.isfinite() and (norm.isfinite() or self.scaler.is_enabled()))

    def _check(self) -> None:
        losses = self._held_out_losses()
        if losses.mean() < self.best_losses.mean():
            self.best_losses = losses
            self.best_weights = copy.deepcopy(self.stage.module.state_dict())
        self.history.append(float(losses.mean().nan_to_num(math.inf)))

    def _has_stalled(self) -> bool:
        # The start does not count: a warm one is left behind until the rate decays.
        return bool(self.history) and self.history[::-1].index(min(self.history)) >= self.patience

    def _held_out_losses(self) -> Tensor:
        loss = self.stage.criterion or self.stage.loss
        size = self.stage.batch_size if self.stage.heavy else len(self.held_out)
        # The same noise at every check, so that checks are comparable.
        with torch.no_grad(), seeded(0, "held out"):
            losses = torch.cat([loss(batch) for batch in self.held_out.batches(size)])
        return self.workers.of_first(losses.cpu())
