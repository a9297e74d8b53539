"""Whether straight lines are enough to relate the variables."""

import networkx as nx
import numpy as np

from elsewise.discovery.residuals import MIN_ROWS, Regressions
from elsewise.stats.moments import centred
from elsewise.stats.splines import CURVES

_NOTABLE_SHARE = 0.05
_NOTABLE_CHI_SQUARE = 48


def suspected_curve(
    regressions: Regressions, graph: np.ndarray, continuous: np.ndarray
) -> tuple[int, int] | None:
    """A pair that the linear `graph` may have missed, or joined the wrong way round.

    Experiments bend a variable's relation to its descendants even in a linear model,
    so those count only in one condition's rows without any.
    """
    pairs = np.outer(continuous, continuous)
    closure = nx.transitive_closure_dag(nx.DiGraph(graph))
    is_descendant = nx.to_numpy_array(closure, range(len(graph))).T > 0
    if pair := strongest_curve(regressions, graph, pairs & ~is_descendant):
        return pair
    rows = regressions.is_usable.all(1)
    rows &= regressions.group == np.bincount(regressions.group, rows).argmax()
    return strongest_curve(regressions.subset(rows), graph, pairs & is_descendant)


def strongest_curve(
    regressions: Regressions, graph: np.ndarray, pairs: np.ndarray, error: np.ndarray | None = None
) -> tuple[int, int] | None:
    """Among `pairs`, the (cause, effect) whose curve explains most of what lines on `graph` leave.

    A curve does not count if the two variables' `error` variances could account for it.
    """
    if len(regressions.group) < MIN_ROWS:
        return None
    some = regressions.at_most()
    variables, counts = len(graph), some.is_usable.sum(0)
    pairs = pairs & (counts >= MIN_ROWS) & ~np.eye(variables, dtype=bool)
    bases = np.zeros((variables, len(some.group), CURVES))
    for cause in np.flatnonzero(pairs.any(1)).tolist():
        basis = centred(some.curves(cause), some.group)
        bases[cause, :, : basis.shape[1]] = basis
    effects, residuals = np.flatnonzero(pairs.any(0)).tolist(), np.zeros(some.is_usable.shape)
    for effect in effects:
        parents = np.flatnonzero(graph[:, effect])
        residuals[some.is_usable[:, effect], effect] = some.residual(effect, parents)

    # The normal equations of all pairs at once; a decomposition for each would be slow.
    overlaps = bases.swapaxes(1, 2) @ residuals
    grams = bases.swapaxes(1, 2) @ bases + 1e-6 * np.eye(CURVES)
    explained = np.zeros(pairs.shape)
    for effect in effects:
        unused, overlap = bases[:, ~some.is_usable[:, effect]], overlaps[:, :, effect, None]
        slopes = np.linalg.solve(grams - unused.swapaxes(1, 2) @ unused, overlap)
        explained[:, effect] = (slopes * overlap).sum((1, 2))
    shares = explained / ((residuals**2).sum(0) + 1e-300)
    pairs &= (shares > _NOTABLE_SHARE) & (shares * counts > _NOTABLE_CHI_SQUARE)
    if error is not None:
        pairs &= explained >= (error[:, None] + error) * counts
    return divmod(int(np.argmax(shares * pairs)), variables) if pairs.any() else None
