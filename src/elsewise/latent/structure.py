"""Graphs over recovered variables, allowing for the error of their recovery.

First the error's covariance is taken out of the scatter, and graphs are drawn as for observed
variables. Then, along the order of some of those, each variable's parents are drawn again from a
likelihood widened by the uncertainty of the recovery, so that a leak does not become an edge.
"""

from dataclasses import dataclass

import numpy as np

from elsewise.discovery.columns import Columns
from elsewise.discovery.compiling import compiled
from elsewise.discovery.constraints import Constraints
from elsewise.discovery.design import ExperimentalDesign
from elsewise.discovery.samplers.sampling import Graphs, sample_graphs, warn_of_limits
from elsewise.discovery.samplers.search import (
    best_given_order,
    listed_parents,
    random_order,
    toggled_score,
)
from elsewise.discovery.score_choice import choose_score, score_name
from elsewise.discovery.scores.building import edge_log_odds
from elsewise.discovery.scores.scorer import Scorer, local_score
from elsewise.discovery.weights import Weights, posterior_weights
from elsewise.latent.measurement import MeasurementModel
from elsewise.latent.recovery import Recovery

_ORDERS, _SAMPLES_AN_ORDER, _BURN_IN = 25, 40, 5


@dataclass
class Structure:
    """`graphs` is what can be said of the latent variables; `working` relates the estimates.

    They differ only where a variable is unidentified. `working` starts with its best graph, and
    `working_weights` has a draw of the slopes for each of its graphs.
    """

    graphs: Graphs
    weights: Weights
    score: str
    working: np.ndarray
    working_weights: np.ndarray | None = None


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
    """`is_exact` marks the cells of `z` that are known values, not estimates."""
    latents = len(names)
    # A variable that is encoded as its noise is no root in the rows that set it.
    if (kept := ~was_set[:, recovery.is_noise].any(1)).sum() >= 10 * latents:
        z, was_set, is_exact = z[kept], was_set[kept], is_exact[kept]
    # A variable that is not encoded takes no part; noise in its place keeps every matrix regular.
    z = np.where(recovery.is_encoded & (np.ptp(z, axis=0) > 0), z, generator.normal(size=z.shape))
    free, nowhere = Constraints.none(latents), np.zeros(latents, bool)
    constraints = free._replace(
        allowed=free.allowed
        & np.outer(recovery.is_encoded, recovery.is_encoded & ~recovery.is_noise)
    )
    error = np.maximum(recovery.unexplained, recovery.error.diagonal()) / z.var(0)
    columns = Columns(names, z, ExperimentalDesign.pooled(was_set), nowhere, nowhere, error)
    choice = choose_score(columns, wanted, constraints, generator, may_rank=False)
    naive, units = choice.score, choice.units
    # Each variable gets a scatter of its own, because each is corrected differently.
    naive = naive._replace(scatter=naive.scatter[naive.scatter_of], scatter_of=np.arange(latents))
    measurement = MeasurementModel(recovery, z.std(0), naive)
    corrected = measurement.corrected(was_set, is_exact)
    rough = sample_graphs(Scorer.of(corrected), constraints, method, generator)
    warn_of_limits(rough, names)
    starts = [rough.best, *rough.samples[generator.choice(len(rough.samples), _ORDERS - 1)]]
    orders = [random_order(start, generator) for start in starts]
    scores = [measurement.widened(corrected, order) for order in orders]
    allowed, required = constraints.by_effect()
    runs = []
    for score, order, start in zip(scores, orders, starts, strict=True):
        logistics = generator.logistic(size=(_BURN_IN + _SAMPLES_AN_ORDER, latents, latents))
        runs.append(_redraw_parents(Scorer.of(score), allowed, order, start.T.copy(), logistics))
    working = np.concatenate([run[_BURN_IN:] for run in runs]).swapaxes(1, 2)
    first = Scorer.of(scores[0])
    best = best_given_order(first, allowed, required, orders[0], rough.best.T.copy())[0].T
    weights = posterior_weights(scores, working, best, units, generator)
    dense = np.full(working.shape, np.nan)
    dense[working] = weights.draws
    places = np.repeat(np.argsort(orders, axis=1), _SAMPLES_AN_ORDER, axis=0)
    samples = with_prior_edges(working, places, recovery, generator)
    is_known = np.outer(recovery.identified, recovery.identified)
    chosen = generator.permutation(len(working))[:99]
    graphs = Graphs(
        samples,
        samples.mean(0),
        best & is_known,
        rough.method,
        rough.disagreement,
    )
    return Structure(
        graphs,
        Weights(
            np.where(is_known, dense, np.nan)[samples], np.where(is_known, weights.best, np.nan)
        ),
        score_name(naive),
        np.concatenate([best[None], working[chosen]]),
        np.concatenate([weights.best[None], dense[chosen]]),
    )


def with_prior_edges(
    samples: np.ndarray, places: np.ndarray, recovery: Recovery, generator: np.random.Generator
) -> np.ndarray:
    """The data say nothing of an unidentified variable's place and edges, so the prior draws them.

    An edge into a variable that depends on one may really pass through it. The data cannot tell
    those two graphs apart, so they get even odds.
    """
    known = recovery.identified
    if known.all():
        return samples
    places = np.where(known, places, generator.uniform(-1, len(known), places.shape))
    lots, odds = generator.random(samples.shape), 2 * np.exp(edge_log_odds(len(known)))
    is_suspect = recovery.hides_confounding | (samples[:, ~known].any(1).mean(0) > 0.5)
    return np.where(
        np.outer(known, known),
        samples & ((lots < 0.5) | ~is_suspect),
        (lots < odds / (1 + odds)) & (places[:, :, None] < places[:, None, :]),
    )


@compiled
def _redraw_parents(
    scorer: Scorer,
    allowed: np.ndarray,
    order: np.ndarray,
    parents: np.ndarray,
    logistics: np.ndarray,
) -> np.ndarray:
    """Gibbs sweeps over each edge that `order` permits. Matrices are [effect, cause]."""
    samples = np.empty(logistics.shape, np.bool_)
    for sweep in range(len(samples)):
        for place, child in enumerate(order):
            current = local_score(scorer, child, listed_parents(parents[child]))
            for other in order[:place]:
                if allowed[child, other]:
                    toggled = toggled_score(scorer, child, listed_parents(parents[child]), other)
                    if toggled + logistics[sweep, child, other] > current:
                        parents[child, other], current = not parents[child, other], toggled
        samples[sweep] = parents
    return samples
