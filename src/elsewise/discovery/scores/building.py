"""From columns of data to a `Score`."""

from collections.abc import Sequence

import numpy as np
from scipy import interpolate

from elsewise.discovery.scores import local
from elsewise.discovery.scores.local import Score

_SPLINE_INTERVALS, _CURVES = 9, 8
# In noise variances. A smaller scale expects huge weights, and so penalises moderate ones.
_PRIOR_SCALE = 2.0


def edge_log_odds(variables: int) -> float:
    """A prior that expects about one edge a variable, and treats equivalent graphs alike."""
    return -float(np.log(max(1, variables - 1)))


def centred_scatter(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(0) if len(columns) else columns
    return centred.T @ centred


def gaussian_score(blocks: Sequence[np.ndarray], was_set: np.ndarray) -> Score:
    """BGe. Each block is (N, k): one column for a number, contrasts for a category."""
    widths = np.array([block.shape[1] for block in blocks])
    return _regression_score(local.GAUSSIAN, blocks, widths, was_set)


def equal_variance_score(values: np.ndarray, was_set: np.ndarray) -> Score:
    score = gaussian_score(list(values.T[:, :, None]), was_set)
    # The variable that is easiest to predict from those before it comes next (Chen et al. 2019).
    order: list[int] = []
    squares = degrees = 0.0
    while True:
        has_rows = np.flatnonzero(score.degrees > len(order)).tolist()
        rest = [child for child in has_rows if child not in order]
        if not rest:
            break
        left = np.array([_residual_squares(score, child, order) for child in rest])
        best = int(np.argmin(left / (score.degrees[rest] - len(order))))
        squares += left[best]
        degrees += score.degrees[rest[best]] - len(order)
        order.append(rest[best])
    variance = squares / degrees
    return score._replace(
        likelihood=local.KNOWN_VARIANCE,
        variance=variance,
        prior=np.full(values.shape[1], variance / 2),
    )


def additive_score(values: np.ndarray, was_set: np.ndarray) -> Score:
    """Each variable is a sum of smooth curves of its parents, plus noise of any one shape."""
    blocks = [np.column_stack([column, curves(column)]) for column in values.T]
    score = _regression_score(local.ADDITIVE, blocks, np.ones(len(blocks), np.int64), was_set)
    for start, end in zip(score.starts, score.starts[1:], strict=False):
        # The rougher the curve, the smaller its expected weight.
        score.prior[start + 1 : end] = score.prior[start] * np.arange(1, end - start) ** 2
    return score._replace(
        columns=np.ascontiguousarray(np.hstack(blocks).T, np.float32),
        counts=np.ascontiguousarray(~was_set.T, np.float32),
    )


def multinomial_score(codes: np.ndarray, was_set: np.ndarray) -> Score:
    variables = codes.shape[1]
    distinct, row = np.unique(codes, axis=0, return_inverse=True)
    counts = [np.bincount(row.ravel(), ~is_set, len(distinct)) for is_set in was_set.T]
    return Score(
        local.MULTINOMIAL,
        edge_log_odds(variables),
        np.arange(variables + 1),
        codes.max(0).astype(np.int64) + 1,
        columns=np.ascontiguousarray(distinct.T, np.float32),
        counts=np.array(counts, np.float32),
    )


def _regression_score(
    likelihood: int, blocks: Sequence[np.ndarray], widths: np.ndarray, was_set: np.ndarray
) -> Score:
    columns, starts = np.hstack(blocks), np.cumsum([0, *(block.shape[1] for block in blocks)])
    # Variables that were set in the same rows share one scatter matrix.
    numbers: dict[bytes, int] = {}
    scatter_of = np.array(
        [numbers.setdefault(is_set.tobytes(), len(numbers)) for is_set in was_set.T]
    )
    scatter = np.stack([centred_scatter(columns[~np.frombuffer(key, bool)]) for key in numbers])
    degrees = np.maximum((~was_set).sum(0) - 1.0, 0)
    score = Score(
        likelihood,
        edge_log_odds(len(blocks)),
        starts,
        widths,
        scatter,
        scatter_of,
        degrees,
        columns.var(0),
    )
    return with_residual_prior(score)


def with_residual_prior(score: Score) -> Score:
    """Scale the prior to each variable's noise, not to its spread.

    Large interventions swell the spread, and a prior on that scale invents edges.
    """
    prior, size = score.prior.copy(), len(score.prior)
    ridge = np.diag(1e-13 * score.prior * (1 + score.degrees.max()))
    precisions = np.linalg.inv(score.scatter + ridge)
    for child, (start, width) in enumerate(zip(score.starts, score.widths, strict=False)):
        if (spare := score.degrees[child] - size) >= 10:
            span = slice(start, start + width)
            left_over = np.linalg.inv(precisions[score.scatter_of[child], span, span])
            prior[span] = max(
                _PRIOR_SCALE * np.trace(left_over) / width / spare, 1e-12 * prior[start]
            )
    return score._replace(prior=prior)


def _residual_squares(score: Score, child: int, given: list[int]) -> float:
    scatter = score.scatter[score.scatter_of[child]]
    cross = scatter[given, child]
    slopes = np.linalg.lstsq(scatter[np.ix_(given, given)], cross, rcond=None)[0]
    return scatter[child, child] - cross @ slopes


def curves(column: np.ndarray) -> np.ndarray:
    """Cubic splines of unit variance, orthogonal to a straight line, smoothest first."""
    shares = np.linspace(0, 1, _SPLINE_INTERVALS + 1)
    # Knots follow the rows, but not so closely that the tails go without.
    evenly_spaced = np.interp(shares, [0, 1], np.quantile(column, [0.002, 0.998]))
    knots = 0.7 * np.quantile(column, shares) + 0.3 * evenly_spaced
    knots[[0, -1]] = column.min(), column.max()
    knots = np.pad(np.unique(knots), 3, mode="edge")
    splines = interpolate.BSpline(knots, np.eye(len(knots) - 4), 3)
    basis, bending = splines(column), splines(np.linspace(knots[0], knots[-1], 200), nu=2)
    sizes, directions = np.linalg.eigh(basis.T @ basis / len(column))
    whiten = directions[:, sizes > 1e-6] / np.sqrt(sizes[sizes > 1e-6])
    line = np.linalg.qr(np.column_stack([np.ones(len(column)), column]))[0]
    _, _, by_overlap = np.linalg.svd(line.T @ basis @ whiten)
    # The first two directions span the line.
    whiten = whiten @ by_overlap[2:].T
    if not whiten.size:
        return np.zeros((len(column), 0))
    _, _, roughest_first = np.linalg.svd(bending @ whiten)
    return basis @ whiten @ roughest_first[::-1][:_CURVES].T
