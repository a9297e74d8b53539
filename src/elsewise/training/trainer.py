"""The one trainer: it takes a module through its stages, within a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from elsewise.data.rows import Rows
from elsewise.training.budget import Budget
from elsewise.training.checkpoint import Checkpoint, prefixed, unprefixed
from elsewise.training.distributed import Workers
from elsewise.training.loop import Settings, TrainingLoop, reseeded
from elsewise.training.stage import Stage

_SECONDS_TO_CONCLUDE = 3.0


@dataclass
class Trainer:
    """By default it works alone and keeps no checkpoint."""

    workers: Workers = field(default_factory=Workers)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run(
        self,
        owner: nn.Module,
        name: str,
        stages: Sequence[Stage],
        train: Rows,
        held_out: Rows,
        budget: Budget,
        key: str = "",
    ) -> None:
        """Train each stage's module, a part of `owner`. `key` names the work in the checkpoint."""
        if any(stage.heavy for stage in stages):
            self.workers.warm_up()
        usual_left = sum(stage.steps for stage in stages if stage.heavy)
        steps_left = budget.record.steps
        keys = [f"{key}/stage {position}" for position in range(len(stages))]
        shares = {
            stage.name or f"stage {position + 1}": max(1e-9, stage.share * self._share_left(key))
            for position, (stage, key) in enumerate(zip(stages, keys, strict=True))
        }
        if len(shares) < len(stages):
            raise ValueError(f"The stages of {name!r} need different names.")
        for stage, stage_key, part in zip(stages, keys, budget.parts(shares), strict=True):
            if stage.heavy:
                steps = budget.network_steps(stage.steps, usual_left, steps_left)
                usual_left, stage = usual_left - stage.steps, replace(stage, steps=steps)
            # A stage that the checkpoint has begun was wanted then.
            if not self.checkpoint.get(stage_key) and not self._is_wanted(stage):
                continue
            if stage.heavy and steps_left is not None:
                steps_left -= stage.steps
            try:
                self._run_stage(owner, name, stage, train, held_out, part, stage_key)
            finally:
                owner.cpu().eval()

    def _run_stage(
        self,
        owner: nn.Module,
        name: str,
        stage: Stage,
        train: Rows,
        held_out: Rows,
        budget: Budget,
        key: str,
    ) -> None:
        seed = int(torch.randint(2**31, (), generator=train.generator))
        earlier = self.checkpoint.get(key)
        if self._share_left(key) == 0:
            owner.load_state_dict(unprefixed("weights", earlier))
            budget.record.by_stage[budget.name] = int(earlier["step"])
            return
        settings = Settings.of(stage, self.workers)
        fabric, workers = settings.fabric, settings.workers
        train, held_out = (replace(rows, device=fabric.device) for rows in (train, held_out))
        owner.to(fabric.device).eval()
        if stage.prepare is not None:
            with torch.no_grad(), reseeded(train, seed, "prepare", workers.rank) as train:
                held_out = replace(held_out, generator=train.generator)
                train, held_out = stage.prepare(
                    train, held_out, stage.steps, budget.part("preparation"), fabric.autocast
                )
        workers.align(owner)
        loop = TrainingLoop(owner, name, stage, settings, train, held_out, seed, budget)
        if earlier:
            owner.load_state_dict(unprefixed("weights", earlier))
            loop.restore(earlier)

        def keep_if_due() -> None:
            if stage.heavy and self.checkpoint.is_due:
                self.checkpoint.put(key, prefixed("weights", owner.state_dict()) | loop.state())

        loop.run(budget.part(reserve=_SECONDS_TO_CONCLUDE if stage.conclude else 0), keep_if_due)
        owner.eval()
        if stage.conclude is not None:
            with torch.no_grad(), reseeded(held_out, seed, "conclude") as rows:
                stage.conclude(rows, budget.part("conclusion"))
        if stage.heavy:
            weights = prefixed("weights", owner.state_dict())
            self.checkpoint.put(key, weights | {"step": torch.tensor(loop.step)})

    @torch.no_grad()
    def _is_wanted(self, stage: Stage) -> bool:
        return stage.only_if is None or self.workers.of_first(bool(stage.only_if()))

    def _share_left(self, key: str) -> float:
        """A finished stage has weights in the checkpoint, and no state of its loop."""
        state = self.checkpoint.get(key)
        if "done" in state:
            return max(1e-9, 1 - float(state["done"]))
        return 0.0 if state else 1.0
