"""Edge weights: of the linear score given each sampled graph, or as a baseline drew them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elsewise.data.conditions import distinct_rows
from elsewise.discovery.samplers.sampling import Graphs
from elsewise.discovery.scores import changes, local
from elsewise.discovery.scores.local import Score

EDGE_THRESHOLD = 0.3
"""The published baselines take a larger weight for an edge."""


@dataclass
class Weights:
    """In the data's units; NaN for an edge that is not a straight line between two numbers.

    Attributes:
        draws: One for each edge of each sample, in the order of `np.nonzero(samples)`.
        best: (d, d) the posterior mean in the best graph.
    """

    draws: np.ndarray
    best: np.ndarray


def posterior_weights(
    scores: Sequence[Score],
    samples: np.ndarray,
    best: np.ndarray,
    units: np.ndarray,
    generator: np.random.Generator,
) -> Weights:
    """The samples come in equal runs, one for each score. `units` scaled each column, or is NaN."""
    sample, cause, effect = np.nonzero(samples)
    draws, means = np.full(len(sample), np.nan), np.full(best.shape, np.nan)
    runs = np.array_split(np.arange(len(samples)), len(scores))
    by_effect = np.split(np.argsort(effect, kind="stable"), np.cumsum(samples.sum((0, 1))))
    for child in np.flatnonzero(np.isfinite(units)).tolist():
        edges = by_effect[child]
        seen, place = np.unique(cause[edges], return_inverse=True)
        is_parent = np.zeros((len(samples), len(seen)), bool)
        is_parent[sample[edges], place] = True
        into_child = np.zeros(is_parent.shape)
        for score, run in zip(scores, runs, strict=True):
            # Samples that give the child the same parents share one regression.
            numbers, parent_sets = distinct_rows(is_parent[run])
            for number, parents in enumerate(parent_sets):
                rows = run[numbers == number]
                _, slopes = _slopes(score, child, seen[parents], len(rows), generator)
                into_child[np.ix_(rows, parents)] = slopes
        draws[edges] = into_child[sample[edges], place]
        parents = np.flatnonzero(best[:, child])
        means[parents, child], _ = _slopes(scores[0], child, parents, 0, generator)
    return Weights(draws * units[effect] / units[cause], means * units / units[:, None])


def thresholded(weights: np.ndarray, units: np.ndarray, method: str) -> tuple[Graphs, Weights]:
    """Graphs from drawn weight matrices. The best is the draw nearest to the edge probabilities."""
    samples = np.abs(weights) > EDGE_THRESHOLD
    probabilities, scaled = samples.mean(0), weights * units / units[:, None]
    best = samples[np.abs(samples - probabilities).sum((1, 2)).argmin()]
    means = np.where(best, (scaled * samples).sum(0) / np.maximum(samples.sum(0), 1), np.nan)
    return Graphs(samples, probabilities, best, method), Weights(scaled[samples], means)


class SlopePosterior(NamedTuple):
    """The conjugate posterior β | σ² ~ N(mean, σ² covariance), with σ² ~ squares / χ².

    Attributes:
        columns: The parents' columns in the score.
        covariance: (S + diag(t))⁻¹ over those columns, for the scatter S and the prior scale t.
    """

    columns: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    squares: float


def slope_posterior(score: Score, child: int, parents: np.ndarray) -> SlopePosterior:
    columns = score.columns_of(parents)
    if score.has_conditions:
        root = np.tril(changes.fit_columns(score, child, parents)[0][2])
        inverse = np.linalg.inv(root[:-1, :-1])
        return SlopePosterior(
            columns, root[-1, :-1] @ inverse, inverse.T @ inverse, root[-1, -1] ** 2
        )
    scatter, target = score.scatter[score.scatter_of[child]], score.starts[child]
    covariance = np.linalg.inv(scatter[np.ix_(columns, columns)] + np.diag(score.prior[columns]))
    mean = covariance @ scatter[columns, target]
    squares = max(scatter[target, target] - mean @ scatter[columns, target], 0)
    return SlopePosterior(columns, mean, covariance, squares + score.prior[target])


def _slopes(
    score: Score, child: int, parents: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean of the slope on each parent's first column, and `count` draws."""
    columns, mean, covariance, squares = slope_posterior(score, child, parents)
    degrees = score.degrees[child] + local.EXTRA_DEGREES + len(columns) + 1
    variance = squares / generator.chisquare(degrees, (count, 1))
    if score.likelihood == local.KNOWN_VARIANCE:
        variance[:] = score.variance
    sizes, directions = np.linalg.eigh(covariance)
    deviations = np.sqrt(variance * sizes.clip(0)) * generator.normal(size=(count, len(columns)))
    draws = mean + deviations @ directions.T
    is_first = np.isin(columns, score.starts)
    return mean[is_first], draws[:, is_first]
