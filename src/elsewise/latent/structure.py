"""Graphs over recovered variables, allowing for the error of their recovery.

First the error's covariance is taken out of the scatter, and graphs are drawn as for observed
variables. Then, along the order of some of those, each variable's parents are drawn again from a
likelihood widened by all that the recovery leaves in doubt, so that a leak does not become an edge.
"""

from dataclasses import dataclass

import numpy as np

from elsewise.discovery.scores import local
from elsewise.discovery.columns import Columns
from elsewise.discovery.constraints import Constraints
from elsewise.discovery.scores.local import Score, compiled, local_score
from elsewise.discovery.observed import choose_score, score_name
from elsewise.discovery.samplers.sampling import Graphs, sample_graphs, warn_of_limits
from elsewise.discovery.scores.building import with_residual_prior
from elsewise.discovery.samplers.search import best_given_order, random_order, toggled_score
from elsewise.discovery.weights import Weights, posterior_weights, regression
from elsewise.latent.unmixing.recovery import Recovery
from elsewise.latent.unmixing.withheld import without_error

_ORDERS, _SAMPLES_AN_ORDER, _BURN_IN = 25, 40, 5


@dataclass
class Structure:
    """`graphs` is what can be said of the hidden variables; `working` relates the readings.

    They differ only where a variable is unidentified. `working` starts with its best graph.
    """

    graphs: Graphs
    weights: Weights
    score: str
    working: np.ndarray


def find_structure(
    names: list[str],
    z: np.ndarray,
    was_set: np.ndarray,
    is_exact: np.ndarray,
    recovery: Recovery,
    wanted: str,
    method: str,
    generator: np.random.Generator,
) -> Structure:
    """`is_exact` marks the cells of `z` that are known values, not readings."""
    hidden = len(names)
    # A variable that is read as its noise is no root in the rows that set it.
    if (kept := ~was_set[:, recovery.is_noise].any(1)).sum() >= 10 * hidden:
        z, was_set, is_exact = z[kept], was_set[kept], is_exact[kept]
    # An unread variable takes no part; noise in its place keeps every matrix regular.
    z = np.where(recovery.is_read & (np.ptp(z, axis=0) > 0), z, generator.normal(size=z.shape))
    free, nowhere = Constraints.none(hidden), np.zeros(hidden, bool)
    constraints = free._replace(
        allowed=free.allowed & np.outer(recovery.is_read, recovery.is_read & ~recovery.is_noise)
    )
    seen, units = choose_score(
        Columns(names, z, was_set, nowhere, nowhere, recovery.unexplained / z.var(0)),
        wanted,
        False,
        constraints,
        generator,
    )
    seen = seen._replace(scatter=seen.scatter[seen.scatter_of], scatter_of=np.arange(hidden))
    doubts = _Doubts(recovery, z.std(0), seen)
    cleaned = doubts.cleaned(was_set, is_exact)
    rough = sample_graphs(cleaned, constraints, method, generator)
    warn_of_limits(rough)
    starts = [rough.best, *rough.samples[generator.choice(len(rough.samples), _ORDERS - 1)]]
    orders = [random_order(start, generator) for start in starts]
    scores = [doubts.widened(cleaned, order) for order in orders]
    allowed, required = (np.ascontiguousarray(matrix.T) for matrix in constraints)
    runs = [
        _redraw_parents(
            score,
            allowed,
            order,
            start.T.copy(),
            generator.logistic(size=(_BURN_IN + _SAMPLES_AN_ORDER, hidden, hidden)),
        )
        for score, order, start in zip(scores, orders, starts, strict=True)
    ]
    working = np.concatenate([run[_BURN_IN:] for run in runs]).swapaxes(1, 2)
    best = best_given_order(scores[0], allowed, required, orders[0], rough.best.T.copy())[0].T
    weights = posterior_weights(
        scores, working, best, np.where(recovery.identified, units, np.nan), generator
    )
    dense = np.full(working.shape, np.nan)
    dense[working] = weights.draws
    places = np.repeat(np.argsort(orders, axis=1), _SAMPLES_AN_ORDER, axis=0)
    samples = blur_unidentified(working, places, recovery, generator)
    graphs = Graphs(
        samples,
        samples.mean(0),
        best & np.outer(recovery.identified, recovery.identified),
        rough.method,
        rough.disagreement,
    )
    return Structure(
        graphs,
        Weights(dense[samples], weights.best),
        score_name(seen),
        np.concatenate([best[None], generator.permutation(working)[:99]]),
    )


def blur_unidentified(
    samples: np.ndarray, places: np.ndarray, recovery: Recovery, generator: np.random.Generator
) -> np.ndarray:
    """Give an unidentified variable a random place and random edges.

    An edge into a variable that depends on one may really pass through it, so it gets even odds.
    """
    known = recovery.identified
    if known.all():
        return samples
    places = np.where(known, places, generator.uniform(-1, len(known), places.shape))
    coin = generator.random(samples.shape) < 0.5
    is_suspect = recovery.hides_confounding | (samples[:, ~known].any(1).mean(0) > 0.5)
    return np.where(
        np.outer(known, known),
        samples & (coin | ~is_suspect),
        coin & (places[:, :, None] < places[:, None, :]),
    )


class _Doubts:
    """A recovery's variances, in the standardised units of the score `seen`."""

    def __init__(self, recovery: Recovery, spread: np.ndarray, seen: Score) -> None:
        self.seen, self.lines = seen, seen.starts[:-1]
        self.error = recovery.error / np.outer(spread, spread)
        self.leaks = recovery.leaks * np.outer(spread, spread) / spread[:, None, None] ** 2
        self.unexplained = recovery.unexplained / spread**2

    def cleaned(self, was_set: np.ndarray, is_exact: np.ndarray) -> Score:
        if self.seen.family != local.GAUSSIAN:
            return self.seen
        scatter = []
        for own, rows in zip(self.seen.scatter, ~was_set.T, strict=True):
            inexact = (~is_exact[rows]).astype(float)
            scatter.append(without_error(own, self.error * (inexact.T @ inexact)))
        return with_residual_prior(self.seen._replace(scatter=np.stack(scatter)))

    def widened(self, cleaned: Score, order: np.ndarray) -> Score:
        """A scatter that gives the same weights along `order`, with their full uncertainty."""
        scatter = cleaned.scatter.copy()
        for place, child in enumerate(order):
            rows, target = cleaned.degrees[child], self.lines[child]
            if not place or rows < 2:
                continue
            columns, mean, inverse, squares = regression(cleaned, child, order[:place])
            block = np.ix_(columns, columns)
            # How much of each reading, and so of its error, ends up in this variable's residual.
            residual = np.zeros(len(cleaned.prior))
            residual[columns], residual[target] = -mean, 1
            sizes = np.add.reduceat(residual**2, self.lines)
            variance = squares / rows
            through = inverse @ cleaned.scatter[child][np.ix_(columns, self.lines)]
            sampling = (
                inverse
                @ (self.seen.scatter[child][block] + np.diag(cleaned.prior[columns]))
                @ inverse
            )
            covariance = (
                variance + residual[self.lines] @ self.error @ residual[self.lines]
            ) * sampling
            covariance += through @ np.tensordot(sizes, self.leaks, 1) @ through.T
            # Error of unknown form might all be a leak, spread evenly over the variables.
            covariance += sizes @ self.unexplained / len(order) * rows * inverse
            information = variance * np.linalg.inv(covariance)
            scatter[child][block] = information
            scatter[child, columns, target] = scatter[child, target, columns] = information @ mean
            scatter[child, target, target] = squares + mean @ information @ mean
        return cleaned._replace(family=local.GAUSSIAN, scatter=scatter)


@compiled
def _redraw_parents(
    score: Score, allowed: np.ndarray, order: np.ndarray, parents: np.ndarray, logistics: np.ndarray
) -> np.ndarray:
    """Gibbs sweeps over each edge that `order` permits. Matrices are [effect, cause]."""
    samples = np.empty(logistics.shape, np.bool_)
    for sweep in range(len(samples)):
        for place, child in enumerate(order):
            current = local_score(score, child, np.flatnonzero(parents[child]))
            for other in order[:place]:
                if allowed[child, other]:
                    toggled = toggled_score(score, child, parents[child], other)
                    if toggled + logistics[sweep, child, other] > current:
                        parents[child, other], current = not parents[child, other], toggled
        samples[sweep] = parents
    return samples
