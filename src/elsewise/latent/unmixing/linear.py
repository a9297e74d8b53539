"""Linear unmixing. Where a variable was set, its direction in x carries only the set value.

After projection, y = M z + noise, and the task is to find each row wⱼ of M⁻¹. In the rows that set
zⱼ to v, wⱼᵀy = v but for sensor noise. So once v is regressed out of y, wⱼ is the direction of
least variance, and the slope of wⱼᵀy on v gives its scale. It is identified if no second direction
is as quiet. With n rows, eigenvalues λ₀ < λₖ and eigenvectors uₖ, its covariance is

    Σₖ λ₀ λₖ / (λₖ − λ₀)² uₖ uₖᵀ / n

(Anderson 1963, Asymptotic theory for principal component analysis).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from elsewise.diagnostics import AssumptionWarning, warn
from elsewise.errors import listing
from elsewise.latent.unmixing.experiments import Experiments
from elsewise.latent.unmixing.moments import centred_by_condition, without_error
from elsewise.latent.unmixing.projection import Projection
from elsewise.latent.unmixing.recovery import POOR_QUALITY, Recovery, poor_recovery
from elsewise.latent.unmixing.unknown_values import Refined, noise_direction, refine

_TOLERATED_LEAK = 0.05
# Squared distances between an experiment and the other rows, in standard deviations.
_LEAST_SEPARATION, _FAINT = 0.25, 2.0
_LEAST_KEPT, _NOISY = 0.7, 0.1
# Single cells are read poorly one by one, but that error is of known size.
_POOR_QUALITY_IN_A_SCREEN = 0.5
_LEAST_SHARE_CUT, _ALIKE = 0.25, 0.9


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
    latents, conditions, has_units = len(names), experiments.conditions(), experiments.varying()
    pinned: dict[int, _Direction] = {}
    noises: dict[int, np.ndarray] = {}
    obstacles: dict[int, str] = {}
    for node in range(latents):
        found: _Direction | np.ndarray | str
        if node in experiments.anchors and not has_units[node]:
            found = _anchored(experiments.sensors[:, experiments.anchors[node]], projection)
        else:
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
        noise = min(one.error / (one.vector @ one.vector) for one in pinned.values())
    unmixing = np.zeros((latents, latents))
    covariances = np.zeros((latents,) * 3)
    offset = np.zeros(latents)
    misfit = np.zeros(latents)
    for node, direction in pinned.items():
        unmixing[node], offset[node] = direction.vector, direction.offset
        covariances[node] = direction.covariance
        margin = 1 + 5 / max(was_set[:, node].sum(), 1) ** 0.5
        from_noise = noise * direction.vector @ direction.vector * margin
        misfit[node] = max(0, direction.error - from_noise)
    for node, vector in noises.items():
        unmixing[node] = vector
    _drop_repeated_directions(unmixing, y, names, obstacles)
    _drop_alike_noises(noises, y[~was_set[:, list(noises)].any(1)], names, obstacles)
    hides_confounding = _complete(unmixing, y, was_set, list(obstacles))
    is_noise = np.isin(np.arange(latents), list(obstacles))
    if withheld := [node for node in noises if node not in obstacles]:
        refinements = refine(unmixing, y, was_set, conditions, withheld, is_noise, noise, generator)
        if _are_blunted(y, was_set, noises, refinements, noise):
            message = (
                "The variables' noises are not independent in x, so something else acts on several "
                "of them. Each is read along the direction in which its experiment moves x, which "
                "may hold traces of its causes, and no edge is sure."
            )
            warn(AssumptionWarning(message, [names[node] for node in withheld]))
            refinements, hides_confounding = {}, True
        are_hard = _are_hard(experiments.interventions, refinements, latents - len(pinned), latents)
        for node, refined in refinements.items():
            unmixing[node], covariances[node] = refined.vector, refined.covariance
            is_vague = refined.leaked_share > _TOLERATED_LEAK
            if is_vague or not are_hard:
                unmixing[node], covariances[node], is_noise[node] = refined.noise, 0, True
                hides_confounding = True
                obstacles[node] = _only_its_noise(names[node], is_vague)
    has_units &= ~is_noise
    # Without units, a variable is standardised, and rises with the sensor that shows it most.
    spread = (y @ unmixing.T).std(0)
    loadings = np.linalg.pinv(projection.basis).T @ np.linalg.inv(unmixing)
    sign = np.sign(loadings[np.abs(loadings).argmax(0), np.arange(latents)])
    factor = np.where(has_units, 1.0, sign / spread)
    unmixing, misfit = unmixing * factor[:, None], misfit * factor**2
    mixing = np.linalg.inv(unmixing)
    leaks = mixing.T @ covariances @ mixing * factor[:, None, None] ** 2
    error = noise * unmixing @ unmixing.T
    missed = error.diagonal() + misfit + np.einsum("kij,ij->k", leaks, np.cov(unmixing @ y.T))
    variances, is_screened = (spread * factor) ** 2, np.isin(np.arange(latents), list(noises))
    for node in noises:
        # A target is a small part of a large screen, so its own rows count as much as the rest.
        parts = [y[rows] @ unmixing[node] for rows in (was_set[:, node], ~was_set[:, node])]
        balanced = np.mean([part.var() for part in parts]) + np.var([part.mean() for part in parts])
        variances[node] = max(variances[node], balanced)
    quality = np.sqrt((1 - missed / variances).clip(0))
    least = np.where(is_screened, _POOR_QUALITY_IN_A_SCREEN, POOR_QUALITY)
    for node in np.flatnonzero((quality < least) & ~is_noise).tolist():
        obstacles[node] = poor_recovery(names[node], quality[node], has_units[node])
    matrix = projection.basis @ unmixing.T
    encoder = experiments.linear_encoder(matrix, projection.centre, offset * has_units)
    quality = np.where(is_noise, np.nan, quality)
    return Recovery(
        encoder=encoder,
        error=error,
        leaks=leaks,
        unexplained=misfit,
        quality=quality,
        has_units=has_units,
        is_noise=is_noise,
        is_encoded=np.ones(latents, bool),
        obstacles=obstacles,
        hides_confounding=hides_confounding,
    )


def no_effect(name: str) -> str:
    return (
        f"the experiment on {name!r} has no detectable effect on x: check that it worked, or add "
        "rows or sensors"
    )


def _only_its_noise(name: str, is_vague: bool) -> str:
    if is_vague:
        return (
            f"the rows that set {name!r} barely tell it from its causes: add such rows, name a "
            "sensor that reads it alone in anchors=, or give the values that it was set to"
        )
    return (
        f"the experiment on {name!r} may only have shifted or scaled its noise, so x shows that "
        "noise but not its edges: name a sensor that reads it alone in anchors=, or pass "
        "interventions='hard' if the experiment cuts it from its causes"
    )


def _are_blunted(
    y: np.ndarray,
    was_set: np.ndarray,
    starts: dict[int, np.ndarray],
    refinements: dict[int, Refined],
    noise: float,
) -> bool:
    """Whether the experiments show faintly, and making the noises independent dimmed one further.

    Blends then follow whatever else varies in x, and not the variables' causes.
    """
    separations, noise_shares = [], []
    for node, refined in refinements.items():
        rows, ways = was_set[:, node], np.column_stack([starts[node], refined.noise])
        variances = (y[~rows] @ ways).var(0)
        separations.append(((y[rows].mean(0) - y[~rows].mean(0)) @ ways) ** 2 / variances)
        noise_shares.append(noise * starts[node] @ starts[node] / variances[0])
    before, after = np.transpose(separations)
    is_faint = np.median(before) < _FAINT and np.median(noise_shares) > _NOISY
    return bool(is_faint and ((before > _LEAST_SEPARATION) & (after < _LEAST_KEPT * before)).any())


def _are_hard(wanted: str, refinements: dict[int, Refined], unknown: int, latents: int) -> bool:
    """A hard experiment on a variable without causes looks like a soft one.

    So it is taken as hard if enough of the others visibly cut their targets from their causes.
    """
    cuts = sum(refined.shows_cut for refined in refinements.values()) + latents - unknown
    return wanted == "hard" or (wanted == "auto" and cuts >= _LEAST_SHARE_CUT * latents)


def _anchored(sensor: np.ndarray, projection: Projection) -> _Direction:
    """The variable is what that sensor would read without its noise."""
    y = projection.y
    scatter, centred = y.T @ y / len(y), sensor - sensor.mean()
    vector = np.linalg.solve(scatter, y.T @ centred / len(y))
    signal = without_error(scatter, projection.noise * np.eye(len(scatter)))
    return _Direction(vector, 0.0, (centred - y @ vector).var() * np.linalg.inv(signal) / len(y), 0)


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
        if quietest <= max(projection.floor, projection.noise * _eigenvalue_spread(degrees)):
            # The variable was set to one value, if that direction is not quiet elsewhere too.
            found = _quietest(residual, degrees, projection)
            if found and (y @ found.vector)[~was_set].var() > 4 * max(quietest, projection.floor):
                return found
        vector = noise_direction(y, was_set)
        return no_effect(name) if vector is None else vector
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


def _eigenvalue_spread(degrees: int) -> float:
    """How far apart two equal eigenvalues can fall in a sample."""
    return float(np.exp(8 / degrees**0.5))


def _quietest(residual: np.ndarray, degrees: int, projection: Projection) -> _Direction | None:
    """The rank test: the direction of least variance, if it is the only one."""
    _, sizes, directions = np.linalg.svd(residual, full_matrices=False)
    least, others = sizes[-1] ** 2 / degrees, sizes[:-1] ** 2 / degrees
    if others[-1] <= max(
        projection.floor, max(least, projection.noise) * _eigenvalue_spread(degrees)
    ):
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


def _drop_alike_noises(
    noises: dict[int, np.ndarray], y: np.ndarray, names: list[str], obstacles: dict[int, str]
) -> None:
    """Different variables' noises are independent in the rows `y`, which set none of them."""
    if len(noises) < 2 or len(y) < 10:
        return
    is_alike = np.abs(np.corrcoef(np.stack(list(noises.values())) @ y.T)) > _ALIKE
    for node, row in zip(noises, is_alike, strict=True):
        if row.sum() > 1:
            obstacles[node] = alike_effects(names[other] for other in np.array(list(noises))[row])


def alike_effects(names: Iterable[str]) -> str:
    return (
        f"the experiments on {listing(names)} change x in the same way, so they cannot be told "
        "apart: give them one name, or add sensors that part them"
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
