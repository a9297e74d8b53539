"""Teach an `Editor` to do in one pass what abduction and generation do in many."""

import math

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional

from elsewise.data.kinds import Categorical
from elsewise.data.large_arrays import allocate
from elsewise.data.rows import Parents, Rows
from elsewise.mechanisms.array.base import ArrayMechanism
from elsewise.mechanisms.array.predictor import training_steps
from elsewise.networks.editor import Editor
from elsewise.networks.encoders import hidden_matrices, rows_per_chunk
from elsewise.training.budget import Budget
from elsewise.training.stage import Autocast, Stage

_SHARE = 0.55
_SHARE_FOR_EXAMPLES = 0.35
_USES_OF_AN_EXAMPLE = 10
_MAX_EXAMPLE_VALUES = 2**28
_MAX_UNEXPLAINED = 0.3
_SHARE_REVERSED = 0.4
_SQUARES_WEIGHT, _PREDICTOR_WEIGHT, _CLASS_WEIGHT = 0.15, 0.06, 1.2
# Below 1, so that a faint edit survives if the teacher makes it consistently.
_STILLNESS_WEIGHT = 0.45
_FAINT = 0.15


class Distillation:
    """An example is a real image and the teacher's edit of it, with the parents of each.

    Every tensor of examples has the two worlds along its second axis.
    """

    def __init__(self, teacher: ArrayMechanism, editor: Editor, batch_size: int) -> None:
        self.teacher, self.editor, self.batch_size = teacher, editor, max(8, batch_size // 2)
        self.scalars = list(teacher.predictor.targets) if teacher.predictor else []
        self.readable: list[str] = []
        self.chunk = max(1, rows_per_chunk(teacher.kind) // 3)

    def stage(self, rows: int) -> Stage:
        network = self.editor.network
        return Stage(
            self._loss,
            self.editor,
            training_steps(rows, 20),
            self.batch_size,
            2e-3,
            hidden_matrices(self.editor, without=(network.head, network.stem)),
            _SHARE,
            heavy=True,
            prepare=self._prepare,
            name="editor",
        )

    def has_succeeded(self, held_out: Rows) -> bool:
        """Whether the editor reproduces most of the teacher's edits of unseen images."""
        images, features, _ = self._examples(held_out.at_most(self.chunk), held_out)
        miss = self.editor(images[:, 0], *features.unbind(1)) - images[:, 1]
        missed = miss.square().flatten(1).sum(1)
        moved = images.diff(dim=1).square().flatten(1).sum(1)
        # The teacher now and then goes wild on one image, which the editor is right not to copy.
        usual = missed <= missed.quantile(0.95, interpolation="higher")
        return bool(missed[usual].sum() < _MAX_UNEXPLAINED * moved[usual].sum())

    def _prepare(
        self, train: Rows, held_out: Rows, steps: int, budget: Budget, autocast: Autocast
    ) -> tuple[Rows, Rows]:
        budget = budget.part(share=_SHARE_FOR_EXAMPLES)
        self.editor.start_from(self.teacher.network, self.teacher.landmarks)  # type: ignore[arg-type]
        if self.teacher.predictor is not None:
            self.teacher.predictor.requires_grad_(False)
            self.readable = self.teacher.predictor.readable(held_out.at_most(500))
        count = min(
            math.ceil(steps * self.batch_size / _USES_OF_AN_EXAMPLE),
            _MAX_EXAMPLE_VALUES // self.teacher.size,
        )
        with autocast():
            tests = self._stored(
                held_out, min(len(held_out), 2 * self.chunk, count), budget.part("held out")
            )
            return self._stored(train, count, budget.part("training")), tests

    def _stored(self, rows: Rows, count: int, budget: Budget) -> Rows:
        images = allocate((count, 2, *self.teacher.shape), np.float16)
        features = np.empty((count, 2, self.teacher.features.size), np.float32)
        codes, made = np.empty((count, 2, len(self.scalars))), 0
        order, clock = torch.randperm(len(rows), generator=rows.generator), budget.clock()
        for batch in rows[np.resize(order.numpy(), count)].batches(self.chunk):
            place = slice(made, made + len(batch))
            parts = (part.cpu().numpy() for part in self._examples(batch, rows))
            images[place], features[place], codes[place] = parts
            made = place.stop
            if clock.has_run_out(made):
                break
        return Rows(
            images,
            {"features": features, "codes": codes},
            np.arange(made),
            rows.device,
            rows.generator,
        )

    def _examples(self, batch: Rows, donors: Rows) -> list[Tensor]:
        """Standardised images, the parents' features, and the scalar parents' codes."""
        teacher, donated = (
            self.teacher,
            donors[torch.randint(len(donors), (len(batch),), generator=batch.generator).numpy()],
        )
        new = _some_swapped(batch.parents, donated.parents, batch.generator)
        edited = teacher.trial_edit(batch, new)

        def world(value: Tensor, parents: Parents) -> tuple[Tensor, Tensor, Tensor]:
            codes = [value.new_empty(len(value), 0), *(parents[name] for name in self.scalars)]
            features = teacher.features(parents, len(value))
            return teacher.standard(value, parents), features, torch.column_stack(codes)

        pairs = zip(world(batch.value, batch.parents), world(edited, new), strict=True)
        return [torch.stack(pair, 1) for pair in pairs]

    def _loss(self, rows: Rows) -> Tensor:
        # Run backwards, an example has a real image as its target.
        cut = int(_SHARE_REVERSED * len(rows))
        images, features, codes = (
            torch.cat([pairs[:cut].flip(1), pairs[cut:]])
            for pairs in (rows.value, rows.parents["features"], rows.parents["codes"])
        )
        source, target = images.unbind(1)
        edited = self.editor(source, *features.unbind(1))
        miss, drift = (edited - target).abs(), (edited - source).abs() * _is_faint(target - source)
        loss = (miss + _SQUARES_WEIGHT * miss**2 + _STILLNESS_WEIGHT * drift).flatten(1).mean(1)
        return loss + _PREDICTOR_WEIGHT * self._left_undone(source, edited, features, codes)

    def _left_undone(
        self, source: Tensor, edited: Tensor, features: Tensor, codes: Tensor
    ) -> Tensor:
        """How far the predictor finds the edit from the change asked for (Ribeiro et al. 2023)."""
        teacher, predictor = self.teacher, self.teacher.predictor
        if predictor is None or not self.readable:
            return source.new_zeros(())

        def reading(standard: Tensor, world: int) -> dict[str, Tensor]:
            plain = features[:, world, : teacher.features.plain_size].double()
            image = teacher.standardise.inverse(standard, plain)
            return predictor(image.clamp(teacher.kind.low, teacher.kind.high))

        before, after, total = reading(source, 0), reading(edited, 1), source.new_zeros(len(source))
        for position, (name, kind) in enumerate(predictor.targets.items()):
            old, new = codes[..., position].T
            if name not in self.readable:
                continue
            if isinstance(kind, Categorical):
                miss = functional.cross_entropy(after[name], new.long(), reduction="none")
                total = total + _CLASS_WEIGHT * miss * (old != new)
            else:
                # Changes are compared, so that the predictor's error is not drawn into a case.
                asked = ((new - old) / predictor.spread[position]).float()
                done = (after[name] - before[name])[:, 0]
                total = total + functional.smooth_l1_loss(done, asked, reduction="none", beta=0.1)
        return total


def _is_faint(edits: Tensor) -> Tensor:
    """The pixels around which an edit is slight, beside its own strongest part."""
    nearby = functional.max_pool2d(edits.abs().amax(1, keepdim=True), 3, 1, 1)
    return nearby < _FAINT * nearby.amax((2, 3), keepdim=True)


def _some_swapped(
    parents: Parents, donated: Parents, generator: Generator | None
) -> dict[str, Tensor]:
    """Each row takes at least one donated parent, and more often few than many."""
    count = len(next(iter(parents.values())))
    lots = torch.rand(len(parents), count, dtype=torch.float32, generator=generator)
    thresholds = torch.rand(count, dtype=torch.float32, generator=generator) ** 1.5
    swapped = lots <= torch.maximum(thresholds, lots.amin(0))
    return {
        name: value.where(~mask.to(value.device).view(-1, *[1] * (value.ndim - 1)), donated[name])
        for (name, value), mask in zip(parents.items(), swapped, strict=True)
    }
