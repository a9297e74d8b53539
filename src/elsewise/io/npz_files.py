"""NPZ files of one array a variable. An entry `NAME.affine` marks NAME as a volume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.large_arrays import npz_entry
from elsewise.errors import InputError, listing
from elsewise.io.files import replacing


def read_npz(
    path: Path,
) -> tuple[pd.DataFrame, dict[str, np.ndarray], list[str], np.ndarray | None]:
    """The scalar columns, the arrays, which of those are marked as volumes, and their affine."""
    with np.load(path, allow_pickle=False) as file:
        entries = {name: npz_entry(path, name) for name in file}
    volumes = [
        name
        for name, array in entries.items()
        if array.ndim > 3 and np.shape(entries.get(f"{name}.affine", ())) == (4, 4)
    ]
    affines = [entries.pop(f"{name}.affine") for name in volumes]
    if not all(np.array_equal(affine, affines[0]) for affine in affines[1:]):
        raise InputError(
            f"In {path.name}, the volumes {listing(volumes)} have different affines. Resample "
            "them to one grid."
        )
    lengths = {len(array) if array.ndim else None for array in entries.values()}
    if len(lengths) != 1 or None in lengths:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in entries.items())
        raise InputError(
            f"Each array in {path.name} needs one entry a row, but it holds: {shapes}."
        )
    columns = {name: array for name, array in entries.items() if array.ndim == 1}
    frame = pd.DataFrame(columns, index=pd.RangeIndex(lengths.pop()))
    arrays = {name: array for name, array in entries.items() if array.ndim > 1}
    return frame, arrays, volumes, affines[0] if affines else None


def write_npz(
    path: Path,
    frame: pd.DataFrame,
    arrays: Mapping[str, np.ndarray],
    volumes: list[str],
    affine: np.ndarray | None,
) -> None:
    entries: dict[str, Any] = {name: np.array(column.tolist()) for name, column in frame.items()}
    entries |= arrays
    entries |= {f"{name}.affine": affine for name in volumes}
    with replacing(path) as file:
        np.savez_compressed(file, **entries)
