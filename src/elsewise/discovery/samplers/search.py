"""A greedy search over causal orders, after BOSS (Andrews et al. 2023). It starts the chains."""

import networkx as nx
import numpy as np

from elsewise.discovery.compiling import compiled
from elsewise.discovery.constraints import Constraints
from elsewise.discovery.scores.local import Score, local_score

MAX_PARENTS = 15
_IMPROVEMENT = 1e-6


def random_order(graph: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Causes before effects, with ties broken at random."""
    ties = generator.random(len(graph))
    return np.array(
        list(nx.lexicographical_topological_sort(nx.DiGraph(graph), key=ties.__getitem__))
    )


def search(
    score: Score, constraints: Constraints, start: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A local optimum near an order of the graph `start`, and its score."""
    order = random_order(start, generator)
    allowed, required = constraints.by_effect()
    parents, scores = best_given_order(score, allowed, required, order, required)
    while True:
        before = scores.sum()
        for node in generator.permutation(len(order)):
            _relocate(score, allowed, required, order, parents, scores, node)
        if scores.sum() <= before + _IMPROVEMENT * (1 + 1e-6 * abs(before)):
            return parents.T.copy(), float(scores.sum())


@compiled
def best_given_order(
    score: Score, allowed: np.ndarray, required: np.ndarray, order: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's parents and score. These matrices are [effect, cause]."""
    parents, scores, earlier = start.copy(), np.zeros(len(order)), np.zeros(len(order), np.bool_)
    for node in order:
        scores[node] = _grow_shrink(
            score, node, parents[node], earlier & allowed[node], required[node]
        )
        earlier[node] = True
    return parents, scores


@compiled
def toggled_score(score: Score, node: int, parents: np.ndarray, other: int) -> float:
    parents[other] = not parents[other]
    value = local_score(score, node, np.flatnonzero(parents))
    parents[other] = not parents[other]
    return value


@compiled
def _grow_shrink(
    score: Score, node: int, parents: np.ndarray, available: np.ndarray, required: np.ndarray
) -> float:
    """Add or drop the best parent, in place, until neither helps."""
    current = local_score(score, node, np.flatnonzero(parents))
    while True:
        listed = np.append(np.flatnonzero(parents), 0)
        best, choice = current + _IMPROVEMENT, -1
        for other in range(len(parents)):
            value = -np.inf
            if parents[other] and not required[other]:
                value = toggled_score(score, node, parents, other)
            elif available[other] and not parents[other] and len(listed) <= MAX_PARENTS:
                listed[-1] = other
                value = local_score(score, node, listed)
            if value > best:
                best, choice = value, other
        if choice < 0:
            return current
        parents[choice], current = not parents[choice], best


@compiled
def _relocate(
    score: Score,
    allowed: np.ndarray,
    required: np.ndarray,
    order: np.ndarray,
    parents: np.ndarray,
    scores: np.ndarray,
    node: int,
) -> None:
    """Slide `node` through the order both ways, and leave it where the score is best."""
    home = np.flatnonzero(order == node)[0]
    best_order, best_parents, best_scores = order.copy(), parents.copy(), scores.copy()
    for direction in (-1, 1):
        new_order, new_parents, new_scores = order.copy(), parents.copy(), scores.copy()
        place = home + min(direction, 0)
        while 0 <= place < len(order) - 1:
            delayed, advanced = new_order[place], new_order[place + 1]
            if required[advanced, delayed]:
                break
            new_order[place], new_order[place + 1] = advanced, delayed
            # Only a variable that lost a parent, or is offered a useful one, needs a new search.
            for position in (place, place + 1):
                child = new_order[position]
                if child == advanced:
                    changed = new_parents[child, delayed]
                    new_parents[child, delayed] = False
                else:
                    changed = (
                        allowed[child, advanced]
                        and toggled_score(score, child, new_parents[child], advanced)
                        > new_scores[child]
                    )
                if changed:
                    available = np.zeros(len(order), np.bool_)
                    for other in new_order[:position]:
                        available[other] = allowed[child, other]
                    new_scores[child] = _grow_shrink(
                        score, child, new_parents[child], available, required[child]
                    )
            if new_scores.sum() > best_scores.sum() + _IMPROVEMENT:
                best_order = new_order.copy()
                best_parents = new_parents.copy()
                best_scores = new_scores.copy()
            place += direction
    for position in range(len(order)):
        order[position], scores[position] = best_order[position], best_scores[position]
        for other in range(len(order)):
            parents[position, other] = best_parents[position, other]
