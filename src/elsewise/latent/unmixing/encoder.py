"""The map from an observation to estimates of the hidden variables."""

from dataclasses import dataclass

import numpy as np
import torch

from elsewise.data.kinds import Kind, Vector
from elsewise.data.rows import as_tensor
from elsewise.io.model_file import Saved
from elsewise.networks.encoders import ArrayEncoder
from elsewise.randomness import building_layers, torch_generator

ENCODER_WIDTH = 256
_CHUNK_VALUES = 2**22


@dataclass
class Encoder:
    """(network(x), or x itself) @ matrix + offset. A vector's network sees its `components`."""

    kind: Kind
    matrix: np.ndarray
    offset: np.ndarray
    network: ArrayEncoder | None = None
    components: np.ndarray | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        chunks = np.array_split(x, 1 + x.size // _CHUNK_VALUES)
        return np.concatenate(
            [self._features(chunk) @ self.matrix + self.offset for chunk in chunks]
        )

    def _features(self, x: np.ndarray) -> np.ndarray:
        if self.network is None:
            return x.reshape(len(x), len(self.matrix))
        if self.components is not None:
            x = x @ self.components
        device = next(self.network.parameters()).device
        with torch.no_grad():
            return self.network(as_tensor(x).to(device)).numpy(force=True)

    def to_saved(self) -> Saved:
        arrays = {"matrix": self.matrix, "offset": self.offset}
        if self.components is not None:
            arrays["components"] = self.components
        if self.network is not None:
            for key, value in self.network.state_dict().items():
                arrays[f"network/{key}"] = value.numpy(force=True)
        return Saved({"kind": self.kind.to_json()}, arrays)

    @classmethod
    def from_saved(cls, saved: Saved, device: torch.device) -> "Encoder":
        kind, arrays = Kind.from_json(saved.description["kind"]), saved.arrays
        matrix, components = arrays["matrix"], arrays.get("components")
        network = None
        if weights := saved.arrays_under("network"):
            inputs = kind if components is None else Vector(shape=components.shape[1:])
            with building_layers(torch_generator(0)):
                network = ArrayEncoder(inputs, len(matrix), ENCODER_WIDTH)
            network.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
            network.to(device)
        return cls(kind, matrix, arrays["offset"], network, components)
