"""Everything that a fitted model knows, in memory and as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx
import numpy as np
import pandas as pd
import torch

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind
from elsewise.errors import InputError, check_known, listing
from elsewise.graphs.order import causal_order
from elsewise.io.model_file import Saved
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.catalogue import SAVEABLE
from elsewise.scm.engine.support import Support
from elsewise.scm.engine.worlds import Equations
from elsewise.scm.fitting import Family, Fitted, built
from elsewise.training.trainer import settle

_FINGERPRINTS = 256


def families_of(graph: nx.DiGraph) -> list[Family]:
    return [Family(name, tuple(sorted(graph.predecessors(name)))) for name in causal_order(graph)]


def _quantities(data: Dataset, kinds: Mapping[str, Kind]) -> pd.DataFrame:
    names = sorted(name for name, kind in kinds.items() if not (kind.is_array or kind.has_labels))
    return pd.DataFrame(
        {name: kinds[name].encode(name, data[name]) for name in names if name in data}
    )


def _row_hashes(quantities: pd.DataFrame) -> np.ndarray:
    """Of the rows that have a fraction in them; others may well recur by chance."""
    distinctive = quantities[(quantities % 1 > 0).any(axis=1)].astype(np.float32)
    return (
        pd.util.hash_pandas_object(distinctive, index=False).to_numpy()
        if distinctive.size
        else np.zeros(0, np.uint64)
    )


@dataclass
class ModelState:
    """Member j is `graphs[j]` with replicate j, counted round, of each of its families.

    Attributes:
        ranges: The lowest and highest training value of each quantity.
        fingerprints: The smallest hashes of training rows, by which `check` knows them again.
    """

    kinds: dict[str, Kind]
    graphs: list[nx.DiGraph]
    fitted: dict[Family, Fitted]
    ranges: dict[str, list[float]] = field(default_factory=dict)
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    @classmethod
    def fitted_on(
        cls,
        data: Dataset,
        kinds: dict[str, Kind],
        graphs: list[nx.DiGraph],
        fitted: dict[Family, Fitted],
    ) -> "ModelState":
        quantities = _quantities(data, kinds)
        ranges = {
            name: [float(column.min()), float(column.max())] for name, column in quantities.items()
        }
        return cls(
            kinds, graphs, fitted, ranges, np.unique(_row_hashes(quantities))[:_FINGERPRINTS]
        )

    def was_fitted_on_some_of(self, data: Dataset) -> bool:
        """Far more matches than ties between measurements would give."""
        hashes = np.unique(_row_hashes(_quantities(data, self.kinds)))
        comparable = hashes[hashes <= self.fingerprints.max(initial=0)]
        return np.isin(comparable, self.fingerprints).sum() > max(1, len(comparable) / 2)

    @cached_property
    def members(self) -> list[Equations]:
        def replicate(family: Family, member: int) -> Mechanism:
            replicates = self.fitted[family].replicates
            return replicates[member % len(replicates)]

        return [
            {family.name: replicate(family, member) for family in families_of(graph)}
            for member, graph in enumerate(self.graphs)
        ]

    def to_saved(self, type_name: str) -> Saved:
        families, arrays = [], {"fingerprints": self.fingerprints}
        for position, (family, fitted) in enumerate(self.fitted.items()):
            first = fitted.replicates[0]
            built_in = SAVEABLE.get(type(first).__name__) is type(first)
            families.append(
                {
                    **family._asdict(),
                    "mechanism": type(first).__name__ if built_in else None,
                    "settings": first.settings if built_in else {},
                    "replicates": len(fitted.replicates),
                    "rows_used": fitted.rows_used,
                }
            )
            weights = [replicate.state_dict() for replicate in fitted.replicates]
            for key in weights[0]:
                arrays[f"{position}/weights/{key}"] = (
                    torch.stack([own[key] for own in weights]).cpu().numpy()
                )
            if fitted.support is not None:
                arrays |= {
                    f"{position}/support/{key}": value.numpy()
                    for key, value in vars(fitted.support).items()
                }
        positions = {family: position for position, family in enumerate(self.fitted)}
        description = {
            "type": type_name,
            "kinds": {name: kind.to_json() for name, kind in self.kinds.items()},
            "ranges": self.ranges,
            "families": families,
            "graphs": [
                [positions[family] for family in families_of(graph)] for graph in self.graphs
            ],
        }
        return Saved(description, arrays)

    @classmethod
    def from_saved(cls, saved: Saved, given: Mapping[str, Mechanism]) -> "ModelState":
        description = saved.description
        kinds = {name: Kind.from_json(kind) for name, kind in description["kinds"].items()}
        needed = sorted(
            {entry["name"] for entry in description["families"] if entry["mechanism"] is None}
        )
        if absent := [name for name in needed if name not in given]:
            raise InputError(
                f"This model uses your own code for {listing(absent)}, which a file cannot hold. "
                f"Hand it over: ew.load(path, mechanisms={{{absent[0]!r}: ...}})."
            )
        check_known(given, needed, "the variables that need your own mechanism")
        fitted = {}
        for position, entry in enumerate(description["families"]):
            family = Family(entry["name"], tuple(entry["parents"]))
            template = given.get(family.name) or SAVEABLE[entry["mechanism"]](**entry["settings"])
            weights, support = (
                saved.arrays_under(f"{position}/{part}") for part in ("weights", "support")
            )
            replicates = [built(template, family, kinds) for _ in range(entry["replicates"])]
            for member, mechanism in enumerate(replicates):
                mechanism.load_state_dict(
                    {key: torch.tensor(stack[member]) for key, stack in weights.items()}
                )
                settle(mechanism)
            ellipsoids = (
                Support(**{key: torch.tensor(value) for key, value in support.items()})
                if support
                else None
            )
            fitted[family] = Fitted(replicates, entry["rows_used"], ellipsoids)
        families, graphs = list(fitted), []
        for positions in description["graphs"]:
            effects_to_causes = {
                families[position].name: families[position].parents for position in positions
            }
            graphs.append(nx.from_dict_of_lists(effects_to_causes, nx.DiGraph).reverse())
        return cls(kinds, graphs, fitted, description["ranges"], saved.arrays["fingerprints"])
