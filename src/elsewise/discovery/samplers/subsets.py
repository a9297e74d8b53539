"""Tables that are indexed by sets of variables, as bit masks."""

import numpy as np


def over_subsets(combine: np.ufunc, table: np.ndarray) -> np.ndarray:
    """For each set U along the last axis, `combine` of the entries of all subsets of U.

    This is the zeta transform. It takes k passes over 2^k entries, one pass for each bit.
    """
    result = table.copy()
    for bit in range(table.shape[-1].bit_length() - 1):
        halves = result.reshape(-1, 2, 1 << bit)
        without_bit, with_bit = halves[:, 0], halves[:, 1]
        combine(without_bit, with_bit, out=with_bit)
    return result
