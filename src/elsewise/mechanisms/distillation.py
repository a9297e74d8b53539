"""Teach an `Editor` to do in one pass what abduction and generation do in many."""

import math
from time import monotonic

import numpy as np
import torch
from torch import Tensor

from elsewise.data.large_arrays import allocate
from elsewise.mechanisms.arrays import ArrayMechanism
from elsewise.mechanisms.base import Autocast, Parents, Rows, Stage
from elsewise.mechanisms.networks.editor import Editor
from elsewise.mechanisms.networks.encoders import hidden_matrices, rows_per_chunk
from elsewise.mechanisms.networks.predictor import training_steps

_SHARE = 0.55
_SHARE_FOR_EXAMPLES = 0.35
_USES_OF_AN_EXAMPLE = 10
_MOST_EXAMPLE_VALUES = 2**28
_MOST_UNEXPLAINED = 0.5


class Distillation:
    """An example is a real image and the teacher's edit of it, with the features of each."""

    def __init__(self, teacher: ArrayMechanism, editor: Editor, batch_size: int) -> None:
        self.teacher, self.editor, self.batch_size = teacher, editor, batch_size
        self.chunk = max(1, rows_per_chunk(teacher.kind) // 3)

    def stage(self, rows: int) -> Stage:
        network = self.editor.network
        return Stage(
            self._loss,
            self.editor,
            training_steps(rows, 12),
            self.batch_size,
            2e-3,
            hidden_matrices(self.editor, without=(network.head, network.stem)),
            _SHARE,
            heavy=True,
            prepare=self._prepare,
        )

    def has_succeeded(self, held_out: Rows) -> bool:
        """Whether the editor reproduces most of the teacher's edits of unseen images."""
        images, features = self._examples(held_out.at_most(self.chunk), held_out)
        miss = self.editor(images[:, 0], *features.unbind(1)) - images[:, 1]
        return bool(miss.abs().mean() < _MOST_UNEXPLAINED * images.diff(dim=1).abs().mean())

    def _prepare(
        self, train: Rows, held_out: Rows, steps: int, deadline: float, autocast: Autocast
    ) -> tuple[Rows, Rows]:
        end = monotonic() + _SHARE_FOR_EXAMPLES * (deadline - monotonic())
        self.editor.start_from(self.teacher.network, self.teacher.landmarks)  # type: ignore[arg-type]
        count = min(
            math.ceil(steps * self.batch_size / _USES_OF_AN_EXAMPLE),
            _MOST_EXAMPLE_VALUES // self.teacher.size,
        )
        with autocast():
            tests = self._stored(held_out, min(len(held_out), 2 * self.chunk, count), end)
            return self._stored(train, count, end), tests

    def _stored(self, rows: Rows, count: int, deadline: float) -> Rows:
        images = allocate((count, 2, *self.teacher.shape), np.float16)
        features = np.empty((count, 2, self.teacher.features.size), np.float32)
        made = 0
        for batch in rows[np.resize(torch.randperm(len(rows)).numpy(), count)].batches(self.chunk):
            place = slice(made, made := made + len(batch))
            images[place], features[place] = (own.cpu() for own in self._examples(batch, rows))
            if monotonic() > deadline:
                break
        return Rows(images, {"features": features}, np.arange(made), rows.device)

    def _examples(self, batch: Rows, donors: Rows) -> tuple[Tensor, Tensor]:
        teacher, donated = self.teacher, donors[torch.randint(len(donors), (len(batch),)).numpy()]
        new = _some_swapped(batch.parents, donated.parents)
        edited = teacher.generate(teacher.abduct(batch.value, batch.parents), new).to(batch.device)
        worlds = (batch.value, batch.parents), (edited, new)
        return (
            torch.stack([teacher.standard(*world) for world in worlds], 1),
            torch.stack([teacher.features(parents, len(batch)) for _, parents in worlds], 1),
        )

    def _loss(self, rows: Rows) -> Tensor:
        images, features = rows.value, rows.parents["features"]
        miss = self.editor(images[:, 0], *features.unbind(1)) - images[:, 1]
        return miss.abs().flatten(1).mean(1)


def _some_swapped(own: Parents, donated: Parents) -> dict[str, Tensor]:
    """Each row takes at least one donated parent, and more often few than many."""
    count = len(next(iter(own.values())))
    lots = torch.rand(len(own), count)
    swapped = lots <= torch.maximum(torch.rand(count) ** 1.5, lots.amin(0))
    return {
        name: value.where(~mask.to(value.device).view(-1, *[1] * (value.ndim - 1)), donated[name])
        for (name, value), mask in zip(own.items(), swapped, strict=True)
    }
