"""A query's worlds, joined into a data set whose large arrays live on disk."""

from collections.abc import Mapping, Sequence
from typing import Self, cast

import numpy as np
import pandas as pd

from elsewise.data.cases import Cases
from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind
from elsewise.data.large_arrays import allocate
from elsewise.diagnostics import Diagnostics
from elsewise.scm.engine.batch import Batch
from elsewise.scm.engine.worlds import World


class Samples(Dataset):
    """A Dataset that a model made.

    Attributes:
        diagnostics: The warnings that making it gave. Any part of it keeps them.
    """

    diagnostics: Diagnostics = ()

    def _subset(self, rows: np.ndarray | slice, names: list[str]) -> Self:
        subset = cast(Self, super()._subset(rows, names))
        subset.__class__, subset.diagnostics = type(self), self.diagnostics
        return subset


class Counterfactuals(Samples):
    """A Dataset of the same cases in another world.

    Attributes:
        effective_sample_size: For each input row, how many independent draws its inferred values
            are worth. It is infinite where nothing had to be inferred.
        diagnostics: The warnings that making it gave.
    """

    effective_sample_size: pd.Series

    def _subset(self, rows: np.ndarray | slice, names: list[str]) -> Self:
        subset, sizes = super()._subset(rows, names), self.effective_sample_size
        has_draws = subset.index.nlevels > sizes.index.nlevels
        kept = subset.index.droplevel(-1) if has_draws else subset.index
        subset.effective_sample_size = sizes[sizes.index.isin(kept)]
        return subset


class Collector:
    def __init__(self, kinds: Mapping[str, Kind], rows: int, draws: int) -> None:
        self.kinds = kinds
        self.values = {
            name: allocate((rows, draws, *kind.shape), kind.dtype if kind.is_array else np.float64)
            for name, kind in kinds.items()
        }
        self.was_set = {name: allocate((rows, draws), bool) for name in kinds}

    def add(self, batch: Batch, worlds: Sequence[World]) -> None:
        for name, kind in self.kinds.items():
            if name not in worlds[0].values:
                continue
            codes = batch.values(name, worlds).contiguous().numpy()
            self.values[name][batch.place] = kind.decode(codes) if kind.is_array else codes
            self.was_set[name][batch.place] = batch.gather([world.is_set[name] for world in worlds])

    def answers(self, index: pd.Index, source: Dataset | None = None) -> Cases:
        """With each row's draws one after another."""
        values = {
            name: self.values[name].reshape(-1, *kind.shape) for name, kind in self.kinds.items()
        }
        was_set = {name: mask.ravel() for name, mask in self.was_set.items()}
        return Cases(index, dict(self.kinds), values, was_set, source=source)
