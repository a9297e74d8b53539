"""The one trainer: gradient descent on a stage, stopped by held-out loss, steps or the clock."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from elsewise.errors import warn
from elsewise.mechanisms.base import Mechanism, Rows, Stage, clearly_lower
from elsewise.progress import progress_bar
from elsewise.randomness import seeded
from elsewise.scm.muon import Muon

_MUON_RATE_FACTOR = 8
_STEP_FACTOR_WITH_TIME_LIMIT = 4
_LIGHT_PATIENCE, _HEAVY_PATIENCE = 3, 6
_FEWEST_STEPS = 100
_LIGHT_CHECK_INTERVAL = 20
_HEAVY_CHECKS = 10


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so only native support counts."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def fit_mechanism(mechanism: Mechanism, train: Rows, held_out: Rows, deadline: float) -> None:
    mechanism.eval()
    with torch.no_grad():
        mechanism.start(train, held_out, deadline)
    stages = mechanism.stages(len(train))
    if stages and not mechanism.is_heavy and time.monotonic() > deadline:
        warn(
            f"time_limit cut short the fit of {mechanism.name!r}, which may miss a curve. Allow "
            "more time."
        )
    # The last moments are for `finish`.
    end = (
        deadline
        if math.isinf(deadline)
        else deadline - min(5.0, 0.1 * (deadline - time.monotonic()))
    )
    for position, stage in enumerate(stages):
        run_stage(
            mechanism, mechanism.name, stage, train, held_out, share_of(end, stages[position:])
        )
    with torch.no_grad():
        mechanism.finish(train, held_out, deadline - 0.3)
    settle(mechanism)


def share_of(deadline: float, stages: Sequence[Stage]) -> float:
    """The deadline for the first of the remaining `stages`."""
    now = time.monotonic()
    return now + (deadline - now) * stages[0].share / sum(stage.share for stage in stages)


def settle(mechanism: Mechanism) -> None:
    """Ready a fitted mechanism for queries."""
    mechanism.eval().zero_grad()
    if mechanism.kind.is_array and mechanism.is_heavy:
        mechanism.to(best_device())


def run_stage(
    owner: torch.nn.Module, name: str, stage: Stage, train: Rows, held_out: Rows, deadline: float
) -> None:
    """Train `stage.module`, a part of `owner`, and leave it with its best weights."""
    if not stage.heavy and time.monotonic() >= deadline:
        return
    device = best_device() if stage.heavy else torch.device("cpu")
    owner.to(device).train()
    try:
        _Descent(
            name, stage, replace(train, device=device), replace(held_out, device=device), deadline
        ).run()
    finally:
        owner.cpu().eval()


class _Descent:
    def __init__(
        self, name: str, stage: Stage, train: Rows, held_out: Rows, deadline: float
    ) -> None:
        self.name, self.stage, self.train, self.deadline = name, stage, train, deadline
        self.held_out = held_out.at_most(8 * stage.batch_size if stage.heavy else 4000)
        self.is_timed = stage.heavy and math.isfinite(deadline)
        self.steps = stage.steps * (_STEP_FACTOR_WITH_TIME_LIMIT if self.is_timed else 1)
        self.check_interval = (
            1 / _HEAVY_CHECKS if stage.heavy else _LIGHT_CHECK_INTERVAL / self.steps
        )
        self.patience = _HEAVY_PATIENCE if stage.heavy else _LIGHT_PATIENCE
        self.bfloat16 = stage.heavy and has_fast_bfloat16(train.device)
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

    def run(self) -> None:
        started = time.monotonic()
        first_losses = best_losses = self._held_out_losses()
        first_weights = best_weights = copy.deepcopy(self.stage.module.state_dict())
        # Stop early enough for one more step and the last check.
        seconds = self.deadline - time.monotonic() - 3 * (time.monotonic() - started)
        started, step, done = time.monotonic(), 0, 0.0
        history: list[float] = []
        with progress_bar(f"Fitting {self.name}") as report:
            for batch in self._batches() if seconds > 0 else ():
                if not self._step(batch, done):
                    warn(
                        f"The loss of {self.name!r} turned NaN at step {step}. Its fit stopped and "
                        "keeps the last good weights. Look for extreme values in it or its parents."
                    )
                    break
                step += 1
                clock = (time.monotonic() - started) / seconds
                done = max(step / self.steps, clock if self.is_timed or clock >= 1 else 0)
                report(done)
                if done >= min(1, (len(history) + 1) * self.check_interval):
                    losses = self._held_out_losses()
                    if losses.mean() < best_losses.mean():
                        best_losses = losses
                        best_weights = copy.deepcopy(self.stage.module.state_dict())
                    history.append(float(losses.mean().nan_to_num(math.inf)))
                    # The start does not count: a warm one is left behind until the rate decays.
                    if done >= 1 or len(history) - 1 - np.argmin(history) >= self.patience:
                        break
        if self.is_timed and step < min(_FEWEST_STEPS, self.steps) and (done >= 1 or seconds <= 0):
            warn(f"time_limit left only {step} training steps for {self.name!r}. Allow more time.")
        unproven = self.stage.must_prove and not clearly_lower(best_losses, first_losses)
        self.stage.module.load_state_dict(first_weights if unproven else best_weights)

    def _batches(self) -> Iterator[Rows]:
        size = min(self.stage.batch_size, len(self.train))
        while True:
            order = torch.randperm(len(self.train)).numpy()
            yield from self.train[order[: len(order) // size * size]].batches(size)

    def _step(self, batch: Rows, done: float) -> bool:
        self.stage.module.zero_grad()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=self.bfloat16):
            loss = self.stage.loss(batch).mean()
        loss.backward()
        if not (
            loss + torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        ).isfinite():
            return False
        warm_up_then_decay = min(0.1 + done / 0.03, 1, (1 - done) / 0.7)
        for optimiser, rate in self.optimisers:
            optimiser.param_groups[0]["lr"] = rate * warm_up_then_decay
            optimiser.step()
        return True

    def _held_out_losses(self) -> Tensor:
        # The same noise at every check, so that checks are comparable.
        with torch.no_grad(), seeded(0, "held out"):
            size = self.stage.batch_size if self.stage.heavy else len(self.held_out)
            return torch.cat(
                [
                    (self.stage.criterion or self.stage.loss)(batch)
                    for batch in self.held_out.batches(size)
                ]
            )
