"""A Gibbs sampler over DAGs that redraws the parents of two variables at once.

Redrawing a pair (Goudie and Mukherjee 2016) reverses edges without passing through worse graphs.
Each variable chooses among a short list of candidate parents, whose subsets are scored beforehand.

A move removes all edges into a and b, and finds their descendants Dₐ and D_b, themselves included.
New parents Pₐ and P_b keep the graph acyclic in exactly two disjoint cases:

    1. Pₐ avoids Dₐ ∪ D_b, and P_b avoids D_b;
    2. Pₐ avoids Dₐ but meets D_b, so that a follows b, and P_b avoids Dₐ ∪ D_b.

Within a case the two sets are independent, so its weight is a product of two sums. The move picks
a case in proportion to its weight, and each set within it. Nothing is ever rejected.
"""

import math
from typing import NamedTuple

import numpy as np

from elsewise.discovery.compiling import compiled
from elsewise.discovery.samplers.subsets import over_subsets

_NEGLIGIBLE = 18.0


class ParentSets(NamedTuple):
    """For each variable: its candidates (padded with -1), and their subsets from the best down."""

    candidates: np.ndarray
    masks: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, candidates: list[np.ndarray], tables: list[np.ndarray]) -> "ParentSets":
        longest = max(map(len, candidates))
        listed = np.full((len(tables), longest), -1)
        scores = np.full((len(tables), 1 << longest), -np.inf)
        for node, table in enumerate(tables):
            listed[node, : len(candidates[node])] = candidates[node]
            scores[node, : len(table)] = _pruned(table)
        masks = np.argsort(-scores, axis=1, kind="stable")
        return cls(listed, masks, np.take_along_axis(scores, masks, 1))


def _pruned(table: np.ndarray) -> np.ndarray:
    """Without the sets that a subset of theirs far outscores, which many rows make most of them.

    The subset fits wherever the set does, so the posterior stays. Each draw has less to scan.
    """
    best_within = over_subsets(np.maximum, table)
    return np.where(table < best_within - _NEGLIGIBLE, -np.inf, table)


@compiled
def run_chain(
    sets: ParentSets, start: np.ndarray, pairs: np.ndarray, count: int, thinning: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """`count` graphs, `thinning` updates apart, and their scores."""
    np.random.seed(seed)  # noqa: NPY002 (Numba's own generator, one for each thread)
    variables = len(start)
    graph, scores = start.copy(), np.zeros(variables)
    samples, totals = np.empty((count, variables, variables), np.bool_), np.empty(count)
    # Who may have each variable as a parent: all that a walk to its descendants has to look at.
    possible_children = np.empty((variables, variables), np.int64)
    child_counts = np.zeros(variables, np.int64)
    for node in range(variables):
        mask = 0
        for bit, other in enumerate(sets.candidates[node]):
            if other >= 0:
                possible_children[other, child_counts[other]] = node
                child_counts[other] += 1
                mask |= graph[other, node] << bit
        scores[node] = sets.scores[node, np.flatnonzero(sets.masks[node] == mask)[0]]
    for sample in range(count):
        for _ in range(thinning):
            first, second = pairs[np.random.randint(len(pairs))]  # noqa: NPY002
            _set_parents(sets, graph, first, 0)
            _set_parents(sets, graph, second, 0)
            below_first = _descendants(graph, possible_children, child_counts, first)
            below_second = _descendants(graph, possible_children, child_counts, second)
            # Masks over each one's candidates: its descendants, and its partner's.
            first_below = _among(sets, first, below_first)
            first_partner = _among(sets, first, below_second)
            second_below = _among(sets, second, below_second)
            second_partner = _among(sets, second, below_first)
            first_rank, first_sum = _draw(sets, first, first_below | first_partner, -1)
            second_rank, second_sum = _draw(sets, second, second_below, -1)
            follower_rank, follower_sum = _draw(sets, first, first_below, first_partner)
            leader_rank, leader_sum = _draw(sets, second, second_below | second_partner, -1)
            # Logistic noise on the log odds picks each case in proportion to its weight.
            noise = np.random.logistic(0.0, 1.0)  # noqa: NPY002
            if follower_sum + leader_sum + noise > first_sum + second_sum:
                first_rank, second_rank = follower_rank, leader_rank
            for node, rank in ((first, first_rank), (second, second_rank)):
                _set_parents(sets, graph, node, sets.masks[node, rank])
                scores[node] = sets.scores[node, rank]
        samples[sample], totals[sample] = graph, scores.sum()
    return samples, totals


@compiled
def _set_parents(sets: ParentSets, graph: np.ndarray, node: int, mask: int) -> None:
    for bit, other in enumerate(sets.candidates[node]):
        if other >= 0:
            graph[other, node] = mask >> bit & 1


@compiled
def _descendants(
    graph: np.ndarray, possible_children: np.ndarray, child_counts: np.ndarray, node: int
) -> np.ndarray:
    found, stack, height = np.zeros(len(graph), np.bool_), np.empty(len(graph), np.int64), 1
    found[node], stack[0] = True, node
    while height:
        height -= 1
        parent = stack[height]
        for position in range(child_counts[parent]):
            child = possible_children[parent, position]
            if graph[parent, child] and not found[child]:
                found[child], stack[height] = True, child
                height += 1
    return found


@compiled
def _among(sets: ParentSets, node: int, chosen: np.ndarray) -> int:
    mask = 0
    for bit, other in enumerate(sets.candidates[node]):
        if other >= 0 and chosen[other]:
            mask |= 1 << bit
    return mask


@compiled
def _draw(sets: ParentSets, node: int, avoid: int, touch: int) -> tuple[int, float]:
    """Among sets that avoid one mask and touch another (-1: any): a rank, and their log sum."""
    masks, scores = sets.masks[node], sets.scores[node]
    if touch >= 0 and touch & ~avoid == 0:
        return -1, -np.inf
    top, total, chosen, threshold = -np.inf, 0.0, -1, 0.0
    for rank in range(len(masks)):
        if scores[rank] <= top - _NEGLIGIBLE:
            break
        if masks[rank] & avoid == 0 and (touch < 0 or masks[rank] & touch):
            top = max(top, scores[rank])
            total += math.exp(scores[rank] - top)
            # Reservoir sampling with jumps: one random number for each replacement.
            if total > threshold:
                chosen, threshold = rank, total / (1 - np.random.random())  # noqa: NPY002
    return chosen, top + math.log(total) if total > 0 else -np.inf
