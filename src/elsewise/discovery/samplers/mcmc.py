"""A Gibbs sampler over DAGs that redraws the parents of two variables at once.

Redrawing a pair (Goudie and Mukherjee 2016) reverses edges without passing through worse graphs.
Each variable chooses among a short list of candidate parents, whose subsets are scored beforehand.
"""

import math
from typing import NamedTuple

import numpy as np

from elsewise.discovery.scores.local import compiled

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
        for node, (own, table) in enumerate(zip(candidates, tables, strict=True)):
            listed[node, : len(own)], scores[node, : len(table)] = own, _pruned(table)
        masks = np.argsort(-scores, axis=1, kind="stable")
        return cls(listed, masks, np.take_along_axis(scores, masks, 1))


def _pruned(table: np.ndarray) -> np.ndarray:
    """Without the sets that a subset of theirs far outscores, which many rows make most of them.

    The subset fits wherever the set does, so the posterior stays. Each draw has less to scan.
    """
    best_within = table.copy()
    for bit in range(len(table).bit_length() - 1):
        halves = best_within.reshape(-1, 2, 1 << bit)
        halves[:, 1] = halves.max(1)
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
    followers = np.empty((variables, variables), np.int64)
    follower_counts = np.zeros(variables, np.int64)
    for node in range(variables):
        mask = 0
        for bit, other in enumerate(sets.candidates[node]):
            if other >= 0:
                followers[other, follower_counts[other]] = node
                follower_counts[other] += 1
                mask |= graph[other, node] << bit
        scores[node] = sets.scores[node, np.flatnonzero(sets.masks[node] == mask)[0]]
    for sample in range(count):
        for _ in range(thinning):
            first, second = pairs[np.random.randint(len(pairs))]  # noqa: NPY002
            _set_parents(sets, graph, first, 0)
            _set_parents(sets, graph, second, 0)
            below_first = _descendants(graph, followers, follower_counts, first)
            below_second = _descendants(graph, followers, follower_counts, second)
            first_own = _among(sets, first, below_first)
            first_other = _among(sets, first, below_second)
            second_own = _among(sets, second, below_second)
            second_other = _among(sets, second, below_first)
            # Either the first avoids the second's descendants, or it comes after the second.
            clear, clear_sum = _draw(sets, first, first_own | first_other, -1)
            free, free_sum = _draw(sets, second, second_own, -1)
            after, after_sum = _draw(sets, first, first_own, first_other)
            ahead, ahead_sum = _draw(sets, second, second_own | second_other, -1)
            if after_sum + ahead_sum + np.random.logistic(0.0, 1.0) > clear_sum + free_sum:  # noqa: NPY002
                clear, free = after, ahead
            for node, rank in ((first, clear), (second, free)):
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
    graph: np.ndarray, followers: np.ndarray, follower_counts: np.ndarray, node: int
) -> np.ndarray:
    found, stack, height = np.zeros(len(graph), np.bool_), np.empty(len(graph), np.int64), 1
    found[node], stack[0] = True, node
    while height:
        height -= 1
        parent = stack[height]
        for position in range(follower_counts[parent]):
            child = followers[parent, position]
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
