"""What the direction of each edge rests on."""

import numpy as np

from elsewise.discovery.constraints import Constraints
from elsewise.discovery.samplers.sampling import Graphs

BASES = ("", "none", "shape", "variances", "changes", "experiment", "independence", "knowledge")
"""A saved posterior holds positions in this. The first is for an edge that was not looked at."""
MIN_PROBABILITY = 0.01
_MAX_GRAPHS = 200


def direction_bases(
    graphs: Graphs,
    constraints: Constraints,
    by_experiment: np.ndarray,
    by_changes: np.ndarray,
    otherwise: str,
) -> np.ndarray:
    """(d, d) positions in BASES. An edge is judged in the best graph, or in a draw that has it.

    Args:
        by_experiment: The pairs of which some experiment set one and not the other.
        by_changes: Those of which some condition changed one and not the other.
        otherwise: The basis of an edge that nothing else orients.
    """
    known = constraints.required | ~constraints.allowed.T
    bases = np.zeros(known.shape, np.uint8)
    is_wanted, graph = graphs.probabilities >= MIN_PROBABILITY, graphs.best
    for _ in range(_MAX_GRAPHS):
        found, oriented = np.zeros_like(bases), np.zeros_like(graph)
        for basis, given in (
            ("independence", _in_colliders(graph)),
            ("knowledge", known),
            ("experiment", by_experiment),
            ("changes", by_changes),
        ):
            oriented = _with_consequences(graph, oriented | (graph & given))
            found[oriented & (found == 0)] = BASES.index(basis)
        found[graph & ~oriented] = BASES.index(otherwise)
        # Where there are several reasons, the most direct one is named.
        found[graph & by_experiment] = BASES.index("experiment")
        found[graph & known] = BASES.index("knowledge")
        bases = np.where(bases == 0, found, bases)
        while (is_wanted := is_wanted & (bases == 0)).any():
            cause, effect = divmod(int((graphs.probabilities * is_wanted).argmax()), len(bases))
            is_wanted[cause, effect] = False
            if (has_edge := graphs.samples[:, cause, effect]).any():
                graph = graphs.samples[has_edge.argmax()]
                break
        else:
            break
    return bases


def _in_colliders(graph: np.ndarray) -> np.ndarray:
    """The edges a → c beside which there is an edge b → c, where a and b are not joined."""
    apart = ~(graph | graph.T | np.eye(len(graph), dtype=bool))
    causes, effects = np.nonzero(graph)
    found = np.zeros_like(graph)
    found[causes, effects] = (apart[causes] & graph.T[effects]).any(1)
    return found


def _with_consequences(graph: np.ndarray, oriented: np.ndarray) -> np.ndarray:
    """With each edge that would make a cycle or a new collider if it were reversed (Meek 1995)."""
    joined, oriented, has_grown = graph | graph.T, oriented.copy(), True
    while has_grown:
        has_grown = False
        for cause, effect in np.argwhere(graph & ~oriented):
            into_effect = oriented[:, effect] & joined[cause]
            into_those = oriented[:, into_effect].any(1) & joined[cause]
            others = np.flatnonzero(into_effect)
            if (
                (oriented[:, cause] & ~joined[effect]).any()
                or (oriented[cause] & into_effect).any()
                or joined[np.ix_(others, others)].sum() < len(others) * (len(others) - 1)
                or (into_those & ~joined[effect]).any()
            ):
                oriented[cause, effect] = has_grown = True
    return oriented
