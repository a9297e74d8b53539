"""Edge weights of the linear score, given each sampled graph."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    for child in np.flatnonzero(np.isfinite(units)).tolist():
        into_child = np.zeros(samples.shape[:2])
        for score, run in zip(
            scores, np.array_split(np.arange(len(samples)), len(scores)), strict=True
        ):
            own = np.packbits(samples[run, :, child], axis=1)
            _, first, which = np.unique(
                own.view(f"V{own.shape[1]}")[:, 0], return_index=True, return_inverse=True
            )
            for number, example in enumerate(run[first]):
                rows, parents = run[which == number], np.flatnonzero(samples[example, :, child])
                into_child[np.ix_(rows, parents)] = _draw(
                    score, child, parents, len(rows), generator
                )[1]
        edges = effect == child
        draws[edges] = into_child[sample[edges], cause[edges]]
        means[best[:, child], child] = _draw(
            scores[0], child, np.flatnonzero(best[:, child]), 0, generator
        )[0]
    return Weights(draws * units[effect] / units[cause], means * units / units[:, None])


def regression(
    score: Score, child: int, parents: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The parents' columns, their mean weights, the unscaled covariance, and the squares left."""
    columns = np.flatnonzero(
        np.isin(np.repeat(np.arange(len(score.widths)), np.diff(score.starts)), parents)
    )
    scatter, target = score.scatter[score.scatter_of[child]], score.starts[child]
    covariance = np.linalg.inv(scatter[np.ix_(columns, columns)] + np.diag(score.prior[columns]))
    mean = covariance @ scatter[columns, target]
    return (
        columns,
        mean,
        covariance,
        max(scatter[target, target] - mean @ scatter[columns, target], 0) + score.prior[target],
    )


def _draw(
    score: Score, child: int, parents: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    columns, mean, covariance, squares = regression(score, child, parents)
    variance = squares / generator.chisquare(
        score.degrees[child] + local.EXTRA_DEGREES + len(columns) + 1, (count, 1)
    )
    if score.family == local.KNOWN_VARIANCE:
        variance[:] = score.variance
    sizes, directions = np.linalg.eigh(covariance)
    draws = (
        mean
        + np.sqrt(variance * sizes.clip(0))
        * generator.normal(size=(count, len(columns)))
        @ directions.T
    )
    firsts = np.isin(columns, score.starts)
    return mean[firsts], draws[:, firsts]
