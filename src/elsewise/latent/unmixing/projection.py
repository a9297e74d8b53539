"""The few directions of x in which the latent variables show, and the sensor noise."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import FactorAnalysis
from sklearn.exceptions import ConvergenceWarning

from elsewise.errors import InputError
from elsewise.latent.unmixing.encoder import MAX_LINEAR_DIMENSIONS
from elsewise.latent.unmixing.experiments import Experiments, too_few_dimensions
from elsewise.stats.moments import noise_edge


@dataclass
class Projection:
    """y = (x − centre) @ basis, in which sensor noise has one variance in every direction.

    Attributes:
        floor: The variance that rounding alone can give.
        has_surplus: Whether x also varies, beyond noise, in directions that were dropped.
    """

    centre: np.ndarray
    basis: np.ndarray
    y: np.ndarray
    noise: float
    floor: float
    has_surplus: bool

    @classmethod
    def of(cls, experiments: Experiments) -> "Projection":
        latents, dtype = len(experiments.names), experiments.x.dtype
        if experiments.kind.size > MAX_LINEAR_DIMENSIONS:
            raise InputError(
                f"Linear mixing takes at most {MAX_LINEAR_DIMENSIONS} values a row, not "
                f"{experiments.kind.size}. Shrink x, or use mixing='neural'."
            )
        x = experiments.sensors.astype(float)
        centre, live = x.mean(0), np.ptp(x, axis=0) > 0
        sensors = int(live.sum())
        if sensors < latents:
            raise too_few_dimensions(sensors, experiments.names)
        # A QR factor keeps the precision that a covariance matrix would square away.
        root = np.linalg.qr((x - centre)[:, live], mode="r") / len(x) ** 0.5
        spread = np.linalg.norm(root, axis=0)
        precision = max(1e-11, np.finfo(dtype).eps if dtype.kind == "f" else 0)
        rounding = precision * np.hypot(spread, centre[live])
        strengths = np.linalg.svd(root / rounding, compute_uv=False)
        if (rank := int((strengths > 3).sum())) < latents:
            raise too_few_dimensions(rank, experiments.names)
        # Each sensor's noise is identified only with sensors to spare (Ledermann's bound).
        if rank > latents and (sensors - latents) ** 2 > 2 * (sensors + latents):
            scale = np.maximum(spread * _noise_shares(root / spread, latents) ** 0.5, rounding)
        elif rank == latents < sensors:
            scale = spread
        else:
            scale = np.ones(sensors)
        _, sizes, directions = np.linalg.svd(root / scale, full_matrices=False)
        basis = np.zeros((x.shape[1], latents))
        basis[live] = directions[:latents].T / scale[:, None]
        dropped = sizes[latents:] ** 2
        noise = float(dropped.sum() / max(1, sensors - latents))
        floor = float(9 * np.max((rounding / scale) ** 2))
        by_noise = 3 * noise * noise_edge(sensors, len(x))
        has_surplus = dropped.max(initial=0) > max(floor, by_noise)
        return cls(centre, basis, (x - centre) @ basis, noise, floor, has_surplus)


def _noise_shares(root: np.ndarray, factors: int) -> np.ndarray:
    """By factor analysis, each sensor's noise variance, where rootᵀ root is their correlation."""
    # These few rows have mean zero and the same correlations as all of x.
    rows = np.vstack([root, -root]) * len(root) ** 0.5
    # The usual start: what the other sensors leave unexplained of each. EM moves slowly, and from
    # a uniform start it stops with too little noise on the sensors that show most.
    correlation = root.T @ root + 1e-10 * np.eye(root.shape[1])
    start = 1 / np.linalg.inv(correlation).diagonal()
    analysis = FactorAnalysis(factors, noise_variance_init=start, max_iter=100, random_state=0)
    with warnings.catch_warnings():
        # The variances only weigh the sensors against each other, so rough ones will do.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return analysis.fit(rows).noise_variance_
