"""NPZ files of one array a variable. An entry `NAME.affine` marks NAME as a volume."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from elsewise.data.kinds import Kind, Volume
from elsewise.data.large_arrays import npz_entry
from elsewise.errors import InputError, listing
from elsewise.io.files import replacing

_KINDS = "elsewise.kinds"


def read_npz(
    path: Path,
) -> tuple[pd.DataFrame, dict[str, np.ndarray], dict[str, Any], np.ndarray | None]:
    """The scalar columns, the arrays, the kinds that the file states, and the affine."""
    with np.load(path, allow_pickle=False) as file:
        entries = {name: npz_entry(path, name) for name in file}
    saved = json.loads(str(entries.pop(_KINDS, "{}")))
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
    kinds = dict.fromkeys(volumes, Volume.name) | {
        name: Kind.from_json(saved[name]) for name in saved
    }
    # The identity stands for no affine, as in a Dataset.
    is_placed = affines and not np.array_equal(affines[0], np.eye(4))
    return frame, arrays, kinds, affines[0] if is_placed else None


def _entry(column: pd.Series) -> np.ndarray:
    """Objects would need pickle, so they are written as text."""
    array = np.array(column.tolist())
    return array.astype(str) if array.dtype == object else array


def write_npz(
    path: Path,
    frame: pd.DataFrame,
    arrays: Mapping[str, Any],
    volumes: list[str],
    affine: np.ndarray | None,
    kinds: Mapping[str, Any],
) -> None:
    entries: dict[str, Any] = {name: _entry(column) for name, column in frame.items()}
    entries |= {
        name: one.toarray() if sparse.issparse(one) else one for name, one in arrays.items()
    }
    entries |= {_KINDS: json.dumps(kinds)} if kinds else {}
    entries |= {f"{name}.affine": affine for name in volumes}
    with replacing(path) as file:
        np.savez_compressed(file, **entries)
