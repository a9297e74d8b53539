"""A way to read the hidden variables off an observation, and how far it can be trusted."""

from dataclasses import dataclass, field

import numpy as np
import torch

from elsewise.data.kinds import Kind, Vector
from elsewise.io.model_file import Saved
from elsewise.mechanisms.base import as_tensor
from elsewise.networks.encoders import ArrayEncoder
from elsewise.randomness import seeded

ENCODER_WIDTH = 256


@dataclass
class Reader:
    """(network(x), or x itself) @ matrix + offset. A vector's network sees its `components`."""

    kind: Kind
    matrix: np.ndarray
    offset: np.ndarray
    network: ArrayEncoder | None = None
    components: np.ndarray | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        parts = []
        for chunk in np.array_split(x, 1 + x.size // 2**22):
            if self.network is not None:
                with torch.no_grad():
                    chunk = self.network(
                        as_tensor(chunk if self.components is None else chunk @ self.components)
                    ).numpy()
            parts.append(chunk.reshape(len(chunk), len(self.matrix)) @ self.matrix + self.offset)
        return np.concatenate(parts)

    def to_saved(self) -> Saved:
        arrays = {"matrix": self.matrix, "offset": self.offset}
        if self.components is not None:
            arrays["components"] = self.components
        if self.network is not None:
            arrays |= {
                f"network/{key}": value.numpy() for key, value in self.network.state_dict().items()
            }
        return Saved({"kind": self.kind.to_json()}, arrays)

    @classmethod
    def from_saved(cls, saved: Saved) -> "Reader":
        kind, arrays = Kind.from_json(saved.description["kind"]), saved.arrays
        reader = cls(kind, arrays["matrix"], arrays["offset"], components=arrays.get("components"))
        if weights := saved.arrays_under("network"):
            seen = kind if reader.components is None else Vector(shape=reader.components.shape[1:])
            with seeded(0):
                reader.network = ArrayEncoder(seen, len(reader.matrix), ENCODER_WIDTH)
            reader.network.load_state_dict(
                {key: torch.tensor(value) for key, value in weights.items()}
            )
        return reader


@dataclass
class Recovery:
    """The reading is (I + Δ) z + error. Variances are in the reading's units.

    Attributes:
        error: (d, d) the covariance of the error.
        leaks: (d, d, d) the covariance of each row of Δ.
        unexplained: (d,) error of unknown form, which may hold traces of other variables.
        quality: (d,) the estimated correlation between reading and truth.
        obstacles: By position, why a variable is unidentified and which experiment would help.
        is_noise: (d,) an unidentified variable that is read as its own noise, and so is a root.
        is_read: (d,) false where the reading is meaningless.
        hides_confounding: Whether dependence on an unidentified variable could go unseen.
    """

    reader: Reader
    error: np.ndarray
    leaks: np.ndarray
    unexplained: np.ndarray
    quality: np.ndarray
    has_units: np.ndarray
    is_noise: np.ndarray
    is_read: np.ndarray
    obstacles: dict[int, str] = field(default_factory=dict)
    hides_confounding: bool = False

    @property
    def identified(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.quality)), list(self.obstacles))


POOR_QUALITY = 0.8


def poor_recovery(name: str, quality: float) -> str:
    return (
        f"{name!r} is poorly recovered from x (correlation {quality:.2f}): add rows that set it, "
        "to widely spread known values"
    )
