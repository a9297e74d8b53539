"""The local score of categories, from one condition or several."""

import math

import numpy as np

from elsewise.discovery.compiling import compiled, inner
from elsewise.discovery.scores.local import CUT, REWEIGHTED, SAME, STATES, Score

_EQUIVALENT_SAMPLE_SIZE = 1.0


def multinomial_score(score: Score, child: int, parents: np.ndarray) -> float:
    return fit_tables(score, child, parents)[0]


@compiled
def fit_tables(score: Score, child: int, parents: np.ndarray) -> tuple[float, np.ndarray]:
    """The score, and for each condition the probability of each state.

    A condition shares the baseline's table (SAME), has one of its own (REWEIGHTED), or has one
    without parents (CUT). The states are summed over as in `changes`.
    """
    log_priors = score.groups.log_priors[child]
    tables, possible = _count(score, child, parents)
    count, seen, levels = tables.shape
    prior = _EQUIVALENT_SAMPLE_SIZE / possible
    weights, shared = np.zeros((count, STATES)), np.zeros((seen, levels))
    is_shared, nothing = np.zeros(count, np.bool_), np.zeros((seen, levels))
    for group in range(count):
        for state in range(STATES):
            weights[group, state] = log_priors[group, state]
        if log_priors[group, REWEIGHTED] == log_priors[group, CUT] == -np.inf:
            _add(shared, tables[group], 1.0)
            continue
        margin = np.zeros((1, levels))
        for combination in range(seen):
            _add(margin, tables[group, combination : combination + 1], 1.0)
        weights[group, REWEIGHTED] += _bdeu(tables[group], nothing, prior)
        weights[group, CUT] += _bdeu(margin, nothing, _EQUIVALENT_SAMPLE_SIZE)
    for _ in range(3):
        has_moved = False
        for group in range(count):
            apart = max(weights[group, REWEIGHTED], weights[group, CUT])
            if log_priors[group, SAME] > -np.inf and apart > -np.inf:
                was_shared = is_shared[group]
                _add(shared, tables[group], -1.0 * was_shared)
                weights[group, SAME] = log_priors[group, SAME] + _bdeu(tables[group], shared, prior)
                is_shared[group] = weights[group, SAME] > apart
                _add(shared, tables[group], 1.0 * is_shared[group])
                has_moved |= is_shared[group] != was_shared
        if not has_moved:
            break
    total = _bdeu(shared, nothing, prior)
    for group in range(count):
        best = max(weights[group, SAME], max(weights[group, REWEIGHTED], weights[group, CUT]))
        total += log_priors[group, SAME] if is_shared[group] else best
        probabilities = 0.0
        for state in range(STATES):
            weights[group, state] = math.exp(weights[group, state] - best)
            probabilities += weights[group, state]
        for state in range(STATES):
            weights[group, state] /= probabilities
        total += math.log(probabilities)
    return total, weights


@inner
def _count(score: Score, child: int, parents: np.ndarray) -> tuple[np.ndarray, float]:
    """Counts by condition, the parents' levels and the child's; and how many levels they have."""
    cell, seen, possible = np.zeros(len(score.counts), np.int64), 1, 1.0
    for parent in parents:
        width, values = score.widths[parent], score.columns[parent]
        for row in range(len(cell)):
            cell[row] = cell[row] * width + int(values[row])
        seen, possible = seen * width, possible * width
        if seen > len(cell) // 4:
            # Number only the combinations that occur, so that the table stays small.
            number, seen = np.zeros(seen, np.int64), 0
            for row in range(len(cell)):
                if number[cell[row]] == 0:
                    seen += 1
                    number[cell[row]] = seen
                cell[row] = number[cell[row]] - 1
    tables = np.zeros((score.groups.log_priors.shape[1], seen, score.widths[child]))
    for row in range(len(cell)):
        group = score.group_of[child, row]
        if group >= 0:
            level = int(score.columns[child, row])
            tables[group, cell[row], level] += score.power * score.counts[row]
    return tables, possible


@inner
def _add(table: np.ndarray, other: np.ndarray, times: float) -> None:
    if times:
        for combination in range(len(table)):
            for level in range(table.shape[1]):
                table[combination, level] += times * other[combination, level]


@inner
def _bdeu(table: np.ndarray, earlier: np.ndarray, prior: float) -> float:
    """BDeu (Buntine 1991; Heckerman, Geiger and Chickering 1995), after `earlier` counts.

    With q combinations j of the parents' levels, r levels k of the child, counts Nⱼₖ, the
    equivalent sample size α, and aⱼₖ = α/qr + the earlier count, it is

        Σⱼ [log Γ(aⱼ) − log Γ(aⱼ + Nⱼ) + Σₖ (log Γ(aⱼₖ + Nⱼₖ) − log Γ(aⱼₖ))].

    `prior` is α/q. Empty cells add nothing.
    """
    levels, total = table.shape[1], 0.0
    for combination in range(len(table)):
        rows, outer = 0.0, prior
        for level in range(levels):
            outer += earlier[combination, level]
            count = table[combination, level]
            if count > 1e-9:
                rows += count
                total += _log_rising(prior / levels + abs(earlier[combination, level]), count)
        if rows > 0:
            total -= _log_rising(outer, rows)
    return total


@inner
def _log_rising(start: float, count: float) -> float:
    """log Γ(start + count) − log Γ(start). Most cells of a large table hold one row."""
    return math.log(start) if count == 1 else math.lgamma(start + count) - math.lgamma(start)
