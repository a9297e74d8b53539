"""Input rows × draws, spread over the members of a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind
from elsewise.diagnostics import ImputationWarning, warn
from elsewise.errors import InputError, listing
from elsewise.mechanisms.base import as_tensor
from elsewise.randomness import derived_seed, numpy_generator, seeded
from elsewise.scm.engine.imputation import complete
from elsewise.scm.engine.worlds import Equations, Individuals, World, is_missing

_LOW_SAMPLE_SIZE = 40


@dataclass
class Cohort:
    """Draw j of every row uses the same member, so a draw is one coherent model.

    Attributes:
        members: For each part, its position among the model's members.
        places: For each part, where its entries go in the order (row, draw).
    """

    parts: list[Individuals]
    members: list[int]
    places: list[Tensor]
    effective_sample_size: np.ndarray

    @classmethod
    def observed(
        cls,
        members: Sequence[Equations],
        seen: World,
        index: pd.Index,
        draws: int,
        seed: int,
        first_row: int = 0,
    ) -> "Cohort":
        parts, places, count = [], [], len(index)
        sizes = torch.full((count,), math.inf, dtype=torch.float64)
        shares = _shares(len(members), draws, seed)
        for member, own in shares.items():
            own_seed, equations = derived_seed(seed, member, first_row), members[member]
            with seeded(own_seed, "missing"):
                factual, own_sizes = complete(equations, seen, len(own), index)
            rows = torch.arange(count).repeat(len(own))
            parts.append(Individuals(equations, factual, first_row + rows, count, own_seed))
            places.append(rows * draws + own.repeat_interleave(count))
            sizes = sizes.minimum(own_sizes)
        return cls(parts, list(shares), places, sizes.numpy())

    @classmethod
    def new(cls, members: Sequence[Equations], rows: range, seed: int) -> "Cohort":
        parts, shares = [], _shares(len(members), len(rows), derived_seed(seed, rows.start))
        for member, own in shares.items():
            kinds = {name: mechanism.kind for name, mechanism in members[member].items()}
            unseen = World(
                {name: _unknown(kind, len(own)) for name, kind in kinds.items()},
                {name: torch.zeros(len(own), dtype=torch.bool) for name in kinds},
            )
            own_seed = derived_seed(seed, member, rows.start)
            parts.append(Individuals(members[member], unseen, rows.start + own, len(own), own_seed))
        return cls(parts, list(shares), list(shares.values()), np.full(len(rows), math.inf))

    def leading_to(self, *names: str) -> "Cohort":
        return replace(self, parts=[part.leading_to(*names) for part in self.parts])

    def gather(self, by_part: Sequence[Tensor]) -> Tensor:
        """One tensor in the order (row, draw)."""
        first = by_part[0]
        if len(by_part) == 1 and len(first) == self.parts[0].block:
            return first
        whole = first.new_empty(sum(map(len, by_part)), *first.shape[1:])
        for places, values in zip(self.places, by_part, strict=True):
            whole[places] = values.to(whole)
        return whole

    def each(self, question: Callable[[Individuals], Tensor]) -> Tensor:
        return self.gather([question(part) for part in self.parts])


def warn_of_low_sample_size(sizes: np.ndarray, index: pd.Index) -> None:
    if (low := sizes < _LOW_SAMPLE_SIZE).any():
        warn(
            ImputationWarning(
                f"The effective sample size is low (down to {sizes.min():.1f}) in rows "
                f"{listing(index[low])}: their missing values are poorly inferred. "
                "Ask for more draws, give more of each row, or check it for outliers."
            )
        )


def observed_world(data: Dataset, kinds: Mapping[str, Kind]) -> World:
    absent = [name for name in kinds if name not in data]
    if len(absent) == len(kinds):
        raise InputError(f"The data has none of the model's variables: {listing(kinds)}.")
    strangers = {name.strip().casefold(): name for name in data.names if name not in kinds}
    for name in absent:
        if name.casefold() in strangers:
            raise InputError(
                f"The data has {strangers[name.casefold()]!r} where the model has {name!r}. "
                "Rename it."
            )
    world, was_set = World(), data.intervened.reindex(columns=list(kinds), fill_value=False)
    for name, kind in kinds.items():
        value = (
            _unknown(kind, len(data))
            if name in absent
            else as_tensor(kind.encode(name, data[name]))
        )
        world.values[name], world.is_set[name] = value, torch.tensor(was_set[name].to_numpy(bool))
        if (unknown := world.is_set[name] & is_missing(value)).any():
            raise InputError(
                f"{name!r} was set by experiment in rows {listing(data.index[unknown.numpy()])}, "
                "but its value is missing there. Give the value."
            )
    return world


def _unknown(kind: Kind, count: int) -> Tensor:
    dtype = torch.float32 if kind.is_array and kind.dtype != "float64" else torch.float64
    return torch.tensor(math.nan, dtype=dtype).expand(count, *kind.shape)


def _shares(members: int, draws: int, seed: int) -> dict[int, Tensor]:
    """Each member's draws: as even as can be, and in random order. A lone draw uses the first."""
    generator = numpy_generator(seed, "members")
    chosen = generator.permutation(np.resize(generator.permutation(members), draws))
    if draws == 1:
        chosen[0] = 0
    return {
        int(member): torch.tensor(np.flatnonzero(chosen == member)) for member in np.unique(chosen)
    }
