"""Teach an `Editor` to do in one pass what the flow does in many."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from elsewise.data.large_arrays import allocate
from elsewise.data.rows import Rows
from elsewise.mechanisms.image.flow import Flow
from elsewise.mechanisms.image.predictor import training_steps
from elsewise.networks.editor import Editor
from elsewise.networks.encoders import VALUES_A_CHUNK, hidden_matrices
from elsewise.training.budget import Budget
from elsewise.training.stage import Autocast, Stage

Examples = Callable[[Rows, Rows], tuple[Tensor, Tensor]]
"""From rows and donors of new parents, to standard images and features. Each has the observed world
and the edited one along its second axis."""

_SHARE, _SHARE_FOR_EXAMPLES = 0.5, 0.4
_USES_OF_AN_EXAMPLE = 10
_MAX_EXAMPLE_VALUES, _TEST_EXAMPLES = 2**27, 64
_SHARE_REVERSED = 0.4
_SQUARES_WEIGHT = 0.15


class Distillation:
    """An example is a real image and the flow's edit of it, with the parents of each."""

    def __init__(self, flow: Flow, editor: Editor, examples: Examples, batch_size: int) -> None:
        self.flow, self.editor, self.examples, self.batch_size = flow, editor, examples, batch_size

    def stage(self, rows: int) -> Stage:
        return Stage(
            self._loss,
            self.editor,
            training_steps(rows, 20),
            self.batch_size,
            learning_rate=2e-3,
            matrices=hidden_matrices(self.editor),
            share=_SHARE,
            heavy=True,
            prepare=self._prepare,
            name="editor",
        )

    def _prepare(
        self, train: Rows, held_out: Rows, steps: int, budget: Budget, autocast: Autocast
    ) -> tuple[Rows, Rows]:
        budget = budget.part(share=_SHARE_FOR_EXAMPLES)
        self.editor.start_from(self.flow.network)
        wanted = math.ceil(steps * self.batch_size / _USES_OF_AN_EXAMPLE)
        count = min(wanted, _MAX_EXAMPLE_VALUES // self.flow.size)
        with autocast():
            tests = self._stored(held_out, min(count, _TEST_EXAMPLES), budget.part("held out", 0.2))
            return self._stored(train, count, budget.part("training")), tests

    def _stored(self, rows: Rows, count: int, budget: Budget) -> Rows:
        images, features = allocate((count, 2, *self.flow.shape), np.float16), []
        order, donors = (
            np.resize(torch.randperm(len(rows), generator=rows.generator).numpy(), count),
            torch.randint(len(rows), (count,), generator=rows.generator).numpy(),
        )
        chunk, clock = max(4, min(VALUES_A_CHUNK // self.flow.size, 64)), budget.clock()
        for start in range(0, count, chunk):
            place = slice(start, start + chunk)
            made = [
                part.cpu().numpy()
                for part in self.examples(rows[order[place]], rows[donors[place]])
            ]
            images[place] = made[0]
            features.append(made[1])
            if clock.has_run_out(place.stop):
                break
        columns = {"features": np.concatenate(features)}
        return Rows(
            images, columns, np.arange(len(columns["features"])), rows.device, rows.generator
        )

    def _loss(self, rows: Rows) -> Tensor:
        # Run backwards, an example has a real image as its target.
        cut = int(_SHARE_REVERSED * len(rows))
        (source, target), (old, new) = (
            torch.cat([pairs[:cut].flip(1), pairs[cut:]]).unbind(1)
            for pairs in (rows.value, rows.parents["features"])
        )
        miss = (self.editor(source, old, new) - target).abs()
        return (miss + _SQUARES_WEIGHT * miss**2).flatten(1).mean(1)
