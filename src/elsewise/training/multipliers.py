"""The signs that a wild bootstrap gives each row's error.

They follow from the row itself. So a question that is asked about the training rows can tell how
their sampling error goes with the fit's, although the model keeps nothing of them.
"""

import numpy as np
import pandas as pd

from elsewise.data.cases import Cases
from elsewise.errors import InputError

BLOCK = 64
"""How many signs a row gets at a time: the bits of one hash."""


def unit_keys(cases: Cases) -> np.ndarray:
    """A hash for each row. Only the rows of one group share one."""
    if cases.groups is not None:
        if (labels := pd.Series(cases.groups)).isna().any():
            raise InputError("The groups column has missing cells. Fill them.")
        return pd.util.hash_array(labels.to_numpy(float if labels.dtype.kind in "iuf" else object))
    names = sorted(name for name in cases.codes if not cases.kinds[name].is_array)
    # In single precision, so that a row is the same after a trip through a text file.
    with np.errstate(over="ignore"):
        codes = [cases.codes[name].astype(np.float32) for name in names]
    frame = pd.DataFrame(dict(enumerate([np.zeros(len(cases)), *codes])))
    hashes = pd.util.hash_pandas_object(frame, index=False)
    occurrence = hashes.groupby(hashes, sort=False).cumcount().to_numpy(np.uint64)
    return pd.util.hash_array(hashes.to_numpy() + occurrence)


def multipliers(keys: np.ndarray, block: int = 0) -> np.ndarray:
    """−1 or 1, of shape (rows, BLOCK)."""
    hashes = pd.util.hash_array(pd.util.hash_array(keys) + np.uint64(block)).astype("<u8")
    return 2 * np.unpackbits(hashes.view(np.uint8)).reshape(-1, BLOCK).astype(np.int8) - 1
