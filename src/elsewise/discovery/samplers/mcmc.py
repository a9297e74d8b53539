"""A Gibbs sampler over DAGs that redraws the parents of two variables at once.

Redrawing a pair (Goudie and Mukherjee 2016) reverses edges without passing through worse graphs.
Each variable chooses among a short list of candidate parents, whose subsets are scored beforehand.

A move removes all edges into a and b, and finds their descendants Dₐ and D_b, themselves included.
New parents Pₐ and P_b keep the graph acyclic in exactly two disjoint cases:

    1. Pₐ avoids Dₐ ∪ D_b, and P_b avoids D_b;
    2. Pₐ avoids Dₐ but meets D_b, so that a follows b, and P_b avoids Dₐ ∪ D_b.

Within a case the two sets are independent, so its weight is a product of two sums. The move picks
a case in proportion to its weight, and each set within it. Nothing is ever rejected.

The sums are looked up, and a draw starts at the best set that fits, so a move's cost does not grow
when more rows sharpen the posterior.
"""

import math
from typing import NamedTuple

import numpy as np

from elsewise.discovery.compiling import compiled, inner
from elsewise.discovery.samplers.subsets import over_subsets

NEGLIGIBLE = 18.0


class ParentSets(NamedTuple):
    """Each variable's subsets of its candidates, as bit masks, in one run of each of the arrays.

    Attributes:
        candidates: (d, K), padded with -1.
        starts: (d + 1,) where each variable's run begins.
        masks: The subsets, from the best down. A place in this array names a parent set.
        scores: Their scores.
        sums: By mask, the log of the total weight of its subsets.
        firsts: By mask, the place of the best of its subsets.
    """

    candidates: np.ndarray
    starts: np.ndarray
    masks: np.ndarray
    scores: np.ndarray
    sums: np.ndarray
    firsts: np.ndarray

    @classmethod
    def of(cls, candidates: list[np.ndarray], tables: list[np.ndarray]) -> "ParentSets":
        listed = np.full((len(tables), max(map(len, candidates))), -1)
        starts, runs = np.cumsum([0, *map(len, tables)]), []
        for node, table in enumerate(map(_pruned, tables)):
            listed[node, : len(candidates[node])] = candidates[node]
            # Rounding keeps the order of ties from hanging on the units.
            masks = np.argsort((table.max() - table).round(6), kind="stable").astype(np.int32)
            firsts = starts[node] + over_subsets(np.minimum, np.argsort(masks))
            runs.append((masks, table[masks], over_subsets(np.logaddexp, table), firsts))
        return cls(listed, starts, *map(np.concatenate, zip(*runs, strict=True)))

    def places_in(self, graph: np.ndarray) -> np.ndarray:
        """For each variable, its parents' place, or that of their best subset if they have none."""
        nodes = np.arange(len(graph))[:, None]
        is_parent = graph[self.candidates, nodes] & (self.candidates >= 0)
        masks = is_parent @ (1 << np.arange(self.candidates.shape[1]))
        return self.firsts[self.starts[:-1] + masks]

    def graphs_at(self, places: np.ndarray) -> np.ndarray:
        """From (n, d) places to (n, d, d) graphs."""
        graphs = np.zeros((*places.shape, places.shape[1]), bool)
        for node, listed in enumerate(self.candidates):
            bits = np.flatnonzero(listed >= 0)
            graphs[:, listed[bits], node] = self.masks[places[:, node], None] >> bits & 1
        return graphs


def _pruned(table: np.ndarray) -> np.ndarray:
    """Without the sets that a subset of theirs far outscores, which many rows make most of them.

    The subset fits wherever the set does, so the posterior stays. Each draw has less to scan.
    """
    best_within = over_subsets(np.maximum, table)
    return np.where(table < best_within - NEGLIGIBLE, -np.inf, table)


def run_chain(
    sets: ParentSets,
    start: np.ndarray,
    pairs: np.ndarray,
    count: int,
    thinning: int,
    generator: np.random.Generator,
) -> np.ndarray:
    """The places (count, d) of graphs that are `thinning` moves apart, after those of `start`."""
    # Who may have each variable as a parent: all that a walk to its descendants has to look at.
    child, bit = np.nonzero(sets.candidates >= 0)
    parent = sets.candidates[child, bit]
    links = np.column_stack([child, bit])[np.argsort(parent, kind="stable")]
    link_starts = np.cumsum([0, *np.bincount(parent, minlength=len(start))])
    places, samples = start.copy(), np.empty((count, len(start)), np.int64)
    for sample in samples:
        chosen = pairs[generator.integers(len(pairs), size=thinning)]
        _move(sets, links, link_starts, places, chosen, generator.random((thinning, 3)))
        sample[:] = places
    return samples


@compiled
def _move(
    sets: ParentSets,
    links: np.ndarray,
    link_starts: np.ndarray,
    places: np.ndarray,
    pairs: np.ndarray,
    uniforms: np.ndarray,
) -> None:
    """Redraw the parents of each pair in turn."""
    variables = len(places)
    parents, stack = np.empty(variables, np.int64), np.empty(variables, np.int64)
    # A variable is marked with the number of the last walk that reached it.
    first_marks, second_marks = np.empty(variables, np.int64), np.empty(variables, np.int64)
    for node in range(variables):
        parents[node], first_marks[node], second_marks[node] = sets.masks[places[node]], -1, -1
    for move in range(len(pairs)):
        first, second = pairs[move, 0], pairs[move, 1]
        parents[first] = parents[second] = 0
        _mark_descendants(links, link_starts, parents, first, first_marks, move, stack)
        _mark_descendants(links, link_starts, parents, second, second_marks, move, stack)
        # Masks over each one's candidates: all that it may have, and those clear of its partner.
        first_all = _unmarked(sets.candidates[first], first_marks, move)
        first_clear = first_all & _unmarked(sets.candidates[first], second_marks, move)
        second_all = _unmarked(sets.candidates[second], second_marks, move)
        second_clear = second_all & _unmarked(sets.candidates[second], first_marks, move)
        first_sums, second_sums = sets.sums[sets.starts[first] :], sets.sums[sets.starts[second] :]
        # The share of the first's weight that meets its partner's descendants.
        share = -math.expm1(first_sums[first_clear] - first_sums[first_all])
        leading = first_sums[first_clear] + second_sums[second_all]
        following = first_sums[first_all] + second_sums[second_clear]
        follows = share > 0 and (
            uniforms[move, 0] < 1 / (1 + math.exp(leading - following - math.log(share)))
        )
        if follows:
            places[first] = _draw(sets, first, first_all, first_clear, share * uniforms[move, 1])
            places[second] = _draw(sets, second, second_clear, -1, uniforms[move, 2])
        else:
            places[first] = _draw(sets, first, first_clear, -1, uniforms[move, 1])
            places[second] = _draw(sets, second, second_all, -1, uniforms[move, 2])
        parents[first], parents[second] = sets.masks[places[first]], sets.masks[places[second]]


@inner
def _mark_descendants(
    links: np.ndarray,
    link_starts: np.ndarray,
    parents: np.ndarray,
    node: int,
    marks: np.ndarray,
    mark: int,
    stack: np.ndarray,
) -> None:
    marks[node], stack[0], height = mark, node, 1
    while height:
        height -= 1
        parent = stack[height]
        for link in range(link_starts[parent], link_starts[parent + 1]):
            child = links[link, 0]
            if parents[child] >> links[link, 1] & 1 and marks[child] != mark:
                marks[child], stack[height] = mark, child
                height += 1


@inner
def _unmarked(candidates: np.ndarray, marks: np.ndarray, mark: int) -> int:
    mask = 0
    for bit in range(len(candidates)):
        if candidates[bit] >= 0 and marks[candidates[bit]] != mark:
            mask |= 1 << bit
    return mask


@inner
def _draw(sets: ParentSets, node: int, within: int, not_within: int, share: float) -> int:
    """The place of a subset of one mask that is no subset of another (-1: of none).

    It is the one at which their weights add up to `share` of the weight of all subsets of `within`.
    """
    total, chosen = sets.sums[sets.starts[node] + within], -1
    for place in range(sets.firsts[sets.starts[node] + within], sets.starts[node + 1]):
        mask = sets.masks[place]
        if mask & ~within == 0 and (not_within < 0 or mask & ~not_within):
            # Rounding may leave a little of the share over at the end.
            if chosen >= 0 and sets.scores[place] < sets.scores[chosen] - 2 * NEGLIGIBLE:
                break
            chosen, share = place, share - math.exp(sets.scores[place] - total)
            if share < 0:
                break
    return chosen
