"""The signs that a wild bootstrap gives each row's error.

They follow from the row itself. So a question that is asked about the training rows can tell how
their sampling error goes with the fit's, although the model keeps nothing of them.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind

BLOCK = 64
"""How many signs a row gets at a time: the bits of one hash."""


def unit_keys(data: Dataset, kinds: Mapping[str, Kind], groups: str | None) -> np.ndarray:
    """A hash for each row. Only the rows of one group share one."""
    if groups is not None:
        labels = pd.Series(data[groups])
        return pd.util.hash_array(labels.to_numpy(float if labels.dtype.kind in "iuf" else object))
    names = sorted(name for name in data.names if name in kinds and not kinds[name].is_array)
    # In single precision, so that a row is the same after a trip through a text file.
    with np.errstate(over="ignore"):
        codes = [kinds[name].encode(name, data[name]).astype(np.float32) for name in names]
    frame = pd.DataFrame(dict(enumerate([np.zeros(len(data)), *codes])))
    hashes = pd.util.hash_pandas_object(frame, index=False)
    occurrence = hashes.groupby(hashes, sort=False).cumcount().to_numpy(np.uint64)
    return pd.util.hash_array(hashes.to_numpy() + occurrence)


def multipliers(keys: np.ndarray, block: int = 0) -> np.ndarray:
    """−1 or 1, of shape (rows, BLOCK)."""
    hashes = pd.util.hash_array(pd.util.hash_array(keys) + np.uint64(block)).astype("<u8")
    return 2 * np.unpackbits(hashes.view(np.uint8)).reshape(-1, BLOCK).astype(np.int8) - 1
