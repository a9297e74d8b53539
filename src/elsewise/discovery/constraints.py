"""What the user already knows about the graph."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np

from elsewise.errors import InputError, check_known
from elsewise.graphs.order import check_acyclic
from elsewise.graphs.text import parse_graph

Edges = str | Iterable[tuple[str, str]]


class Constraints(NamedTuple):
    """Boolean (d, d) matrices, [cause, effect]."""

    allowed: np.ndarray
    required: np.ndarray

    @classmethod
    def none(cls, variables: int) -> "Constraints":
        return cls(~np.eye(variables, dtype=bool), np.zeros((variables, variables), bool))

    @classmethod
    def parse(
        cls,
        names: Sequence[str],
        required: Edges,
        forbidden: Edges,
        tiers: Sequence[Sequence[str]] | None,
    ) -> "Constraints":
        graphs = {"required": parse_graph(required), "forbidden": parse_graph(forbidden)}
        for option, graph in graphs.items():
            check_known(graph, names, f"the data, but is in {option}")
            graph.add_nodes_from(names)
        check_acyclic(graphs["required"], "required")
        must, must_not = (nx.to_numpy_array(graph, names) > 0 for graph in graphs.values())
        if isinstance(tiers, str):
            raise InputError(
                "tiers must be lists of names, earliest first, such as [['age'], ['dose', "
                "'weight']]."
            )
        level = np.full(len(names), np.nan)
        for position, tier in enumerate(tiers or ()):
            for name in [tier] if isinstance(tier, str) else tier:
                check_known([name], names, "the data, but is in tiers")
                if not np.isnan(level[names.index(name)]):
                    raise InputError(f"{name!r} is in tiers twice. Keep one.")
                level[names.index(name)] = position
        backwards = level[:, None] > level
        for barred, reason in (
            (must_not, "is also forbidden"),
            (backwards, "runs from a later tier to an earlier one"),
        ):
            for cause, effect in np.argwhere(must & barred):
                raise InputError(
                    f"The required edge {names[cause]} -> {names[effect]} {reason}. Drop one of "
                    "the two."
                )
        return cls(~(must_not | backwards | np.eye(len(names), dtype=bool)), must)
