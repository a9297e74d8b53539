"""A query over many images, run a few rows at a time so that its memory stays bounded."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd
import torch

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind
from elsewise.data.large_arrays import allocate
from elsewise.scm.engine.batch import Cohort
from elsewise.scm.engine.interventions import Intervention, Interventions
from elsewise.scm.engine.worlds import Individuals, World

# A flow's noise is nine times the size of its image.
VALUES_A_PIECE = 2**21

Form = TypeVar("Form", bound=Dataset)
Edges = Collection[tuple[str, str]]


def array_values(kinds: Iterable[Kind]) -> int:
    return sum(math.prod(kind.shape) for kind in kinds if kind.is_array)


def row_ranges(kinds: Mapping[str, Kind], count: int, draws: int = 1) -> list[range]:
    """A table of scalars is one piece."""
    values = draws * array_values(kinds.values())
    size = max(1, VALUES_A_PIECE // values if values else count)
    return [range(count)[start : start + size] for start in range(0, count, size)]


@dataclass
class Pieces:
    """`cohort_of` must give the same cohort each time that it is asked for the same rows."""

    ranges: Sequence[range]
    cohort_of: Callable[[range], Cohort]

    def under(self, actions: Interventions, held: Edges) -> Iterator[tuple[Cohort, list[World]]]:
        """The `held` edges carry their factual values."""
        by_member = self._with_functions_called(actions, held)
        for cohort in map(self.cohort_of, self.ranges):
            parts = zip(cohort.members, cohort.parts, strict=True)
            yield cohort, [_world(part, by_member[member], held) for member, part in parts]

    def _with_functions_called(
        self, actions: Interventions, held: Edges
    ) -> Mapping[int, Interventions]:
        """A function in `do` must see all rows at once, so each costs a pass over its causes."""
        by_member: dict[int, dict[str, Intervention | None]] = defaultdict(lambda: dict(actions))
        functions = {
            name: action
            for name, action in actions.items()
            if action and action.function and not action.kind.is_array and len(self.ranges) > 1
        }
        for turn in range(len(functions)):
            found = defaultdict(list)
            for cohort in map(self.cohort_of, self.ranges):
                for member, part in zip(cohort.members, cohort.parts, strict=True):
                    name = [own for own in part.equations if own in functions][turn]
                    others = {own: act for own, act in by_member[member].items() if own != name}
                    natural = _world(part.leading_to(name), others, held).values[name]
                    found[member, name].append(
                        (part.rows[: part.block], natural.view(-1, part.block))
                    )
            for (member, name), pairs in found.items():
                rows, naturals = zip(*pairs, strict=True)
                by_member[member][name] = functions[name].called_on(
                    torch.cat(rows), torch.cat(naturals, 1)
                )
        return by_member


def _world(part: Individuals, actions: Interventions, held: Edges) -> World:
    return part.under(actions, part.under({}) if held else None, held)


class Collector:
    """Joins the pieces' worlds into a Dataset, whose large arrays live on disk."""

    def __init__(self, kinds: Mapping[str, Kind], entries: int) -> None:
        self.kinds, self.filled = kinds, 0
        self.values = {
            name: allocate((entries, *kind.shape), kind.dtype if kind.is_array else np.float64)
            for name, kind in kinds.items()
        }
        self.was_set = {name: np.empty(entries, bool) for name in kinds}

    def add(self, cohort: Cohort, worlds: Sequence[World]) -> None:
        place = slice(self.filled, self.filled + sum(map(len, cohort.places)))
        self.filled = place.stop
        for name, kind in self.kinds.items():
            codes = cohort.gather([world.values[name] for world in worlds]).contiguous().numpy()
            self.values[name][place] = kind.decode(codes) if kind.is_array else codes
            self.was_set[name][place] = cohort.gather([world.is_set[name] for world in worlds])

    def as_dataset(self, form: type[Form], index: pd.Index) -> Form:
        arrays = {name: self.values[name] for name, kind in self.kinds.items() if kind.is_array}
        columns = {
            name: kind.decode(self.values[name])
            for name, kind in self.kinds.items()
            if name not in arrays
        }
        was_set = pd.DataFrame(self.was_set, index=index)
        return form(
            pd.DataFrame(columns, index=index), arrays=arrays, intervened=was_set, kinds=self.kinds
        )
