"""Edge weights of the linear score, given each sampled graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elsewise.discovery.scores import local
from elsewise.discovery.scores.local import Score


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
    for child in np.flatnonzero(np.isfinite(units)).tolist():
        into_child = np.zeros(samples.shape[:2])
        for score, run in zip(scores, runs, strict=True):
            # Samples that give the child the same parents share one regression.
            packed = np.packbits(samples[run, :, child], axis=1)
            keys = packed.view(f"V{packed.shape[1]}")[:, 0]
            _, first, parent_set = np.unique(keys, return_index=True, return_inverse=True)
            for number, example in enumerate(run[first]):
                rows = run[parent_set == number]
                parents = np.flatnonzero(samples[example, :, child])
                _, slopes = _slopes(score, child, parents, len(rows), generator)
                into_child[np.ix_(rows, parents)] = slopes
        edges = effect == child
        draws[edges] = into_child[sample[edges], cause[edges]]
        parents = np.flatnonzero(best[:, child])
        means[parents, child], _ = _slopes(scores[0], child, parents, 0, generator)
    return Weights(draws * units[effect] / units[cause], means * units / units[:, None])


class Regression(NamedTuple):
    """The conjugate posterior β | σ² ~ N(mean, σ² covariance), with σ² ~ squares / χ².

    Attributes:
        columns: The parents' columns in the score.
        covariance: (S + diag(t))⁻¹ over those columns, for the scatter S and the prior scale t.
    """

    columns: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    squares: float


def regression(score: Score, child: int, parents: np.ndarray) -> Regression:
    variable_of_column = np.repeat(np.arange(len(score.widths)), np.diff(score.starts))
    columns = np.flatnonzero(np.isin(variable_of_column, parents))
    scatter, target = score.scatter[score.scatter_of[child]], score.starts[child]
    covariance = np.linalg.inv(scatter[np.ix_(columns, columns)] + np.diag(score.prior[columns]))
    mean = covariance @ scatter[columns, target]
    squares = max(scatter[target, target] - mean @ scatter[columns, target], 0)
    return Regression(columns, mean, covariance, squares + score.prior[target])


def _slopes(
    score: Score, child: int, parents: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean of the slope on each parent's first column, and `count` draws."""
    columns, mean, covariance, squares = regression(score, child, parents)
    degrees = score.degrees[child] + local.EXTRA_DEGREES + len(columns) + 1
    variance = squares / generator.chisquare(degrees, (count, 1))
    if score.likelihood == local.KNOWN_VARIANCE:
        variance[:] = score.variance
    sizes, directions = np.linalg.eigh(covariance)
    deviations = np.sqrt(variance * sizes.clip(0)) * generator.normal(size=(count, len(columns)))
    draws = mean + deviations @ directions.T
    is_first = np.isin(columns, score.starts)
    return mean[is_first], draws[:, is_first]
