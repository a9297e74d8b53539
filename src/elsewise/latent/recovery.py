"""An encoder of the latent variables, and how far it can be trusted."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy import special, stats

from elsewise.latent.closed_form import Direction, direction, no_effect, noise_direction
from elsewise.latent.encoder import Encoder
from elsewise.latent.experiments import Experiments
from elsewise.latent.likelihood import Equations
from elsewise.latent.projection import Projection

POOR_QUALITY = 0.8
# Single cells are read poorly one by one, but that error is of known size.
_POOR_QUALITY_BY_NOISE = 0.5
# Shares of a variable's variance.
_TOLERATED_LEAK, _VISIBLE_CUT, _POOR_FIT, _NOISY = 0.1, 0.07, 0.2, 0.1
# The squared distance between an experiment and the other rows, in standard deviations.
_FAINT = 2.0
# Priors: that none, half or all of the experiments are soft; that a variable has no causes; and
# how far a hard experiment moves a noise's mean and its log spread.
_SOFT_SHARES, _SHARE_PRIORS, _ROOTS = np.array([0, 0.5, 1]), np.array([0.6, 0.25, 0.15]), 0.35
_USUAL_CHANGE = np.array([2.0, 0.5])


@dataclass
class Recovery:
    """The estimate is (I + Δ) z + error. Variances are in the estimate's units.

    Attributes:
        error: (d, d) the covariance of the error.
        leaks: (d, d, d) the covariance of each row of Δ.
        unexplained: (d,) error of unknown form, which may hold traces of other variables.
        quality: (d,) the estimated correlation between estimate and truth.
        has_units: (d,) whether its scale and sign are known.
        obstacles: By position, why a variable is unidentified and which experiment would help.
        is_noise: (d,) an unidentified variable that is encoded as its own noise, and so is a root.
        is_encoded: (d,) false where the estimate is meaningless.
        hides_confounding: Whether dependence on an unidentified variable could go unseen.
        is_blunt: Whether the model failed on faint experiments, so that each variable is only
            the direction in which its experiment moves x.
    """

    encoder: Encoder
    error: np.ndarray
    leaks: np.ndarray
    unexplained: np.ndarray
    quality: np.ndarray
    has_units: np.ndarray
    is_noise: np.ndarray
    is_encoded: np.ndarray
    obstacles: dict[int, str] = field(default_factory=dict)
    hides_confounding: bool = False
    is_blunt: bool = False

    @classmethod
    def of_nothing(cls, encoder: Encoder, latents: int) -> "Recovery":
        errors = (np.zeros((latents,) * axes) for axes in (2, 3, 1))
        flags = (np.zeros(latents, bool) for _ in range(3))
        parts: list[Any] = [*errors, np.full(latents, np.nan), *flags]
        return cls(encoder, *parts)

    def filled(self, part: "Recovery", places: list[int]) -> "Recovery":
        """Itself, with the variables at `places` taken from `part`."""
        for name, array in vars(part).items():
            if isinstance(array, np.ndarray):
                vars(self)[name][np.ix_(*[places] * array.ndim)] = array
        self.encoder.matrix[:, places] = part.encoder.matrix
        self.encoder.offset[places] = part.encoder.offset
        self.obstacles |= {places[node]: reason for node, reason in part.obstacles.items()}
        self.hides_confounding |= part.hides_confounding
        self.is_blunt = part.is_blunt
        return self

    @property
    def identified(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.quality)), list(self.obstacles))


def unmixed(projection: Projection, experiments: Experiments) -> Recovery:
    """Fit the model to y, and judge each variable's reading."""
    y, names, nodes = projection.y, experiments.names, np.arange(len(experiments.names))
    shown = {node: direction(projection, experiments, node) for node in nodes.tolist()}
    obstacles = {node: own for node, own in shown.items() if isinstance(own, str)}
    is_free, is_blunt = np.array([own is None for own in shown.values()]), False
    found = {node: own for node, own in shown.items() if isinstance(own, Direction)}
    if len(found) < len(nodes):
        found, further, is_blunt = _by_likelihood(projection, experiments, found, is_free)
        obstacles |= further
    unmixing, offset, covariances, misfit = (
        np.array([vars(found[node])[part.name] for node in shown]) for part in fields(Direction)
    )
    z, is_noise = y @ unmixing.T, np.isin(nodes, list(obstacles))
    variances, sizes = z.var(0), z.var(0)
    for node in np.flatnonzero(is_free).tolist():
        # A target is a small part of a large screen, so its own rows count as much as the rest.
        rows = experiments.was_set[:, node]
        own, rest = z[rows, node], z[~rows, node]
        balanced = (own.var() + rest.var()) / 2 + (own.mean() - rest.mean()) ** 2 / 4
        sizes[node] = max(sizes[node], balanced)
    error = unmixing @ projection.noise @ unmixing.T
    by_starts = projection.disagreement(unmixing) * np.where(experiments.has_labels, 0.5, 1.5)
    unexplained = (misfit + by_starts * variances) * ~is_noise
    of_unknown_form = (unexplained + _leaked(covariances, y)) / variances
    quality = np.sqrt((1 - error.diagonal() / sizes - of_unknown_form).clip(0))
    is_poor = quality < np.where(experiments.varying, POOR_QUALITY, _POOR_QUALITY_BY_NOISE)
    is_poor = (is_poor | (of_unknown_form > 1 - POOR_QUALITY**2)) & ~is_noise
    for node in np.flatnonzero(is_poor).tolist():
        obstacles[node] = _poor_recovery(names[node], quality[node], experiments.varying[node])

    has_units = experiments.varying & ~is_noise
    # Without units, a variable is standardised, and rises with the sensor that shows it most.
    sensors = experiments.sensors
    loadings = (z - z.mean(0)).T.astype(sensors.dtype) @ sensors / (sensors.std(0) + 1e-12)
    sign = np.sign(loadings[nodes, np.abs(loadings).argmax(1)])
    factor = np.where(has_units, 1.0, sign / z.std(0).clip(1e-300))
    unmixing = unmixing * factor[:, None]
    mixing, offset = np.linalg.pinv(unmixing), np.where(has_units, offset, -z.mean(0) * factor)
    return Recovery(
        encoder=projection.encoder.followed_by(unmixing.T, offset),
        error=error * np.outer(factor, factor),
        leaks=mixing.T @ covariances @ mixing * factor[:, None, None] ** 2,
        unexplained=unexplained * factor**2,
        quality=np.where(is_noise, np.nan, quality),
        has_units=has_units,
        is_noise=is_noise,
        is_encoded=is_free | ~is_poor,
        obstacles=obstacles,
        hides_confounding=bool((is_poor | is_noise & is_free).any()) or is_blunt,
        is_blunt=is_blunt,
    )


def _by_likelihood(
    projection: Projection,
    experiments: Experiments,
    pinned: dict[int, Direction],
    is_free: np.ndarray,
) -> tuple[dict[int, Direction], dict[int, str], bool]:
    """Every variable's direction, why a free one is only its noise, and `Recovery.is_blunt`."""
    y, noise, was_set = projection.y, projection.noise, experiments.was_set
    vectors = {node: own.vector for node, own in pinned.items()}
    free = np.flatnonzero(is_free).tolist()
    equations = Equations.fitted(y, noise, was_set, vectors, free)
    found = {node: Direction.exactly(row) for node, row in enumerate(equations.noises)} | pinned
    if not free:
        return found, {}, False
    z, leaked = y @ equations.variables.T, _leaked(equations.covariances, y)
    # Each half of the rows is read by a fit on the other. They are dealt by their distance from
    # the centre, so that their order cannot matter.
    is_odd, missed = stats.rankdata((stats.zscore(z) ** 2).sum(1), "ordinal") % 2 == 1, []
    cuts = [equations.cut]
    for rows in (is_odd, ~is_odd):
        half = Equations.fitted(y[rows], noise, was_set[rows], vectors, free, share=0.5)
        cuts.append(half.cut)
        missed.append(1 - stats.pearsonr(y[~rows] @ half.variables.T, z[~rows])[0] ** 2)
    # Half the rows fail far oftener than all do, so one failure counts for less than two.
    unstable = np.sqrt(np.prod(missed, 0).clip(0))
    doubt = equations.misfit(y, noise, was_set) + (unstable - leaked / z.var(0)).clip(0)
    if projection.has_surplus and doubt[free].max() > _POOR_FIT:
        shifts = {node: noise_direction(y, was_set[:, node])[0] for node in free}
        if _are_faint(projection, was_set, shifts):
            return found | {node: Direction.exactly(own) for node, own in shifts.items()}, {}, True

    noises = y @ equations.noises.T
    moves = np.average(noises, 0, was_set + 1e-9) - np.average(noises, 0, ~was_set + 1e-9)
    # A change of spread alone fixes a direction only to second order, which can mimic a cut.
    cut = np.where(np.abs(moves) > 0.5, equations.cut, np.min(cuts, 0) / 2)
    is_cut = is_free & (cut > np.maximum(_VISIBLE_CUT, doubt / 2))
    is_soft = _are_soft(noises, experiments, is_free & ~is_cut, is_cut)
    obstacles, held_out = {}, projection.held_out
    for node in free:
        name, own_noise = experiments.names[node], noises[held_out, node, None]
        # A wrong blend can swell the variable's variance, and must not hide behind that.
        size = min(z[:, node].var(), 8 * max(z[was_set[:, node], node].var(), 1))
        if not noise_direction(own_noise, was_set[held_out, node])[1]:
            obstacles[node] = no_effect(name)
        elif (is_vague := leaked[node] > _TOLERATED_LEAK * size) or is_soft[node]:
            obstacles[node] = _only_its_noise(name, is_vague)
        else:
            misfit = doubt[node] * z[:, node].var()
            found[node] = Direction(
                equations.variables[node], 0, equations.covariances[node], misfit
            )
    return found, obstacles, False


def _leaked(covariances: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The variance that each reading gets from the uncertainty of its direction."""
    return np.einsum("kij,ij->k", covariances, np.atleast_2d(np.cov(y.T))) / 2


def _are_faint(projection: Projection, was_set: np.ndarray, shifts: dict[int, np.ndarray]) -> bool:
    """Whether most experiments move x little, along directions that hold much sensor noise."""
    separations, noise_shares = [], []
    for node, vector in shifts.items():
        own, rest = (projection.y[rows] @ vector for rows in (was_set[:, node], ~was_set[:, node]))
        separations.append((own.mean() - rest.mean()) ** 2 / rest.var())
        noise_shares.append(vector @ projection.noise @ vector / rest.var())
    return bool(np.median(separations) < _FAINT and np.median(noise_shares) > _NOISY)


def _are_soft(
    noises: np.ndarray, experiments: Experiments, is_open: np.ndarray, is_cut: np.ndarray
) -> np.ndarray:
    """Whether each variable's experiment may well have left it tied to its causes.

    One that `is_open` shows no cut, so it is soft or its target has no causes. Two things weigh
    between those: how many of the others cut, and that a hard one has no reason to keep the
    noise's mean or spread.
    """
    cuts = is_cut.sum() + experiments.varying.sum()
    if experiments.interventions == "soft":
        return is_open | is_cut
    if experiments.interventions == "hard" or not cuts:
        return is_open & (experiments.interventions != "hard")
    odds = np.zeros(len(is_cut))
    for node in np.flatnonzero(is_open):
        rows = experiments.was_set[:, node]
        own, usual = noises[rows, node], noises[~rows, node]
        change = [(own.mean() - usual.mean()) / usual.std(), np.log(own.std() / usual.std())]
        variances = np.array([1, (stats.kurtosis(usual) + 2) / 4]) * (1 / len(own) + 1 / len(usual))
        kept = stats.norm.pdf(change, 0, variances**0.5 + 0.01)
        # A soft experiment keeps the mean, the spread or neither, with equal odds.
        odds[node] = (1 + np.sum(kept * _USUAL_CHANGE / stats.norm.pdf(0))) / 3
    if_soft = _SOFT_SHARES[:, None] * odds[is_open]
    either = if_soft + (1 - _SOFT_SHARES[:, None]) * _ROOTS
    evidence = special.xlogy(cuts, 1 - _SOFT_SHARES) + np.log(either).sum(1)
    odds[is_open] = special.softmax(np.log(_SHARE_PRIORS) + evidence) @ (if_soft / either)
    return odds > 1 / 3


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


def _poor_recovery(name: str, quality: float, has_values: bool) -> str:
    remedy = "rows that set it, to widely spread known values" if has_values else "sensors or rows"
    return f"{name!r} is poorly recovered from x (correlation {quality:.2f}): add {remedy}"
