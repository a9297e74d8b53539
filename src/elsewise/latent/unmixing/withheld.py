"""Unmixing variables whose set values are unknown, by the exact likelihood.

Setting a variable swells the variance of its noise's direction, which a generalised eigenvector
finds. The variable is that noise plus a blend of earlier ones: the blend that makes it independent
of them wherever it was set. Given an order, all blends profile out of the likelihood, which then
needs only two scatter matrices a variable.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from elsewise.discovery.constraints import Constraints
from elsewise.discovery.scores.local import GAUSSIAN, Score
from elsewise.discovery.samplers.sampling import sample_graphs
from elsewise.discovery.scores.building import with_residual_prior
from elsewise.discovery.samplers.search import random_order

_LEAST_SWELLING = 3.0


class Refined(NamedTuple):
    """Directions in y. `doubt` is the share of the variable's variance that may be misplaced."""

    vector: np.ndarray
    noise: np.ndarray
    covariance: np.ndarray
    doubt: float


def centred_by_condition(y: np.ndarray, conditions: np.ndarray) -> tuple[np.ndarray, int]:
    """With the degrees of freedom left. Conditions of a row or two each are centred as one."""
    _, group, sizes = np.unique(conditions, return_inverse=True, return_counts=True)
    if len(y) - len(sizes) < max(len(y) / 2, y.shape[1] + 2):
        return y - y.mean(0), len(y) - 1
    means = np.column_stack([np.bincount(group, column) / sizes for column in y.T])
    return y - means[group], len(y) - len(sizes)


def noise_direction(
    y: np.ndarray, was_set: np.ndarray, conditions: np.ndarray
) -> np.ndarray | None:
    """The one direction whose variance swells in the rows `was_set`, if there is one."""
    if (~was_set).sum() < y.shape[1] + 3:
        return None
    (left, left_degrees), (moved, degrees) = (
        centred_by_condition(y[rows], conditions[rows]) for rows in (~was_set, was_set)
    )
    whiten = np.linalg.inv(np.linalg.qr(moved / degrees**0.5, mode="r"))
    _, sizes, directions = np.linalg.svd(left @ whiten / left_degrees**0.5, full_matrices=False)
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
    """`start` has a noise's direction for each `withheld` variable, and the others' own."""
    start = start / (y @ start.T).std(0)[:, None]
    coordinates, hidden = y @ start.T, len(start)

    def moments(rows: np.ndarray) -> tuple[np.ndarray, int]:
        rows = rows if rows.sum() > hidden + 2 else np.ones_like(rows)
        centred, degrees = centred_by_condition(coordinates[rows], conditions[rows])
        return without_error(centred.T @ centred / degrees, noise * start @ start.T), int(
            rows.sum()
        )

    natural = {node: moments(~was_set[:, node]) for node in range(hidden)}
    # The rows in which each variable is a regression on earlier coordinates.
    regressed = [
        moments(was_set[:, node]) if node in withheld else natural[node] for node in range(hidden)
    ]
    order = _order(regressed, is_root, generator)
    change = _maximise({node: natural[node] for node in withheld}, regressed, order, len(y))
    directions, overall = change @ start, change @ np.cov(coordinates.T) @ change.T
    refined = {}
    for node in withheld:
        covariance, rows = change @ regressed[node][0] @ change.T, regressed[node][1]
        earlier, others = order[: order.index(node)], [other for other in order if other != node]
        precision = np.linalg.inv(covariance[np.ix_(earlier, earlier)])
        blend = precision @ covariance[earlier, node]
        spread = covariance[node, node] - blend @ covariance[earlier, node]
        vector = directions[node] - blend @ directions[earlier]
        # Where the blend is unclear so is the order, so the doubt counts later variables too.
        doubt = (
            spread
            / rows
            * np.trace(
                np.linalg.solve(covariance[np.ix_(others, others)], overall[np.ix_(others, others)])
            )
        )
        uncertainty = spread / rows * directions[earlier].T @ precision @ directions[earlier]
        refined[node] = Refined(vector, directions[node], uncertainty, doubt / (y @ vector).var())
    return refined


def without_error(covariance: np.ndarray, error: np.ndarray) -> np.ndarray:
    """`covariance` − `error`, leaving a tenth at least in every direction."""
    ridge = 1e-13 * np.diag(covariance.diagonal() + covariance.diagonal().mean()) + 1e-100 * np.eye(
        len(error)
    )
    shares, directions = linalg.eigh(error, covariance + ridge)
    loadings = (covariance + ridge) @ directions
    return covariance - loadings * shares.clip(0, 0.9) @ loadings.T


def _order(
    regressed: list[tuple[np.ndarray, int]], is_root: np.ndarray, generator: np.random.Generator
) -> list[int]:
    hidden = len(regressed)
    scatter = np.stack([own * count for own, count in regressed])
    rows = np.array([count for _, count in regressed], float)
    score = Score(
        GAUSSIAN,
        0.0,
        np.arange(hidden + 1),
        np.ones(hidden, np.int64),
        scatter,
        np.arange(hidden),
        rows,
        np.ones(hidden),
    )
    free = Constraints.none(hidden)
    graph = sample_graphs(
        with_residual_prior(score),
        free._replace(allowed=free.allowed & ~is_root),
        "auto",
        generator,
    ).best
    return sorted(random_order(graph, generator).tolist(), key=lambda node: not is_root[node])


def _maximise(
    natural: dict[int, tuple[np.ndarray, int]],
    regressed: list[tuple[np.ndarray, int]],
    order: list[int],
    total: int,
) -> np.ndarray:
    """The change of coordinates that maximises the likelihood; only `natural`'s rows move."""
    hidden, free = len(order), list(natural)
    # Steps in units of each row's standard error keep the problem well conditioned.
    steps = np.stack(
        [
            np.linalg.inv(np.linalg.cholesky(own * rows / own[node, node]))
            for node, (own, rows) in natural.items()
        ]
    )

    def moved(parameters: np.ndarray) -> np.ndarray:
        change = np.eye(hidden)
        change[free] += np.einsum("ki,kij->kj", parameters.reshape(len(free), hidden), steps)
        return change

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        change = moved(parameters)
        value, gradient = -total * np.linalg.slogdet(change)[1], -total * np.linalg.inv(change).T
        terms = [(own, rows, [node]) for node, (own, rows) in natural.items()]
        terms += [(*regressed[node], order[: place + 1]) for place, node in enumerate(order)]
        for covariance, rows, used in terms:
            product = change[used] @ covariance
            last = np.linalg.solve(product @ change[used].T, np.eye(len(used))[-1])
            value -= rows / 2 * np.log(abs(last[-1]))
            gradient[used] += rows / last[-1] * np.outer(last, last @ product)
        return value, np.einsum("kj,kij->ki", gradient[free], steps).ravel()

    options = {"maxiter": 100, "gtol": 0.02, "ftol": 0}
    return moved(
        optimize.minimize(
            loss, np.zeros(len(free) * hidden), jac=True, method="L-BFGS-B", options=options
        ).x
    )
