"""Whether straight lines are enough to relate the variables."""

import networkx as nx
import numpy as np

from elsewise.discovery.scores.building import curves

_MAX_ROWS, _MIN_ROWS = 5000, 80
_NOTABLE_SHARE = 0.05
_NOTABLE_CHI_SQUARE = 48


def suspected_curve(
    blocks: list[np.ndarray], was_set: np.ndarray, graph: np.ndarray, continuous: np.ndarray
) -> tuple[int, int] | None:
    """A pair that the linear `graph` may have missed, or joined the wrong way round.

    Experiments bend a variable's relation to its descendants even in a linear model,
    so those count only in rows without any.
    """
    pairs, plain = np.outer(continuous, continuous), ~was_set.any(1)
    downstream = (
        nx.to_numpy_array(nx.transitive_closure_dag(nx.DiGraph(graph)), range(len(graph))) > 0
    )
    return strongest_curve(blocks, was_set, graph, pairs & ~downstream.T) or strongest_curve(
        [block[plain] for block in blocks], was_set[plain], graph, pairs & downstream.T
    )


def strongest_curve(
    blocks: list[np.ndarray],
    was_set: np.ndarray,
    graph: np.ndarray,
    pairs: np.ndarray,
    error: np.ndarray | None = None,
) -> tuple[int, int] | None:
    """Among `pairs`, the (cause, effect) whose curve explains most of what lines on `graph` leave.

    A curve does not count if the two variables' `error` variances could account for it.
    """
    if len(was_set) < _MIN_ROWS:
        return None
    rows = np.linspace(0, len(was_set) - 1, min(len(was_set), _MAX_ROWS)).astype(int)
    bases = {
        cause: curves(column)
        for cause in np.flatnonzero(pairs.any(1))
        if np.ptp(column := blocks[cause][rows, 0])
    }
    found, most = None, _NOTABLE_SHARE
    for effect in np.flatnonzero(pairs.any(0) & ((~was_set[rows]).sum(0) >= _MIN_ROWS)):
        own = ~was_set[rows, effect]
        design = np.hstack(
            [
                np.ones((own.sum(), 1)),
                *(blocks[parent][rows[own]] for parent in np.flatnonzero(graph[:, effect])),
            ]
        )
        target = blocks[effect][rows[own], 0]
        residual = target - design @ np.linalg.lstsq(design, target, rcond=None)[0]
        for cause, basis in bases.items():
            if cause != effect and pairs[cause, effect] and basis.size:
                basis = basis if own.all() else basis[own]
                overlap = residual @ basis
                gram = np.eye(basis.shape[1]) * (len(basis) if own.all() else 1e-9) + (
                    0 if own.all() else basis.T @ basis
                )
                share = overlap @ np.linalg.solve(gram, overlap) / (residual @ residual + 1e-300)
                if error is not None and share * residual.var() < error[cause] + error[effect]:
                    continue
                if share > most and share * own.sum() > _NOTABLE_CHI_SQUARE:
                    found, most = (int(cause), int(effect)), share
    return found
