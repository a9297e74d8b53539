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
    pairs = np.outer(continuous, continuous)
    closure = nx.transitive_closure_dag(nx.DiGraph(graph))
    is_descendant = nx.to_numpy_array(closure, range(len(graph))).T > 0
    if pair := strongest_curve(blocks, was_set, graph, pairs & ~is_descendant):
        return pair
    observational = ~was_set.any(1)
    blocks = [block[observational] for block in blocks]
    return strongest_curve(blocks, was_set[observational], graph, pairs & is_descendant)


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
    bases = {}
    for cause in np.flatnonzero(pairs.any(1)):
        column = blocks[cause][rows, 0]
        if np.ptp(column) > 0:
            bases[cause] = curves(column)
    found, largest_share = None, _NOTABLE_SHARE
    has_rows = (~was_set[rows]).sum(0) >= _MIN_ROWS
    for effect in np.flatnonzero(pairs.any(0) & has_rows):
        unset = ~was_set[rows, effect]
        parents = [blocks[parent][rows[unset]] for parent in np.flatnonzero(graph[:, effect])]
        design = np.hstack([np.ones((unset.sum(), 1)), *parents])
        target = blocks[effect][rows[unset], 0]
        residual = target - design @ np.linalg.lstsq(design, target, rcond=None)[0]
        for cause, basis in bases.items():
            if cause == effect or not pairs[cause, effect] or not basis.size:
                continue
            share = _explained_share(residual, basis, unset)
            if error is not None and share * residual.var() < error[cause] + error[effect]:
                continue
            if share > largest_share and share * len(residual) > _NOTABLE_CHI_SQUARE:
                found, largest_share = (int(cause), int(effect)), share
    return found


def _explained_share(residual: np.ndarray, basis: np.ndarray, rows: np.ndarray) -> float:
    """The R² of `residual` on those `rows` of `basis`, from the normal equations.

    This runs for every pair of variables, where a decomposition of all the rows would be slow.
    """
    if rows.all():
        gram = len(basis) * np.eye(basis.shape[1])  # `curves` are orthogonal over all rows.
    else:
        basis = basis[rows]
        gram = basis.T @ basis + 1e-9 * np.eye(basis.shape[1])
    overlap = residual @ basis
    return overlap @ np.linalg.solve(gram, overlap) / (residual @ residual + 1e-300)
