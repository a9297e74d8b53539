"""The few directions of x in which the hidden variables show, and the sensor noise."""

from dataclasses import dataclass

import numpy as np

from elsewise.errors import InputError
from elsewise.latent.experiments import Experiments, too_few_dimensions

MAX_LINEAR_DIMENSIONS = 2048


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
        hidden, dtype = len(experiments.names), experiments.x.dtype
        if experiments.x[0].size > MAX_LINEAR_DIMENSIONS:
            raise InputError(
                f"Linear mixing takes at most {MAX_LINEAR_DIMENSIONS} values a row, not "
                f"{experiments.x[0].size}. Shrink x, or use mixing='neural'."
            )
        x = experiments.x.reshape(len(experiments.x), -1).astype(float)
        centre, live = x.mean(0), np.ptp(x, axis=0) > 0
        sensors = int(live.sum())
        if sensors < hidden:
            raise too_few_dimensions(sensors, experiments.names)
        # A QR factor keeps the precision that a covariance matrix would square away.
        root = np.linalg.qr((x - centre)[:, live], mode="r") / len(x) ** 0.5
        spread = np.linalg.norm(root, axis=0)
        rounding = max(1e-11, np.finfo(dtype).eps if dtype.kind == "f" else 0) * np.hypot(
            spread, centre[live]
        )
        strengths = np.linalg.svd(root / rounding, compute_uv=False)
        if (rank := int((strengths > 3).sum())) < hidden:
            raise too_few_dimensions(rank, experiments.names)
        # Factor analysis gives each sensor its own noise, where there are sensors enough to tell.
        separate = rank > hidden and (sensors - hidden) ** 2 > 2 * (sensors + hidden)
        scale = spread if separate or rank == hidden < sensors else np.ones(sensors)
        for _ in range(8 if separate else 0):
            _, sizes, directions = np.linalg.svd(root / scale, full_matrices=False)
            left_over = (
                sizes[hidden:] ** 2
                @ directions[hidden:] ** 2
                / np.maximum(1 - (directions[:hidden] ** 2).sum(0), 0.02)
            )
            scale = np.maximum(scale * np.sqrt(left_over), rounding)
        _, sizes, directions = np.linalg.svd(root / scale, full_matrices=False)
        basis = np.zeros((x.shape[1], hidden))
        basis[live] = directions[:hidden].T / scale[:, None]
        dropped = sizes[hidden:] ** 2
        noise = float(dropped.sum() / max(1, sensors - hidden))
        floor = float(9 * np.max((rounding / scale) ** 2))
        chance = 3 * (1 + (sensors / len(x)) ** 0.5) ** 2
        return cls(
            centre,
            basis,
            (x - centre) @ basis,
            noise,
            floor,
            dropped.max(initial=0) > max(floor, chance * noise),
        )
