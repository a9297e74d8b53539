"""Unmixing variables whose set values are unknown, by the exact likelihood.

An experiment moves the mean or the variance of its target's noise, and of no other noise, which
shows that noise's direction. The variable is that noise plus a blend of earlier variables: the
blend that makes it independent of them wherever it was set. Given an order, all blends profile out
of the likelihood, which then needs only two scatter matrices a variable.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize, stats

from elsewise.discovery.constraints import Constraints
from elsewise.discovery.samplers.sampling import sample_graphs
from elsewise.discovery.samplers.search import random_order
from elsewise.discovery.scores.building import with_residual_prior
from elsewise.discovery.scores.local import GAUSSIAN, Score
from elsewise.discovery.scores.scorer import Scorer
from elsewise.latent.unmixing.moments import centred_by_condition, without_error

_FALSE_ALARMS, _SAMPLING_SPREAD, _CLEAR_SHIFT = 1e-4, 3.5, 0.25
_CLEAR_BLEND, _LEAKS_COUNTED = 4.0, 4


class Refined(NamedTuple):
    """Directions in y.

    Attributes:
        vector: The variable's.
        noise: Its noise's.
        covariance: The uncertainty of `vector`.
        leaked_share: The share of the variable's variance that may belong to another variable.
        shows_cut: Whether it has a blend, which only a hard experiment can show.
    """

    vector: np.ndarray
    noise: np.ndarray
    covariance: np.ndarray
    leaked_share: float
    shows_cut: bool


class _Moments(NamedTuple):
    covariance: np.ndarray
    rows: int


def noise_direction(y: np.ndarray, was_set: np.ndarray) -> np.ndarray | None:
    """The direction whose mean or variance differs most in the rows `was_set`, if any differs.

    For the mean that is C_unset⁻¹Δ. For the variance it solves C_set w = λ C_unset w.
    """
    size, unset, rows = y.shape[1], y[~was_set], y[was_set]
    if len(unset) < size + 3:
        return None
    root: Any = np.linalg.qr((unset - unset.mean(0)) / len(unset) ** 0.5, mode="r")
    white = np.linalg.solve(root.T, (rows - unset.mean(0)).T).T
    shift, covariance = white.mean(0), np.atleast_2d(np.cov(white.T))
    variances, directions = np.linalg.eigh(covariance)
    # Twice the log likelihood that each change gains in a row, beyond what chance gives.
    mean_variance = 1 / len(rows) + 1 / len(unset)
    spread = shift @ covariance @ shift / max(shift @ shift, 1e-300)
    by_mean = shift @ shift - mean_variance * max(spread, 1) * stats.chi2.isf(_FALSE_ALARMS, size)
    edge = np.exp(_SAMPLING_SPREAD * ((size + 4) * mean_variance) ** 0.5)
    is_beyond = (variances > edge) | (variances < 1 / edge)
    by_variance = (variances - 1 - np.log(variances.clip(1e-300))) * is_beyond
    if max(by_mean, by_variance.max()) <= 0:
        return None
    # A knockout also narrows the variable itself, which is not its noise, so a mean comes first.
    has_moved = by_mean > min(by_variance.max(), _CLEAR_SHIFT) and by_mean > (variances[-1] - 1) / 4
    return np.linalg.solve(root, shift if has_moved else directions[:, by_variance.argmax()])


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
    coordinates, latents = y @ start.T, len(start)

    def moments(rows: np.ndarray, groups: np.ndarray) -> _Moments:
        if rows.sum() <= latents + 2:
            rows = np.ones_like(rows)
        centred, degrees = centred_by_condition(coordinates[rows], groups[rows])
        covariance = without_error(centred.T @ centred / degrees, noise * start @ start.T)
        return _Moments(covariance, int(rows.sum()))

    # An equation keeps its mean wherever it is left alone, but each experiment has its own.
    unset = {node: moments(~was_set[:, node], 0 * conditions) for node in withheld}
    regressed = [
        moments(was_set[:, node], conditions)
        if node in withheld
        else moments(~was_set[:, node], conditions)
        for node in range(latents)
    ]
    change = np.eye(latents)
    if is_screen := len(withheld) == latents and was_set.sum(1).max() == 1:
        # With one target a row, the noises can be found before the order.
        change = _maximise(unset, regressed, [], len(y))
    turned = [_Moments(change @ covariance @ change.T, rows) for covariance, rows in regressed]
    order = _by_ancestry(turned) if is_screen else _order(turned, is_root, generator)
    change = _maximise(unset, regressed, order, len(y))
    directions, overall = change @ start, change @ np.cov(coordinates.T) @ change.T
    # Each variable as a blend of the coordinates, found in order.
    variables, refined = np.eye(latents), {}
    for place, node in enumerate(order):
        if node not in withheld:
            continue
        own, count = change @ regressed[node].covariance @ change.T, regressed[node].rows
        earlier, covariance = order[:place], variables @ own @ variables.T
        parents, blend, variance = _sparse_regression(covariance, node, earlier, count)
        variables[node] -= blend @ variables[parents]
        # The noise's direction is about as uncertain as the blend.
        scale = 2 * max(variance, unset[node].covariance[node, node] / 4) / count
        others = [other for other in order if other != node]
        block = np.ix_(others, others)
        uncertainty = scale * directions[others].T @ np.linalg.solve(own[block], directions[others])
        vector = variables[node] @ directions
        leaks = linalg.eigvalsh(overall[block], own[block]) if others else np.zeros(1)
        # A wrong blend can swell the variable's variance, and must not hide behind that.
        size = min((y @ vector).var(), 8 * max(variance, unset[node].covariance[node, node]))
        leaked = scale * min(leaks.sum(), _LEAKS_COUNTED * leaks.max()) / 2 / size
        refined[node] = Refined(vector, directions[node], uncertainty, leaked, bool(parents))
    return refined


def _sparse_regression(
    covariance: np.ndarray, child: int, candidates: list[int], rows: int
) -> tuple[list[int], np.ndarray, float]:
    """The regressors that are left by backward elimination, their slopes and what they leave."""
    kept = list(candidates)
    while True:
        precision = np.linalg.inv(covariance[np.ix_(kept, kept)])
        slopes = precision @ covariance[kept, child]
        variance = float(covariance[child, child] - slopes @ covariance[kept, child])
        scores = slopes**2 * rows / (max(variance, 1e-300) * precision.diagonal())
        if not kept or scores.min() > 2 * _CLEAR_BLEND**2:
            return kept, slopes, variance
        del kept[int(scores.argmin())]


def _by_ancestry(regressed: list[_Moments]) -> list[int]:
    """Where a variable was set, its noise coordinate depends on its ancestors' and on no other."""
    given_all = [
        1 / np.linalg.inv(own.covariance)[node, node] for node, own in enumerate(regressed)
    ]
    left, rest, order = (
        [own.covariance.copy() for own in regressed],
        list(range(len(regressed))),
        [],
    )
    while rest:
        order.append(chosen := min(rest, key=lambda node: left[node][node, node] / given_all[node]))
        rest.remove(chosen)
        for node in rest:
            left[node] -= (
                np.outer(left[node][chosen], left[node][chosen]) / left[node][chosen, chosen]
            )
    return order


def _order(
    regressed: list[_Moments], is_root: np.ndarray, generator: np.random.Generator
) -> list[int]:
    """An order of the best graph over the coordinates, with the roots first."""
    latents = len(regressed)
    score = Score(
        likelihood=GAUSSIAN,
        log_odds=0.0,
        starts=np.arange(latents + 1),
        widths=np.ones(latents, np.int64),
        scatter=np.stack([covariance * rows for covariance, rows in regressed]),
        scatter_of=np.arange(latents),
        degrees=np.array([rows for _, rows in regressed], float),
        prior=np.ones(latents),
    )
    free = Constraints.none(latents)
    constraints = free._replace(allowed=free.allowed & ~is_root)
    scorer = Scorer.of(with_residual_prior(score))
    graph = sample_graphs(scorer, constraints, "auto", generator).best
    return sorted(random_order(graph, generator).tolist(), key=lambda node: not is_root[node])


def _maximise(
    unset: dict[int, _Moments], regressed: list[_Moments], order: list[int], total_rows: int
) -> np.ndarray:
    """The A that maximises the likelihood in `refine`. Only the withheld variables' rows move.

    With no `order`, each noise may depend on all others in the rows that set it.
    """
    latents, free = len(regressed), list(unset)
    # Steps in units of each row's standard error keep the problem well conditioned.
    information = [
        covariance * rows / covariance[node, node] for node, (covariance, rows) in unset.items()
    ]
    steps = np.linalg.inv(np.linalg.cholesky(np.stack(information)))
    # Each term is the variance of the last of some coordinates, given the others.
    terms = [(moments, [node]) for node, moments in unset.items()]
    terms += [(regressed[node], order[: place + 1]) for place, node in enumerate(order)]
    if not order:
        terms += [(regressed[node], [*np.delete(np.arange(latents), node), node]) for node in free]

    def change_at(parameters: np.ndarray) -> np.ndarray:
        change = np.eye(latents)
        change[free] += np.einsum("ki,kij->kj", parameters.reshape(len(free), latents), steps)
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
    origin = np.zeros(len(free) * latents)
    result = optimize.minimize(loss, origin, jac=True, method="L-BFGS-B", options=options)
    return change_at(result.x)
