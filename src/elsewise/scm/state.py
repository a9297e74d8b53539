"""Everything that a fitted model knows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
import torch

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind
from elsewise.diagnostics import Diagnostics
from elsewise.graphs.order import causal_order
from elsewise.mechanisms import Mechanism
from elsewise.scm.engine.support import Support
from elsewise.scm.engine.worlds import Equations
from elsewise.training.budget import StepsTaken
from elsewise.training.devices import CPU

_FINGERPRINTS = 256


class Family(NamedTuple):
    """A variable with its parents."""

    name: str
    parents: tuple[str, ...]


@dataclass
class Fitted:
    """A family's mechanism, then its bootstrap replicates; and what it was trained on."""

    replicates: list[Mechanism]
    rows_used: int
    support: Support | None


def families_of(graph: nx.DiGraph) -> list[Family]:
    return [Family(name, tuple(sorted(graph.predecessors(name)))) for name in causal_order(graph)]


@dataclass
class ModelState:
    """Member j is `graphs[j]` with replicate j, counted round, of each of its families.

    Attributes:
        ranges: The lowest and highest training value of each quantity.
        fingerprints: The smallest hashes of training rows, by which `check` knows them again.
        diagnostics: What the fit warned of.
        device: Where its networks are. A file does not keep it.
    """

    kinds: dict[str, Kind]
    graphs: list[nx.DiGraph]
    fitted: dict[Family, Fitted]
    ranges: dict[str, list[float]] = field(default_factory=dict)
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    steps_taken: StepsTaken | None = None
    diagnostics: Diagnostics = ()
    device: torch.device = CPU

    def note_training_rows(self, data: Dataset) -> None:
        quantities = _quantities(data, self.kinds)
        self.ranges = {
            name: [float(column.min()), float(column.max())] for name, column in quantities.items()
        }
        self.fingerprints = np.unique(_row_hashes(quantities))[:_FINGERPRINTS]

    def was_fitted_on_some_of(self, data: Dataset) -> bool:
        """Far more matches than ties between measurements would give."""
        hashes = np.unique(_row_hashes(_quantities(data, self.kinds)))
        comparable = hashes[hashes <= self.fingerprints.max(initial=0)]
        return np.isin(comparable, self.fingerprints).sum() > max(1, len(comparable) / 2)

    @cached_property
    def families(self) -> list[list[Family]]:
        """Of each member, causes first."""
        by_graph = {graph: families_of(graph) for graph in dict.fromkeys(self.graphs)}
        return [by_graph[graph] for graph in self.graphs]

    @cached_property
    def members(self) -> list[Equations]:
        def replicate(family: Family, member: int) -> Mechanism:
            replicates = self.fitted[family].replicates
            return replicates[member % len(replicates)]

        return [
            {family.name: replicate(family, member) for family in families}
            for member, families in enumerate(self.families)
        ]


def _quantities(data: Dataset, kinds: Mapping[str, Kind]) -> pd.DataFrame:
    names = sorted(name for name, kind in kinds.items() if not (kind.is_array or kind.has_labels))
    return pd.DataFrame(
        {name: kinds[name].encode(name, data[name]) for name in names if name in data}
    )


def _row_hashes(quantities: pd.DataFrame) -> np.ndarray:
    """Of the rows that have a fraction in them; others may well recur by chance."""
    distinctive = quantities[(quantities % 1 > 0).any(axis=1)].astype(np.float32)
    if not distinctive.size:
        return np.zeros(0, np.uint64)
    return pd.util.hash_pandas_object(distinctive, index=False).to_numpy()
