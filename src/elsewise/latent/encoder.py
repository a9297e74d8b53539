"""The map from an observation to estimates of the latent variables."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from elsewise.data.counts import library_sizes, log_normalised
from elsewise.data.kinds import Kind, Vector
from elsewise.data.rows import as_tensor
from elsewise.io.model_file import Saved
from elsewise.networks.encoders import ArrayEncoder
from elsewise.randomness import building_layers, random_subset, torch_generator

MAX_SENSORS = 2048
_LEAST_DETECTED = 0.005
_CHUNK_VALUES = 2**22


@dataclass
class Preprocessing:
    """From x to flat sensors.

    Attributes:
        depth: For counts, the library size that each row is scaled to before it is logged.
        genes: For counts, the features that are read.
        batches: The labels of the batches that were seen, as text.
        offsets: (batches, sensors) what each of those adds.
    """

    depth: float = 0.0
    genes: list[int] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)
    offsets: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def of_counts(cls, counts: Any, wanted: list[int]) -> "Preprocessing":
        """Of very many genes it reads the `wanted` ones, and those that vary most beyond chance."""
        some = counts[random_subset(counts.shape[0], 5000)]
        depth = float(np.median(library_sizes(counts)))
        scaled = np.expm1(log_normalised(some, depth))
        spread = (scaled.var(0) - scaled.mean(0) * np.mean(depth / library_sizes(some))) / (
            scaled.mean(0) + 1e-9
        )
        spread[(scaled > 0).mean(0) < _LEAST_DETECTED] = -np.inf
        spread[wanted] = np.inf
        ranked = np.argsort(-spread)[: min(MAX_SENSORS, (spread > -np.inf).sum())]
        return cls(depth, sorted(ranked.tolist()))

    def __call__(self, x: Any, batch: pd.Series | None = None) -> np.ndarray:
        sensors = log_normalised(x, self.depth, self.genes) if self.depth else x.reshape(len(x), -1)
        if batch is not None and self.batches:
            codes = pd.Index(self.batches).get_indexer(batch.astype(str))
            sensors = sensors if self.depth else sensors.astype(float)
            for code, offset in enumerate(self.offsets):
                sensors[codes == code] -= offset
        return sensors


@dataclass
class Encoder:
    """features @ matrix + offset, where the features are the sensors or the networks' outputs.

    With `components`, the sensors are first multiplied by those. A CNN sees the image itself.
    """

    kind: Kind
    matrix: np.ndarray
    offset: np.ndarray
    networks: list[ArrayEncoder] = field(default_factory=list)
    components: np.ndarray | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)

    def __call__(self, x: Any, batch: pd.Series | None = None) -> np.ndarray:
        size = max(1, _CHUNK_VALUES // self.kind.size)
        parts = [slice(start, start + size) for start in range(0, max(x.shape[0], 1), size)]
        features = (
            self._features(x[rows], None if batch is None else batch.iloc[rows]) for rows in parts
        )
        return np.concatenate([part @ self.matrix + self.offset for part in features])

    def followed_by(self, matrix: np.ndarray, offset: Any = 0.0) -> "Encoder":
        return replace(self, matrix=self.matrix @ matrix, offset=self.offset @ matrix + offset)

    def _features(self, x: Any, batch: pd.Series | None) -> np.ndarray:
        if self.components is not None:
            x = self.preprocessing(x, batch) @ self.components
        elif not self.networks:
            x = self.preprocessing(x, batch)
        if not self.networks:
            return x
        inputs = as_tensor(x).to(next(self.networks[0].parameters()).device)
        with torch.no_grad():
            return torch.cat([network(inputs) for network in self.networks], 1).numpy(force=True)

    def to_saved(self) -> Saved:
        arrays = {"matrix": self.matrix, "offset": self.offset}
        if self.components is not None:
            arrays["components"] = self.components
        for place, network in enumerate(self.networks):
            for key, value in network.state_dict().items():
                arrays[f"network{place or ''}/{key}"] = value.numpy(force=True)
        preprocessing = {
            key: value for key, value in vars(self.preprocessing).items() if key != "offsets"
        }
        arrays["batch_offsets"] = self.preprocessing.offsets
        return Saved({"kind": self.kind.to_json(), "reader": preprocessing}, arrays)

    @classmethod
    def from_saved(cls, saved: Saved, device: torch.device) -> "Encoder":
        kind, arrays = Kind.from_json(saved.description["kind"]), saved.arrays
        components, networks = arrays.get("components"), list[ArrayEncoder]()
        while weights := saved.arrays_under(f"network{len(networks) or ''}"):
            inputs = kind if components is None else Vector(shape=components.shape[1:])
            with building_layers(torch_generator(0)):
                network = ArrayEncoder(inputs, *weights["head.4.weight"].shape)
            network.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
            networks.append(network.to(device))
        preprocessing = Preprocessing(**saved.description.get("reader", {}))
        preprocessing.offsets = arrays.get("batch_offsets", preprocessing.offsets)
        return cls(kind, arrays["matrix"], arrays["offset"], networks, components, preprocessing)
