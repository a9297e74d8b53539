"""Teach an `Editor` to do in one pass what the flow does in many."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional

from elsewise.data.large_arrays import allocate
from elsewise.data.rows import Parents, Rows
from elsewise.mechanisms.image.predictor import training_steps
from elsewise.networks.editor import Editor
from elsewise.networks.encoders import hidden_matrices, rows_per_chunk
from elsewise.networks.grids import per_row
from elsewise.training.budget import Budget
from elsewise.training.stage import Autocast, Stage

if TYPE_CHECKING:
    from elsewise.mechanisms.image.flow_matching import FlowMatching

_SHARE = 0.55
_SHARE_FOR_EXAMPLES = 0.35
_USES_OF_AN_EXAMPLE = 10
_MAX_EXAMPLE_VALUES = 2**27
_TEST_EXAMPLES, _MIN_TEST_EXAMPLES = 256, 32
_MAX_UNEXPLAINED = 0.3
_SHARE_REVERSED = 0.4
_SQUARES_WEIGHT, _PREDICTOR_WEIGHT, _CLASS_WEIGHT = 0.15, 0.06, 1.2
# Below 1, so that a faint edit survives if the flow makes it consistently.
_STILLNESS_WEIGHT = 0.45
_FAINT = 0.15


class Distillation:
    """An example is a real image and the flow's edit of it, with the parents of each.

    Every tensor of examples has the two worlds along its second axis.
    """

    def __init__(self, teacher: "FlowMatching", editor: Editor) -> None:
        self.teacher, self.editor = teacher, editor
        self.batch_size = max(4, teacher.batch_size // 2)
        self.scalars = list(teacher.predictor.targets) if teacher.predictor else []
        self.readable: list[str] = []
        self.chunk = max(1, rows_per_chunk(teacher.kind) // 3)

    def stage(self, rows: int) -> Stage:
        return Stage(
            self._loss,
            self.editor,
            training_steps(rows, 20),
            self.batch_size,
            2e-3,
            hidden_matrices(self.editor),
            _SHARE,
            heavy=True,
            prepare=self._prepare,
            conclude=self._accept_or_reject,
            name="editor",
            only_if=lambda: bool(self.teacher.flow_edits),
        )

    def _accept_or_reject(self, examples: Rows, budget: Budget) -> None:
        """The editor answers if it reproduces most of the flow's edits of held-out images."""
        missed = moved = 0.0
        for batch in examples.batches(self.chunk):
            source, target = batch.value.unbind(1)
            edited = self._edited(source, batch.parents["means"], batch.parents["features"])
            missed += float((edited - target).square().sum())
            moved += float((source - target).square().sum())
        self.teacher.is_distilled.fill_(missed < _MAX_UNEXPLAINED * moved)

    def _prepare(
        self, train: Rows, held_out: Rows, steps: int, budget: Budget, autocast: Autocast
    ) -> tuple[Rows, Rows]:
        budget = budget.part(share=_SHARE_FOR_EXAMPLES)
        self.editor.start_from(self.teacher.flow.network)
        if self.teacher.predictor is not None:
            self.teacher.predictor.requires_grad_(False)
            readable = self.teacher.predictor.readable(held_out.at_most(500))
            self.readable = [name for name in readable if name in self._visible_parents()]
        count = min(
            math.ceil(steps * self.batch_size / _USES_OF_AN_EXAMPLE),
            _MAX_EXAMPLE_VALUES // self.teacher.size,
        )
        test_count = max(_MIN_TEST_EXAMPLES, min(len(held_out), _TEST_EXAMPLES, count))
        with autocast():
            tests = self._stored(
                held_out, test_count, budget.part("held out", 0.2), _MIN_TEST_EXAMPLES
            )
            return self._stored(train, count, budget.part("training"), 1), tests

    def _visible_parents(self) -> list[str]:
        parents = zip(self.teacher.parent_kinds, self.teacher.acts_by_gain.tolist(), strict=True)
        return [name for name, acts_by_gain in parents if not acts_by_gain]

    def _stored(self, rows: Rows, count: int, budget: Budget, at_least: int) -> Rows:
        images, means = (allocate((count, 2, *self.teacher.shape), np.float16) for _ in range(2))
        features = np.empty((count, 2, self.teacher.features.size), np.float32)
        codes, made = np.empty((count, 2, len(self.scalars))), 0
        order, clock = torch.randperm(len(rows), generator=rows.generator), budget.clock()
        for batch in rows[np.resize(order.numpy(), count)].batches(self.chunk):
            place = slice(made, made + len(batch))
            parts = (part.cpu().numpy() for part in self._examples(batch, rows))
            images[place], means[place], features[place], codes[place] = parts
            made = place.stop
            if clock.has_run_out(made) and made >= at_least:
                break
        columns = {"means": means, "features": features, "codes": codes}
        return Rows(images, columns, np.arange(made), rows.device, rows.generator)

    def _examples(self, batch: Rows, donors: Rows) -> list[Tensor]:
        """Standard images, their means, the parents' features, and the scalar parents' codes."""
        teacher, count = self.teacher, len(batch)
        donated = donors[torch.randint(len(donors), (count,), generator=batch.generator).numpy()]
        visible = {name: batch.parents[name] for name in self._visible_parents()}
        worlds = (
            batch.parents,
            batch.parents | _some_swapped(visible, donated.parents, batch.generator),
        )
        before, after = (teacher.features(parents, count) for parents in worlds)
        old, new = (
            teacher.condition(before),
            teacher.condition(teacher.as_the_flow_sees(before, after)),
        )
        source = teacher.effects.remove(teacher.scaling(batch.value), old.features)
        assert old.mean is not None and new.mean is not None and new.bounds is not None
        target = teacher.flow.edit(source, old, new).clamp(*new.bounds)
        codes = [
            torch.column_stack(
                [source.new_empty(count, 0), *(parents[name] for name in self.scalars)]
            )
            for parents in worlds
        ]
        images = source, target.where(target.isfinite(), source)
        pairs = images, (old.mean, new.mean), (old.features, new.features), tuple(codes)
        return [torch.stack(pair, 1) for pair in pairs]

    def _edited(self, source: Tensor, means: Tensor, features: Tensor) -> Tensor:
        return self.editor(source, features[:, 0], features[:, 1], (means[:, 0], means[:, 1]))

    def _loss(self, rows: Rows) -> Tensor:
        # Run backwards, an example has a real image as its target.
        cut = int(_SHARE_REVERSED * len(rows))
        images, means, features, codes = (
            torch.cat([pairs[:cut].flip(1), pairs[cut:]])
            for pairs in (rows.value, *rows.parents.values())
        )
        source, target = images.unbind(1)
        edited = self._edited(source, means, features)
        miss, drift = (edited - target).abs(), (edited - source).abs() * _is_faint(target - source)
        loss = (miss + _SQUARES_WEIGHT * miss**2 + _STILLNESS_WEIGHT * drift).flatten(1).mean(1)
        return loss + _PREDICTOR_WEIGHT * self._left_undone(source, edited, features, codes)

    def _left_undone(
        self, source: Tensor, edited: Tensor, features: Tensor, codes: Tensor
    ) -> Tensor:
        """How far the predictor finds the edit from the change asked for (Ribeiro et al. 2023)."""
        teacher, predictor = self.teacher, self.teacher.predictor
        if predictor is None or not self.readable or teacher.effects.deforms:
            return source.new_zeros(())

        def outputs(standard: Tensor, world: int) -> dict[str, Tensor]:
            image = teacher.scaling.inverse(teacher.effects.restore(standard, features[:, world]))
            return predictor(image.clamp(teacher.kind.low, teacher.kind.high))

        with torch.no_grad():
            before = outputs(source, 0)
        after, total = outputs(edited, 1), source.new_zeros(len(source))
        for position, (name, kind) in enumerate(predictor.targets.items()):
            old, new = codes[..., position].T
            if name not in self.readable:
                continue
            if kind.is_ordered:
                # Changes are compared, so that the predictor's error is not drawn into a case.
                asked = ((new - old) / predictor.spread[position]).float()
                done = (after[name] - before[name])[:, 0]
                total = total + functional.smooth_l1_loss(done, asked, reduction="none", beta=0.1)
            else:
                miss = functional.cross_entropy(after[name], new.long(), reduction="none")
                total = total + _CLASS_WEIGHT * miss * (old != new)
        return total


def _is_faint(edits: Tensor) -> Tensor:
    """The pixels around which an edit is slight, beside its own strongest part."""
    pool = functional.max_pool2d if edits.ndim == 4 else functional.max_pool3d
    nearby = pool(edits.abs().amax(1, keepdim=True), 3, 1, 1)
    return nearby < _FAINT * per_row(nearby.flatten(1).amax(1), nearby)


def _some_swapped(
    parents: Parents, donated: Parents, generator: Generator | None
) -> dict[str, Tensor]:
    """Each row takes at least one donated parent, and more often few than many."""
    count = len(next(iter(parents.values())))
    lots = torch.rand(len(parents), count, dtype=torch.float32, generator=generator)
    thresholds = torch.rand(count, dtype=torch.float32, generator=generator) ** 1.5
    swapped = lots <= torch.maximum(thresholds, lots.amin(0))
    return {
        name: value.where(~per_row(mask.to(value.device), value), donated[name])
        for (name, value), mask in zip(parents.items(), swapped, strict=True)
    }
