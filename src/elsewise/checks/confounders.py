"""The check for pairs that move together, although setting either leaves the other unmoved."""

from collections.abc import Iterator
from itertools import combinations

import networkx as nx
import numpy as np

from elsewise.checks.findings import FLAGGED, HIDDEN_CAUSE, Finding
from elsewise.data.conditions import distinct_rows
from elsewise.data.kinds import Kind
from elsewise.discovery.refutation import ExperimentalEvidence
from elsewise.graphs.bidirected import confounding
from elsewise.scm.engine.worlds import World


def confounder_findings(
    graph: nx.DiGraph, kinds: dict[str, Kind], seen: World
) -> Iterator[Finding]:
    names = [
        name
        for name, kind in kinds.items()
        if not kind.is_array and (kind.is_ordered or len(kind.labels) == 2)
        if not seen.values[name].isnan().all()
    ]
    targets = [place for place, name in enumerate(names) if seen.is_set[name].any()]
    if len(targets) < 2:
        return
    values = np.column_stack([seen.values[name] for name in names])
    is_complete = ~np.isnan(values).any(1)
    was_set = np.column_stack([seen.is_set[name] for name in names])[is_complete]
    values = values[is_complete]
    experiments = ExperimentalEvidence(
        values / (values.std(0) + 1e-300), was_set, distinct_rows(was_set)[0]
    )
    adjacency, declared = nx.to_numpy_array(graph, names, weight=None) > 0, confounding(graph)
    for first, second in combinations(targets, 2):
        a, b = names[first], names[second]
        is_explained = nx.has_path(declared, a, b) and not graph.has_edge(a, b)
        if not is_explained and experiments.share_a_cause(first, second, adjacency):
            remedy = f"Replace {a} -> {b} by" if graph.has_edge(a, b) else "Add"
            message = (
                f"{a!r} and {b!r} move together in the observed rows, but setting either leaves "
                f"the other unmoved. So they share a hidden cause. {remedy} {a} <-> {b}, and fit "
                "again."
            )
            together = abs(np.corrcoef(values[~was_set.any(1)][:, [first, second]].T)[0, 1])
            yield Finding(HIDDEN_CAUSE, f"{a} and {b}", FLAGGED, together, 0.0, message)
