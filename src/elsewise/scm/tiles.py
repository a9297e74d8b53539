"""An edit of patches, applied to a whole field."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from elsewise.data.kinds import Kind
from elsewise.data.large_arrays import allocate
from elsewise.scm.edits import Edit

_VALUES_AT_ONCE = 2**20


def tiles(field: tuple[int, ...], kind: Kind, overlap: float) -> Iterator[tuple[slice, ...]]:
    """Patches of this kind that cover a field, spread evenly along each axis."""
    axes = []
    for length, side in zip(field, kind.shape[: kind.spatial_axes], strict=False):
        count = 1 + math.ceil((length - side) / max(1, side * (1 - overlap)))
        starts = np.linspace(0, length - side, count).round().astype(int)
        axes.append([slice(start, start + side) for start in starts])
    return itertools.product(*axes)


def tiled_change(edit: Edit, field: np.ndarray, kind: Kind) -> np.ndarray:
    """The mean change of the tiles over each pixel. Each fades out to its edges, so none shows."""
    sides = kind.shape[: kind.spatial_axes]
    fades = [np.sin(np.pi * (np.arange(side) + 0.5) / side) ** 2 for side in sides]
    window = reduce(np.multiply.outer, fades).reshape(*sides, *[1] * (field.ndim - len(sides)))
    change = allocate(field.shape, np.float32)
    weight = allocate(field.shape[: len(sides)] + window.shape[len(sides) :], np.float32)
    change[:] = weight[:] = 0
    waiting = tiles(field.shape, kind, overlap=0.5)
    while places := list(itertools.islice(waiting, max(1, _VALUES_AT_ONCE // kind.size))):
        patches = np.stack([field[place] for place in places])
        for place, own in zip(places, edit(patches) - patches, strict=True):
            change[place] += window * own
            weight[place] += window
    change /= weight
    return change
