"""What one variable's own experiment shows of its direction in y, in closed form."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, stats

from elsewise.errors import listing
from elsewise.latent.experiments import Experiments
from elsewise.latent.moments import centred_by_condition, without_error
from elsewise.latent.projection import Projection

_FALSE_ALARMS, _SAMPLING_SPREAD, _CLEAR_SHIFT = 1e-4, 3.5, 0.25


@dataclass
class Direction:
    """z = y @ vector + offset.

    Attributes:
        covariance: The uncertainty of `vector`.
        misfit: The variance by which z misses the variable, beyond sensor noise and that.
    """

    vector: np.ndarray
    offset: float
    covariance: np.ndarray
    misfit: float = 0.0

    @classmethod
    def exactly(cls, vector: np.ndarray, misfit: float = 0.0) -> "Direction":
        return cls(vector, 0.0, np.zeros((len(vector),) * 2), misfit)


def direction(
    projection: Projection, experiments: Experiments, node: int
) -> Direction | str | None:
    """The variable's direction, or why it has none. None if only its noise's direction shows."""
    y, name, size = projection.y, experiments.names[node], projection.y.shape[1]
    was_set, labels = experiments.was_set[:, node], experiments.labels[:, node]
    if node in projection.label_errors:
        return Direction.exactly(np.eye(size)[node], projection.label_errors[node])
    if node in experiments.anchors and not experiments.varying[node]:
        # The variable is what that sensor would read without its noise, which y shares.
        found = _regressed(y, labels, 0 * projection.noise)
        return Direction(found.vector, 0.0, found.covariance)
    if was_set.sum() < size + 3:
        return (
            f"{name!r} is set in {was_set.sum()} rows: add an experiment that sets it, in "
            f"{size + 3} rows or more"
        )
    always = experiments.was_set[was_set].all(0) & (np.arange(size) != node)
    partners = listing(np.array(experiments.names)[always])
    never_alone = f"{name!r} is set only alongside {partners}: add an experiment that sets it alone"
    if experiments.varying[node]:
        known = ~np.isnan(labels)
        if always.any() and _quiet_directions(y[known] - y[known].mean(0), projection)[0]:
            return never_alone
        return _regressed(y[known], labels[known], projection.noise)
    if always.any():
        return never_alone
    residual = centred_by_condition(y[was_set], experiments.conditions[was_set])[0]
    count, quietest = _quiet_directions(residual, projection)
    # The variable was set to one value, if that direction is not quiet elsewhere too.
    noise = quietest.vector @ projection.noise @ quietest.vector + projection.floor
    if count == 1 and (y[~was_set] @ quietest.vector).var() > 4 * noise:
        return quietest
    return None if noise_direction(y, was_set)[1] else no_effect(name)


def no_effect(name: str) -> str:
    return (
        f"the experiment on {name!r} has no detectable effect on x: check that it worked, or add "
        "rows or sensors"
    )


def noise_direction(y: np.ndarray, was_set: np.ndarray) -> tuple[np.ndarray, bool]:
    """The direction whose mean or variance differs most in the rows `was_set`, and if it does.

    For the mean that is C_unset⁻¹Δ. For the variance it solves C_set w = λ C_unset w.
    """
    size, unset, rows = y.shape[1], y[~was_set], y[was_set]
    if min(len(unset), len(rows)) < size + 3:
        return np.ones(size), False
    centre = unset.mean(0)
    unset -= centre
    scatter = unset.T @ unset / len(unset)
    root = linalg.cholesky(scatter + 1e-13 * np.trace(scatter) * np.eye(size))
    white = np.linalg.solve(root.T, (rows - centre).T).T
    shift, covariance = white.mean(0), np.atleast_2d(np.cov(white.T))
    variances, directions = np.linalg.eigh(covariance)
    # Twice the log likelihood that each change gains in a row, beyond what chance gives.
    mean_variance = 1 / len(rows) + 1 / len(unset)
    spread = shift @ covariance @ shift / max(shift @ shift, 1e-300)
    by_mean = shift @ shift - mean_variance * max(spread, 1) * stats.chi2.isf(_FALSE_ALARMS, size)
    edge = np.exp(_SAMPLING_SPREAD * ((size + 4) * mean_variance) ** 0.5)
    is_beyond = (variances > edge) | (variances < 1 / edge)
    by_variance = (variances - 1 - np.log(variances.clip(1e-300))) * is_beyond
    # A knockout also narrows the variable itself, which is not its noise, so a mean comes first.
    has_moved = by_mean > min(by_variance.max(), _CLEAR_SHIFT) and by_mean > (variances[-1] - 1) / 4
    found = shift if has_moved or not is_beyond.any() else directions[:, by_variance.argmax()]
    return np.linalg.solve(root, found), max(by_mean, by_variance.max()) > 0


def _regressed(y: np.ndarray, values: np.ndarray, noise: np.ndarray) -> Direction:
    """Least squares with errors in y (Fuller 1987), scaled to rise one for one with the values."""
    centred, setting = y - y.mean(0), values - values.mean()
    scatter, response = centred.T @ centred / len(y), setting @ centred / len(y)
    inverse = np.linalg.pinv(without_error(scatter, noise), 1e-15, hermitian=True)
    gain = setting.var() / max(response @ inverse @ response, 1e-6 * setting.var())
    vector = gain * inverse @ response
    error = (centred @ vector - setting).var() * len(y) / max(len(y) - y.shape[1] - 1, 1)
    by_noise = vector @ noise @ vector * (1 + 5 / len(y) ** 0.5)
    covariance = error * inverse @ scatter @ inverse / len(y)
    offset = values.mean() - y.mean(0) @ vector
    return Direction(vector, offset, covariance, max(0, error - by_noise))


def _quiet_directions(residual: np.ndarray, projection: Projection) -> tuple[int, Direction]:
    """How many directions hold nothing but sensor noise, and the quietest.

    With n rows, eigenvalues λ₀ < λₖ and eigenvectors uₖ, its covariance is
    Σₖ λ₀ λₖ / (λₖ − λ₀)² uₖ uₖᵀ / n (Anderson 1963, Asymptotic theory for principal components).
    """
    rows, size = residual.shape
    whiten = linalg.inv(linalg.cholesky(projection.noise + projection.floor * np.eye(size)))
    _, sizes, directions = np.linalg.svd(residual @ whiten / rows**0.5, full_matrices=False)
    least, others, directions = sizes[-1] ** 2, sizes[:-1] ** 2, directions @ whiten.T
    variances = least * others / (others - least + 1e-12) ** 2 / (rows - size)
    covariance = directions[:-1].T * variances @ directions[:-1]
    # Two equal eigenvalues can fall this far apart in a sample.
    count = int((sizes**2 <= np.exp(8 / rows**0.5)).sum())
    length = np.linalg.norm(directions[-1])
    return count, Direction(directions[-1] / length, 0.0, covariance / length**2)
