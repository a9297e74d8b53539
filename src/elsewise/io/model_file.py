"""The one file format: safetensors, with a versioned JSON description."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from elsewise.errors import InputError
from elsewise.io.files import write_atomically

FORMAT_VERSION = 1


@dataclass
class Saved:
    """A fitted object as plain data. `description["type"]` says which class it is."""

    description: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def add_part(self, name: str, part: "Saved") -> None:
        self.description.setdefault("parts", {})[name] = part.description
        self.arrays |= {f"{name}/{key}": array for key, array in part.arrays.items()}

    def part(self, name: str) -> "Saved":
        return Saved(self.description["parts"][name], self.arrays_under(name))

    def arrays_under(self, name: str) -> dict[str, np.ndarray]:
        prefix = f"{name}/"
        return {
            key.removeprefix(prefix): array
            for key, array in self.arrays.items()
            if key.startswith(prefix)
        }


def write_saved(path: str | Path, saved: Saved) -> None:
    description = json.dumps({"format": FORMAT_VERSION, **saved.description}, allow_nan=False)
    arrays = {key: np.asarray(array, order="C") for key, array in saved.arrays.items()}
    write_atomically(Path(path), safetensors.numpy.save(arrays, {"elsewise": description}))


def read_saved(path: str | Path) -> Saved:
    if not Path(path).is_file():
        raise InputError(f"There is no model file {path}. Check the path.")
    try:
        with safetensors.safe_open(path, "np") as file:
            description = json.loads((file.metadata() or {})["elsewise"])
            version = int(description["format"])
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not an Elsewise model. Copy or save it again."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than this Elsewise reads "
            f"({FORMAT_VERSION}). Upgrade Elsewise."
        )
    return Saved(description, arrays)
