"""How the brightness, contrast and sharpness of the training images follow their parents.

This is a second opinion on an edit, which shares nothing with the mechanism. It is a regression,
so a model keeps no image for it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.networks.features import plain_columns

_OCTAVES = 5
_POWERS, _ROWS_A_COLUMN = 3, 10
_VALUES_USED, _MIN_ROWS, _VALUES_AT_ONCE = 2**24, 200, 2**21
# Of the images' variance. It keeps the logarithm of a blank image's energy in bounds.
_LEAST_ENERGY = 1e-5


@dataclass
class Appearance:
    """For each channel: the mean, the log energy in each octave of frequency, and the skewness.

    Attributes:
        scaling: The centre and the spread of the parents' columns.
        slopes: Of those measures, on the columns and their powers.
        covariance: That of the slopes, for noise of unit variance in all the training rows.
        floor: What is added to each energy.
    """

    scaling: Tensor
    slopes: Tensor
    covariance: Tensor
    floor: Tensor

    @classmethod
    def of(cls, rows: Rows, kind: Kind, kinds: Mapping[str, Kind]) -> "Appearance | None":
        """None unless it is an image or volume, all of whose parents are single values."""
        parents = {name: kinds[name] for name in rows.parent_columns}
        if not kind.spatial_axes or not parents or any(one.is_array for one in parents.values()):
            return None
        sample = rows.at_most(max(_MIN_ROWS, _VALUES_USED // kind.size))
        x = _columns(parents, sample.parents)
        scaling = torch.stack([x.mean(0), x.std(0).clamp(min=1e-12)])
        powers = _POWERS if len(x) >= _ROWS_A_COLUMN * _POWERS * x.shape[1] else 1
        x = _powers(x, scaling, powers)
        x -= x.mean(0)
        parts = sample.batches(max(1, _VALUES_AT_ONCE // kind.size))
        planes = (_planes(part.value.numpy(), kind) for part in parts)
        y, skews = map(
            np.concatenate,
            zip(*((_measures(_spectra(one)), _moment(one, 3)) for one in planes), strict=True),
        )
        floor = _LEAST_ENERGY * y[..., 1:].sum(-1).mean() + 1e-30
        y[..., 1:] = np.log(y[..., 1:] + floor)
        inverse = torch.linalg.pinv(x.T @ x, rtol=1e-9, hermitian=True)
        slopes = inverse @ x.T @ torch.tensor(np.dstack([y, skews])).flatten(1)
        return cls(scaling, slopes, inverse * len(sample) / len(rows), torch.tensor([floor]))

    def step(self, kinds: Mapping[str, Kind], old: Parents, new: Parents) -> np.ndarray:
        """Each entry's change in the columns that the slopes are on."""
        powers = len(self.slopes) // self.scaling.shape[1]
        before, after = (_powers(_columns(kinds, one), self.scaling, powers) for one in (old, new))
        return (after - before).numpy()

    def corrected(
        self, observed: np.ndarray, edited: np.ndarray, step: np.ndarray, kind: Kind
    ) -> np.ndarray:
        """`edited`, with the measures that `observed` should have after this `step`."""
        observed, planes = _planes(observed, kind), _planes(edited, kind)
        change = (step @ self.slopes.numpy()).reshape(*planes.shape[:2], -1)
        change, skews = change[..., :-1], _moment(observed, 3) + change[..., -1]
        spectra, floor = _spectra(_skewed(planes, skews)), float(self.floor)
        before, found = _measures(_spectra(observed)), _measures(spectra)
        # Far from the training rows, powers of the parents run away.
        gains = (before + floor)[..., 1:] * np.exp(change[..., 1:].clip(-5, 5))
        gains = np.sqrt(gains / (found + floor)[..., 1:])
        sides = spectra.shape[2:]
        spectra *= gains[..., _octaves(sides) - 1]
        means = (before + change)[..., 0]
        spectra[..., _octaves(sides) == 0] = means[..., None] * math.sqrt(math.prod(sides))
        planes = fft.idctn(spectra, axes=range(2, spectra.ndim), norm="ortho")
        return np.moveaxis(planes, 1, -1).reshape(edited.shape)


def _columns(kinds: Mapping[str, Kind], parents: Parents) -> Tensor:
    return torch.cat([plain_columns(kind, parents[name]) for name, kind in kinds.items()], 1)


def _powers(columns: Tensor, scaling: Tensor, count: int) -> Tensor:
    standard = (columns - scaling[0]) / scaling[1]
    return torch.cat([standard**power for power in range(1, count + 1)], 1)


def _planes(images: np.ndarray, kind: Kind) -> np.ndarray:
    """Of shape (n, channels, *sides)."""
    planes = images.reshape(len(images), *kind.shape[: kind.spatial_axes], -1).astype(np.float32)
    return np.moveaxis(planes, -1, 1)


def _spectra(planes: np.ndarray) -> np.ndarray:
    return fft.dctn(planes, axes=range(2, planes.ndim), norm="ortho")


def _standardised(planes: np.ndarray) -> np.ndarray:
    flat = planes.reshape(*planes.shape[:2], -1)
    return (flat - flat.mean(2, keepdims=True)) / (flat.std(2, keepdims=True) + 1e-30)


def _moment(planes: np.ndarray, power: int) -> np.ndarray:
    return (_standardised(planes) ** power).mean(2)


def _skewed(planes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Bent by a parabola: one Newton step towards the `wanted` skewness."""
    z, skew = _standardised(planes), _moment(planes, 3)
    bend = (wanted - skew) / (3 * np.maximum(_moment(planes, 4) - skew**2 - 1, 0.5))
    parabola = bend.clip(-0.3, 0.3)[..., None] * (z**2 - skew[..., None] * z - 1)
    spread = planes.std(tuple(range(2, planes.ndim)), keepdims=True)
    return (planes + spread * parabola.reshape(planes.shape)).astype(np.float32)


def _octaves(sides: tuple[int, ...]) -> np.ndarray:
    """For each frequency: 0 for the mean, and otherwise from 1, the finest detail, upwards."""
    squares = reduce(np.add.outer, [(np.arange(side) / side) ** 2 for side in sides])
    octaves = np.ceil(-np.log2(np.maximum(squares, 1e-30)) / 2).clip(1, _OCTAVES)
    return np.where(squares > 0, octaves, 0).astype(int)


def _measures(spectra: np.ndarray) -> np.ndarray:
    """Of shape (n, channels, 1 + octaves): the mean, and then the variance in each octave."""
    flat, octaves = spectra.reshape(*spectra.shape[:2], -1), _octaves(spectra.shape[2:]).ravel()
    measures = flat**2 @ np.eye(1 + _OCTAVES, dtype=np.float32)[octaves] / len(octaves)
    measures[..., 0] = flat[..., 0] / math.sqrt(len(octaves))
    return measures.astype(float)
