"""Linear unmixing. Where a variable was set, its direction in x carries only the set value.

After projection, y = M z + noise, and the task is to find each row wⱼ of M⁻¹. In the rows that set
zⱼ to v, wⱼᵀy = v but for sensor noise. So once v is regressed out of y, wⱼ is the direction of
least variance, and the slope of wⱼᵀy on v gives its scale. It is identified if no second direction
is as quiet. With n rows, eigenvalues λ₀ < λₖ and eigenvectors uₖ, its covariance is

    Σₖ λ₀ λₖ / (λₖ − λ₀)² uₖ uₖᵀ / n

(Anderson 1963, Asymptotic theory for principal component analysis).
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from elsewise.errors import listing
from elsewise.latent.experiments import Experiments
from elsewise.latent.unmixing.encoder import Encoder
from elsewise.latent.unmixing.moments import centred_by_condition
from elsewise.latent.unmixing.projection import Projection
from elsewise.latent.unmixing.recovery import POOR_QUALITY, Recovery, poor_recovery
from elsewise.latent.unmixing.withheld import noise_direction, refine

_TOLERATED_LEAK = 0.05


@dataclass
class _Direction:
    """z = y @ vector + offset. `covariance` is the vector's, and `error` what set rows leave."""

    vector: np.ndarray
    offset: float
    covariance: np.ndarray
    error: float


def linear_recovery(
    experiments: Experiments, projection: Projection, generator: np.random.Generator
) -> Recovery:
    y, names, was_set = projection.y, experiments.names, experiments.was_set
    hidden, conditions, has_units = len(names), experiments.conditions(), experiments.varying()
    pinned: dict[int, _Direction] = {}
    noises: dict[int, np.ndarray] = {}
    obstacles: dict[int, str] = {}
    for node in range(hidden):
        found = _direction(experiments, projection, conditions, node, has_units[node])
        if isinstance(found, str):
            obstacles[node] = found
        elif isinstance(found, _Direction):
            pinned[node] = found
        else:
            noises[node] = found
    # With no spare sensor, only the set rows show the noise.
    noise = projection.noise
    if not noise and pinned:
        noise = min(found.error / (found.vector @ found.vector) for found in pinned.values())
    unmixing = np.zeros((hidden, hidden))
    covariances = np.zeros((hidden,) * 3)
    offset = np.zeros(hidden)
    misfit = np.zeros(hidden)
    for node, direction in pinned.items():
        unmixing[node], offset[node] = direction.vector, direction.offset
        covariances[node] = direction.covariance
        margin = 1 + 5 / was_set[:, node].sum() ** 0.5
        from_noise = noise * direction.vector @ direction.vector * margin
        misfit[node] = max(0, direction.error - from_noise)
    for node, vector in noises.items():
        unmixing[node] = vector
    _drop_repeated_directions(unmixing, y, names, obstacles)
    hides_confounding = _complete(unmixing, y, was_set, list(obstacles))
    is_noise = np.isin(np.arange(hidden), list(obstacles))
    if withheld := [node for node in noises if node not in obstacles]:
        refinements = refine(unmixing, y, was_set, conditions, withheld, is_noise, noise, generator)
        for node, refined in refinements.items():
            unmixing[node], covariances[node] = refined.vector, refined.covariance
            if refined.leaked_share > _TOLERATED_LEAK:
                unmixing[node], covariances[node], is_noise[node] = refined.noise, 0, True
                hides_confounding = True
                obstacles[node] = (
                    f"the rows that set {names[node]!r} barely tell it from its causes: "
                    "give the values it was set to, or set it together with other variables"
                )
    has_units &= ~is_noise
    # Without units, a variable is standardised, and rises with the sensor that shows it most.
    spread = (y @ unmixing.T).std(0)
    loadings = np.linalg.pinv(projection.basis).T @ np.linalg.inv(unmixing)
    sign = np.sign(loadings[np.abs(loadings).argmax(0), np.arange(hidden)])
    factor = np.where(has_units, 1.0, sign / spread)
    unmixing, misfit = unmixing * factor[:, None], misfit * factor**2
    mixing = np.linalg.inv(unmixing)
    leaks = mixing.T @ covariances @ mixing * factor[:, None, None] ** 2
    error = noise * unmixing @ unmixing.T
    missed = error.diagonal() + misfit + np.einsum("kij,ij->k", leaks, np.cov(unmixing @ y.T))
    quality = np.sqrt((1 - missed / (spread * factor) ** 2).clip(0))
    for node in np.flatnonzero((quality < POOR_QUALITY) & ~is_noise).tolist():
        obstacles[node] = poor_recovery(names[node], quality[node])
    matrix = projection.basis @ unmixing.T
    encoder = Encoder(experiments.kind, matrix, offset * has_units - projection.centre @ matrix)
    quality = np.where(is_noise, np.nan, quality)
    return Recovery(
        encoder=encoder,
        error=error,
        leaks=leaks,
        unexplained=misfit,
        quality=quality,
        has_units=has_units,
        is_noise=is_noise,
        is_encoded=np.ones(hidden, bool),
        obstacles=obstacles,
        hides_confounding=hides_confounding,
    )


def _direction(
    experiments: Experiments,
    projection: Projection,
    conditions: np.ndarray,
    node: int,
    varies: bool,
) -> _Direction | np.ndarray | str:
    """The variable's direction; its noise's, if values are withheld; or why neither shows."""
    y, name, needed = projection.y, experiments.names[node], len(experiments.names) + 3
    was_set, values = experiments.was_set[:, node], experiments.values[:, node]
    if was_set.sum() < needed:
        return (
            f"{name!r} is set in {was_set.sum()} rows: add an experiment that sets it, in "
            f"{needed} rows or more"
        )
    always = experiments.was_set[was_set].all(0) & (np.arange(y.shape[1]) != node)
    unclear = (
        f"the rows that set {name!r} do not single out its direction in x: add rows that set it "
        "to widely spread known values"
    )
    if always.any():
        partners = listing(np.array(experiments.names)[always])
        unclear = f"{name!r} is set only alongside {partners}: add an experiment that sets it alone"
    known = ~np.isnan(values)
    if known.sum() < needed:
        residual, degrees = centred_by_condition(y[was_set], conditions[was_set])
        quietest = np.linalg.svd(residual, compute_uv=False)[-1] ** 2 / degrees
        if always.any():
            return unclear
        if quietest > max(projection.floor, projection.noise * _chance(degrees)):
            vector = noise_direction(y, was_set, conditions)
            return unclear if vector is None else vector
        return _quietest(residual, degrees, projection) or unclear
    setting, centred = values[known] - values[known].mean(), y[known] - y[known].mean(0)
    response = setting @ centred / (setting @ setting) if varies else np.zeros(y.shape[1])
    degrees = known.sum() - (2 if varies else 1)
    found = _quietest(centred - np.outer(setting, response), degrees, projection)
    if found is None:
        return unclear
    if not varies:
        return found
    slope = found.vector @ response
    # The slope has to lie five standard errors from zero.
    if slope**2 * (setting @ setting) < 25 * max(found.error, projection.floor):
        return unclear
    offset = values[known].mean() - y[known].mean(0) @ found.vector / slope
    return _Direction(
        found.vector / slope, offset, found.covariance / slope**2, found.error / slope**2
    )


def _chance(degrees: int) -> float:
    """How far apart two equal eigenvalues can fall in a sample."""
    return float(np.exp(8 / degrees**0.5))


def _quietest(residual: np.ndarray, degrees: int, projection: Projection) -> _Direction | None:
    """The rank test: the direction of least variance, if it is the only one."""
    _, sizes, directions = np.linalg.svd(residual, full_matrices=False)
    least, others = sizes[-1] ** 2 / degrees, sizes[:-1] ** 2 / degrees
    if others[-1] <= max(projection.floor, max(least, projection.noise) * _chance(degrees)):
        return None
    variances = least * others / (others - least) ** 2 / (degrees - len(others))
    return _Direction(directions[-1], 0.0, directions[:-1].T * variances @ directions[:-1], least)


def _drop_repeated_directions(
    unmixing: np.ndarray, y: np.ndarray, names: list[str], obstacles: dict[int, str]
) -> None:
    while True:
        found = [node for node in range(len(names)) if node not in obstacles]
        if len(found) < 2:
            return
        sizes, directions = np.linalg.eigh(np.corrcoef(unmixing[found] @ y.T))
        if sizes[0] > 1e-12:
            return
        tied = np.array(found)[np.abs(directions[:, 0]) > 1e-4]
        for node in tied:
            obstacles[node] = (
                f"{names[node]!r} shares its direction in x with another of "
                f"{listing(np.array(names)[tied])}: check the targets, or add sensors"
            )


def _complete(unmixing: np.ndarray, y: np.ndarray, was_set: np.ndarray, unknown: list[int]) -> bool:
    """Fill in the unidentified rows with directions that no set value moves: their noises.

    Returns whether some experiment was too weak to serve as such an instrument.
    """
    if not unknown:
        return False
    whiten = np.linalg.inv(np.linalg.qr(y, mode="r")) * len(y) ** 0.5
    kept = ~was_set[:, unknown].any(1)
    moved, any_weak = [np.zeros(y.shape[1])], False
    for node in np.setdiff1d(np.arange(y.shape[1]), unknown):
        rows = kept if (kept & was_set[:, node]).any() else slice(None)
        centred, is_set = y[rows] - y[rows].mean(0), was_set[rows, node]
        value = centred @ unmixing[node]
        baseline = 0 if is_set.all() else value[~is_set].mean()
        push = np.where(is_set, value - baseline, 0)
        is_weak = np.mean(push[is_set] ** 2) < 0.1 * value.var()
        moved.append((value if is_weak else push) @ centred @ whiten)
        any_weak |= is_weak
    _, _, directions = linalg.svd([row / (np.linalg.norm(row) or 1) for row in moved])
    unmixing[unknown] = directions[-len(unknown) :] @ whiten.T
    return bool(any_weak)
