"""An encoder of the latent variables, and how far it can be trusted."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from elsewise.latent.unmixing.encoder import Encoder

POOR_QUALITY = 0.8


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
        return self

    @property
    def identified(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.quality)), list(self.obstacles))


def poor_recovery(name: str, quality: float, has_values: bool = True) -> str:
    remedy = "rows that set it, to widely spread known values" if has_values else "sensors or reads"
    return f"{name!r} is poorly recovered from x (correlation {quality:.2f}): add {remedy}"
