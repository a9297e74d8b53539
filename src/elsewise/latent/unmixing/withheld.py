"""Unmixing variables whose set values are unknown, by the exact likelihood.

Setting a variable swells the variance of its noise's direction, which a generalised eigenvector
finds. The variable is that noise plus a blend of earlier ones: the blend that makes it independent
of them wherever it was set. Given an order, all blends profile out of the likelihood, which then
needs only two scatter matrices a variable.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from elsewise.discovery.constraints import Constraints
from elsewise.discovery.samplers.sampling import sample_graphs
from elsewise.discovery.samplers.search import random_order
from elsewise.discovery.scores.building import with_residual_prior
from elsewise.discovery.scores.local import GAUSSIAN, Score
from elsewise.discovery.scores.scorer import Scorer
from elsewise.latent.unmixing.moments import centred_by_condition, without_error

_LEAST_SWELLING = 3.0


class Refined(NamedTuple):
    """Directions in y.

    Attributes:
        vector: The variable's.
        noise: Its noise's.
        covariance: The uncertainty of `vector`.
        leaked_share: The share of the variable's variance that may belong to other variables.
    """

    vector: np.ndarray
    noise: np.ndarray
    covariance: np.ndarray
    leaked_share: float


class _Moments(NamedTuple):
    covariance: np.ndarray
    rows: int


def noise_direction(
    y: np.ndarray, was_set: np.ndarray, conditions: np.ndarray
) -> np.ndarray | None:
    """The one direction whose variance swells in the rows `was_set`, if there is one.

    It solves C_unset w = λ C_set w for the least λ, by whitening the set rows.
    """
    if (~was_set).sum() < y.shape[1] + 3:
        return None
    unset_rows, unset_degrees = centred_by_condition(y[~was_set], conditions[~was_set])
    set_rows, set_degrees = centred_by_condition(y[was_set], conditions[was_set])
    whiten = np.linalg.inv(np.linalg.qr(set_rows / set_degrees**0.5, mode="r"))
    whitened = unset_rows @ whiten / unset_degrees**0.5
    _, sizes, directions = np.linalg.svd(whitened, full_matrices=False)
    if _LEAST_SWELLING * sizes[-1] ** 2 > min(1, sizes[-2] ** 2):
        return None
    return whiten @ directions[-1] / sizes[-1]


def refine(
    start: np.ndarray,
    y: np.ndarray,
    was_set: np.ndarray,
    conditions: np.ndarray,
    withheld: list[int],
    is_root: np.ndarray,
    noise: float,
    generator: np.random.Generator,
) -> dict[int, Refined]:
    """`start` has a noise's direction for each `withheld` variable, and each other variable's.

    Write c = A · start · y, where cⱼ is the noise of a withheld variable j, or else the variable
    itself. Where a withheld j was not set, cⱼ is independent of all that comes before it. Where it
    was set, zⱼ = cⱼ − bⱼᵀ c_{<j} is. So with the blends bⱼ and all variances at their best, the log
    likelihood of N rows is, up to a constant,

        N log |det A| − Σ_{j withheld} (nⱼ / 2) log Var(cⱼ) − Σⱼ (mⱼ / 2) log Var(cⱼ | c_{<j}).

    The first sum is over the nⱼ rows that leave j alone. The second is over the mⱼ rows that set a
    withheld j, or that leave any other j alone. After A is found, bⱼ is the regression of cⱼ on
    c_{<j} in those rows, with the usual covariance Var(cⱼ | c_{<j}) Cov(c_{<j})⁻¹ / mⱼ.
    """
    start = start / (y @ start.T).std(0)[:, None]
    coordinates, hidden = y @ start.T, len(start)

    def moments(rows: np.ndarray) -> _Moments:
        if rows.sum() <= hidden + 2:
            rows = np.ones_like(rows)
        centred, degrees = centred_by_condition(coordinates[rows], conditions[rows])
        covariance = without_error(centred.T @ centred / degrees, noise * start @ start.T)
        return _Moments(covariance, int(rows.sum()))

    unset = {node: moments(~was_set[:, node]) for node in withheld}
    regressed = [
        moments(was_set[:, node] if node in withheld else ~was_set[:, node])
        for node in range(hidden)
    ]
    order = _order(regressed, is_root, generator)
    change = _maximise(unset, regressed, order, len(y))
    directions, overall = change @ start, change @ np.cov(coordinates.T) @ change.T
    refined = {}
    for node in withheld:
        covariance = change @ regressed[node].covariance @ change.T
        earlier = order[: order.index(node)]
        precision = np.linalg.inv(covariance[np.ix_(earlier, earlier)])
        blend = precision @ covariance[earlier, node]
        residual_variance = covariance[node, node] - blend @ covariance[earlier, node]
        scale = residual_variance / regressed[node].rows
        vector = directions[node] - blend @ directions[earlier]
        uncertainty = scale * directions[earlier].T @ precision @ directions[earlier]
        # Where the blend is unclear so is the order, so the leak counts later variables too.
        others = [other for other in order if other != node]
        block = np.ix_(others, others)
        leaked = scale * np.trace(np.linalg.solve(covariance[block], overall[block]))
        refined[node] = Refined(vector, directions[node], uncertainty, leaked / (y @ vector).var())
    return refined


def _order(
    regressed: list[_Moments], is_root: np.ndarray, generator: np.random.Generator
) -> list[int]:
    """An order of the best graph over the coordinates, with the roots first."""
    hidden = len(regressed)
    score = Score(
        likelihood=GAUSSIAN,
        log_odds=0.0,
        starts=np.arange(hidden + 1),
        widths=np.ones(hidden, np.int64),
        scatter=np.stack([covariance * rows for covariance, rows in regressed]),
        scatter_of=np.arange(hidden),
        degrees=np.array([rows for _, rows in regressed], float),
        prior=np.ones(hidden),
    )
    free = Constraints.none(hidden)
    constraints = free._replace(allowed=free.allowed & ~is_root)
    scorer = Scorer.of(with_residual_prior(score))
    graph = sample_graphs(scorer, constraints, "auto", generator).best
    return sorted(random_order(graph, generator).tolist(), key=lambda node: not is_root[node])


def _maximise(
    unset: dict[int, _Moments], regressed: list[_Moments], order: list[int], total_rows: int
) -> np.ndarray:
    """The A that maximises the likelihood in `refine`. Only the withheld variables' rows move."""
    hidden, free = len(order), list(unset)
    # Steps in units of each row's standard error keep the problem well conditioned.
    information = [
        covariance * rows / covariance[node, node] for node, (covariance, rows) in unset.items()
    ]
    steps = np.linalg.inv(np.linalg.cholesky(np.stack(information)))
    # Each term is the variance of the last of some coordinates, given the others.
    terms = [(moments, [node]) for node, moments in unset.items()]
    terms += [(regressed[node], order[: place + 1]) for place, node in enumerate(order)]

    def change_at(parameters: np.ndarray) -> np.ndarray:
        change = np.eye(hidden)
        change[free] += np.einsum("ki,kij->kj", parameters.reshape(len(free), hidden), steps)
        return change

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        change = change_at(parameters)
        value = -total_rows * np.linalg.slogdet(change)[1]
        gradient = -total_rows * np.linalg.inv(change).T
        for (covariance, rows), used in terms:
            product = change[used] @ covariance
            # The last column of the precision, which ends in 1 / the conditional variance.
            last = np.linalg.solve(product @ change[used].T, np.eye(len(used))[-1])
            value -= rows / 2 * np.log(abs(last[-1]))
            gradient[used] += rows / last[-1] * np.outer(last, last @ product)
        return value, np.einsum("kj,kij->ki", gradient[free], steps).ravel()

    options = {"maxiter": 100, "gtol": 0.02, "ftol": 0}
    origin = np.zeros(len(free) * hidden)
    result = optimize.minimize(loss, origin, jac=True, method="L-BFGS-B", options=options)
    return change_at(result.x)
