"""A walk among the graphs that have the same independences.

An edge is covered if its ends have the same other parents. Reversing covered edges leads from a
graph to all that are equivalent to it, and to no other (Chickering 1995).
"""

import numpy as np

from elsewise.discovery.compiling import compiled
from elsewise.discovery.samplers.search import listed_parents
from elsewise.discovery.scores.scorer import Scorer, local_score

_STEPS_AN_EDGE = 20


def reoriented(
    graphs: np.ndarray,
    may_reverse: np.ndarray,
    scorer: Scorer,
    power: float,
    generator: np.random.Generator,
) -> np.ndarray:
    """For each of the (n, d, d) `graphs`, an equivalent one, drawn by its weight to the `power`.

    A power of zero draws evenly, and a huge one climbs to a local optimum.
    """
    result = graphs.swapaxes(1, 2).copy()
    for parents in result:
        edges = np.ascontiguousarray(np.argwhere(parents.T & may_reverse))
        if steps := _STEPS_AN_EDGE * len(edges):
            turns, thresholds = (
                generator.integers(len(edges), size=steps),
                generator.logistic(size=steps),
            )
            _walk(scorer, power, parents, edges[turns], thresholds)
    return result.swapaxes(1, 2)


@compiled
def _walk(
    scorer: Scorer, power: float, parents: np.ndarray, pairs: np.ndarray, thresholds: np.ndarray
) -> None:
    """Gibbs steps on the direction of each of the `pairs`. `parents` is [effect, cause]."""
    for step in range(len(pairs)):
        cause, effect = pairs[step, 0], pairs[step, 1]
        if parents[cause, effect]:
            cause, effect = effect, cause
        is_covered = True
        for other in range(len(parents)):
            is_covered &= other == cause or parents[cause, other] == parents[effect, other]
        if not is_covered:
            continue
        gain = 0.0
        for sign in (-1, 1):
            parents[effect, cause], parents[cause, effect] = sign < 0, sign > 0
            if power > 0:
                gain += sign * local_score(scorer, cause, listed_parents(parents[cause]))
                gain += sign * local_score(scorer, effect, listed_parents(parents[effect]))
        if power * gain < thresholds[step]:
            parents[effect, cause], parents[cause, effect] = True, False
