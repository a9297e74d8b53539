"""A query's worlds, joined into a data set whose large arrays live on disk."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from elsewise.data.counts import as_sparse
from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind, Volume
from elsewise.data.large_arrays import allocate
from elsewise.diagnostics import Diagnostics
from elsewise.scm.engine.batch import Batch
from elsewise.scm.engine.worlds import World


class Samples(Dataset):
    """A Dataset that a model made.

    Attributes:
        diagnostics: The warnings that making it gave.
    """

    diagnostics: Diagnostics = ()


class Counterfactuals(Samples):
    """A Dataset of the same cases in another world.

    Attributes:
        effective_sample_size: For each input row, how many independent draws its inferred values
            are worth. It is infinite where nothing had to be inferred.
        diagnostics: The warnings that making it gave.
    """

    effective_sample_size: pd.Series


Result = TypeVar("Result", bound=Samples)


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
            codes = batch.values(name, worlds).contiguous().numpy()
            self.values[name][batch.place] = kind.decode(codes) if kind.is_array else codes
            self.was_set[name][batch.place] = batch.gather([world.is_set[name] for world in worlds])

    def as_dataset(
        self,
        result_class: type[Result],
        index: pd.Index,
        cases: Dataset | None = None,
        condition: str | None = None,
    ) -> Result:
        """With each row's draws one after another. It keeps the affine and sparsity of `cases`."""
        arrays, columns = {}, {}
        for name, kind in self.kinds.items():
            values = self.values[name].reshape(len(index), *kind.shape)
            if kind.is_array:
                arrays[name] = (
                    as_sparse(values)
                    if sparse.issparse(cases and name in cases and cases[name])
                    else values
                )
            else:
                columns[name] = kind.decode(values)
        was_set = pd.DataFrame({name: mask.ravel() for name, mask in self.was_set.items()}, index)
        frame = pd.DataFrame(columns, index=index)
        has_volume = any(isinstance(kind, Volume) for kind in self.kinds.values())
        return result_class(
            frame,
            arrays=arrays,
            intervened=was_set.drop(columns=[condition] if condition else []),
            kinds={name: kind for name, kind in self.kinds.items() if name != condition},
            condition=condition,
            affine=cases.affine if cases and has_volume else None,
        )
