"""The log posterior weight of one variable with one set of parents, compiled.

A graph's log posterior is, up to a constant, the sum of these over its variables. Each is a log
marginal likelihood over the rows where the variable was not set, plus the prior's log odds for
each parent.
"""

import math
from typing import NamedTuple

import numpy as np

from elsewise.discovery.compiling import compiled

GAUSSIAN, KNOWN_VARIANCE, ADDITIVE, MULTINOMIAL = range(4)

EXTRA_DEGREES = 2.0
"""The Wishart prior's degrees of freedom, beyond the number of columns."""

_EQUIVALENT_SAMPLE_SIZE = 1.0
_BIN_WIDTH, _BINS = 0.25, 41
# Smoothing over neighbouring bins widens a unit Gaussian by this much variance.
_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e * (1 + _BIN_WIDTH**2 / 6))


class Score(NamedTuple):
    """All that a local score needs, for d variables that span C columns over N rows.

    Attributes:
        likelihood: GAUSSIAN, KNOWN_VARIANCE, ADDITIVE or MULTINOMIAL.
        log_odds: The graph prior's weight for each edge.
        starts: (d + 1,) where each variable's columns begin. As a parent it offers them all.
        widths: (d,) how many of them it has to predict; for MULTINOMIAL, its number of levels.
        scatter: (G, C, C) centred sums of squares over the rows where a variable was not set.
        scatter_of: (d,) which of those is each variable's.
        degrees: (d,) the number of those rows, less one for the mean.
        prior: (C,) the diagonal of the prior scale matrix.
        variance: The common noise variance of KNOWN_VARIANCE.
        columns: (C, N) the data, for ADDITIVE and MULTINOMIAL.
        counts: (d, N) how often each of those rows counts for each variable.
    """

    likelihood: int
    log_odds: float
    starts: np.ndarray
    widths: np.ndarray
    scatter: np.ndarray = np.zeros((0, 0, 0))
    scatter_of: np.ndarray = np.zeros(0, np.int64)
    degrees: np.ndarray = np.zeros(0)
    prior: np.ndarray = np.zeros(0)
    variance: float = 1.0
    columns: np.ndarray = np.zeros((0, 0), np.float32)
    counts: np.ndarray = np.zeros((0, 0), np.float32)


@compiled
def local_score(score: Score, child: int, parents: np.ndarray) -> float:
    if score.likelihood == MULTINOMIAL:
        return _bdeu(score, child, parents) + len(parents) * score.log_odds
    return _regression(score, child, parents) + len(parents) * score.log_odds


@compiled
def _regression(score: Score, child: int, parents: np.ndarray) -> float:
    """BGe (Geiger and Heckerman 2002; Kuipers et al. 2014), as a chain of regressions.

    Let R = S + diag(t) be the scatter plus the prior scale, over the parents' columns and then the
    child's. The square rₖ of the k-th pivot of R's Cholesky factor is what regression on the
    earlier columns leaves of column k. With n degrees of freedom, each column k of the child adds

        ½ Σ_{i<k} log(tᵢ / rᵢ) + log Γ(a + n/2) − log Γ(a) + a log tₖ − (a + n/2) log rₖ,

    where 2a = EXTRA_DEGREES + 1 + the number of earlier columns, not counting splines. The first
    term is the Occam factor. With a known variance σ², the others become −rₖ / 2σ².
    """
    given = lines = 0
    for parent in parents:
        given += score.starts[parent + 1] - score.starts[parent]
        lines += score.widths[parent]
    size = given + score.widths[child]
    used, filled = np.empty(size, np.int64), 0
    for parent in parents:
        for column in range(score.starts[parent], score.starts[parent + 1]):
            used[filled] = column
            filled += 1
    for column in range(score.widths[child]):
        used[given + column] = score.starts[child] + column

    scatter, degrees = score.scatter[score.scatter_of[child]], score.degrees[child]
    root, occam, total = np.empty((size, size)), 0.0, 0.0
    for row in range(size):
        prior = score.prior[used[row]]
        squares = scatter[used[row], used[row]] + prior
        for column in range(row):
            entry = scatter[used[row], used[column]]
            for inner in range(column):
                entry -= root[row, inner] * root[column, inner]
            root[row, column] = entry / root[column, column]
            squares -= root[row, column] ** 2
        squares = max(squares, prior)
        root[row, row] = math.sqrt(squares)
        if row >= given and score.likelihood == KNOWN_VARIANCE:
            total += occam - squares / (2 * score.variance)
        elif row >= given:
            shape = (EXTRA_DEGREES + lines + row - given + 1) / 2
            total += occam + math.lgamma(shape + degrees / 2) - math.lgamma(shape)
            total += shape * math.log(prior) - (shape + degrees / 2) * math.log(squares)
        occam += 0.5 * math.log(prior / squares)
    if score.likelihood == ADDITIVE:
        total += _non_gaussian_gain(score, child, used, root)
    return total


@compiled
def _non_gaussian_gain(score: Score, child: int, used: np.ndarray, root: np.ndarray) -> float:
    """How much better a free noise shape fits than a Gaussian, beyond what chance gives.

    Without this, curves would favour the wrong direction whenever noise is not Gaussian.
    The gain is n (H(Gaussian) − H(histogram of the standardised residuals)) − bins / 2, or zero.
    """
    last, counts = len(used) - 1, score.counts[child]
    weights, residual = root[last].copy(), score.columns[used[last]].copy()
    for row in range(last - 1, -1, -1):
        weights[row] /= root[row, row]
        for column in range(row):
            weights[column] -= weights[row] * root[row, column]
        weight, values = np.float32(weights[row]), score.columns[used[row]]
        for position in range(len(residual)):
            residual[position] -= weight * values[position]
    rows = mean = squares = 0.0
    for position in range(len(residual)):
        rows += counts[position]
        mean += counts[position] * residual[position]
        squares += counts[position] * residual[position] ** 2
    if rows < 2 * _BINS:
        return 0.0
    mean /= rows
    step = _BIN_WIDTH * math.sqrt(max(squares / rows - mean**2, 1e-30))
    histogram = np.zeros(_BINS + 1)
    for position in range(len(residual)):
        place = min(max((residual[position] - mean) / step + _BINS // 2, 0.0), _BINS - 1.0)
        below = int(place)
        histogram[below] += counts[position] * (1 - place + below)
        histogram[below + 1] += counts[position] * (place - below)
    gain = rows * _GAUSSIAN_ENTROPY - _BINS / 2
    for count in histogram:
        if count > 0:
            gain += count * math.log(count / rows / _BIN_WIDTH)
    return max(gain, 0.0)


@compiled
def _bdeu(score: Score, child: int, parents: np.ndarray) -> float:
    """BDeu (Buntine 1991; Heckerman, Geiger and Chickering 1995).

    With q combinations j of the parents' levels, r levels k of the child, counts Nⱼₖ and the
    equivalent sample size α, it is

        Σⱼ [log Γ(α/q) − log Γ(α/q + Nⱼ) + Σₖ (log Γ(α/qr + Nⱼₖ) − log Γ(α/qr))].

    Empty cells add nothing, so only those that occur are visited.
    """
    counts, levels = score.counts[child], score.widths[child]
    cell, seen, possible = np.zeros(len(counts), np.int64), 1, 1.0
    for parent in parents:
        width, values = score.widths[parent], score.columns[parent]
        for row in range(len(cell)):
            cell[row] = cell[row] * width + int(values[row])
        seen, possible = seen * width, possible * width
        if seen > len(cell):
            # Number only the combinations that occur, so that the table stays small.
            number, seen = np.full(seen, -1), 0
            for row in range(len(cell)):
                if number[cell[row]] < 0:
                    number[cell[row]] = seen
                    seen += 1
                cell[row] = number[cell[row]]
    table = np.zeros((seen, levels))
    for row in range(len(cell)):
        table[cell[row], int(score.columns[child, row])] += counts[row]
    outer, total = _EQUIVALENT_SAMPLE_SIZE / possible, 0.0
    empty_outer, empty_inner = math.lgamma(outer), math.lgamma(outer / levels)
    for combination in range(seen):
        rows = 0.0
        for count in table[combination]:
            if count > 0:
                rows += count
                total += math.lgamma(outer / levels + count) - empty_inner
        if rows > 0:
            total += empty_outer - math.lgamma(outer + rows)
    return total


@compiled
def score_table(
    score: Score, child: int, candidates: np.ndarray, barred: int, required: int
) -> np.ndarray:
    """The score of every subset of `candidates`, by bit mask."""
    table, parents = np.full(1 << len(candidates), -np.inf), np.empty(len(candidates), np.int64)
    for mask in range(len(table)):
        if mask & barred == 0 and mask & required == required:
            count = 0
            for bit in range(len(candidates)):
                if mask >> bit & 1:
                    parents[count] = candidates[bit]
                    count += 1
            table[mask] = local_score(score, child, parents[:count])
    return table
