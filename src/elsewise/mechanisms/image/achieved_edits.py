"""How much of an edit a mechanism achieves, by what a predictor reads off the result."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from elsewise.data.rows import Rows
from elsewise.mechanisms.image.predictor import Predictor

_MIN_SHARE, _MIN_MOVEMENT = 0.5, 0.02
_MIN_READABILITY, _STANDARD_ERRORS = 0.15, 3.0


class AchievedEdit(NamedTuple):
    """What happens to held-out cases when one parent is set to another case's value.

    Attributes:
        share: How far the parent's reading moves, over how far it differs between real cases. It is
            NaN if the parent cannot be read off real cases.
        movement: How far the case moves, over how far two cases differ.
    """

    share: float
    movement: float

    @property
    def is_weak(self) -> bool:
        return self.movement < _MIN_MOVEMENT if math.isnan(self.share) else self.share < _MIN_SHARE


class EditTrial:
    """Gathers the edits of one parent, a batch at a time."""

    def __init__(self, predictor: Predictor, parent: str) -> None:
        self.predictor, self.parent = predictor, parent
        self.projections: list[Tensor] = []
        self.moved = self.between_cases = 0.0

    def add(self, rows: Rows, donors: Rows, edited: Tensor) -> None:
        """`edited` is `rows` with the parent's values in `donors`."""
        before, real, after = (
            self.predictor.readings(images)[self.parent]
            for images in (rows.value, donors.value, edited)
        )
        asked = self._ideal_reading(donors) - self._ideal_reading(rows)
        changes = torch.stack([asked, real - before, after - before])
        self.projections.append((changes * asked).sum(2).cpu())
        self.moved += float((edited - rows.value).abs().sum())
        self.between_cases += float((donors.value - rows.value).abs().sum())

    def result(self) -> AchievedEdit:
        projections = torch.cat(self.projections, 1)
        asked, real, achieved = projections.mean(1).tolist()
        error = float(projections[1].std(correction=0)) / projections.shape[1] ** 0.5
        is_readable = real > max(_MIN_READABILITY * asked, _STANDARD_ERRORS * error)
        movement = self.moved / self.between_cases if self.between_cases else math.nan
        return AchievedEdit(achieved / real if is_readable else math.nan, movement)

    def _ideal_reading(self, rows: Rows) -> Tensor:
        codes, kind = rows.parents[self.parent], self.predictor.targets[self.parent]
        if kind.is_ordered:
            position = list(self.predictor.targets).index(self.parent)
            return (codes / self.predictor.spread[position])[:, None].float()
        return functional.one_hot(codes.long(), len(kind.labels)).float()
