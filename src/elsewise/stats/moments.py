"""Means and scatter of NumPy columns."""

import numpy as np
from scipy import sparse


def centred(columns: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Less the mean of each row's group."""
    if not len(group):
        return columns
    members = sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))))
    return columns - (members @ columns / np.maximum(np.bincount(group), 1)[:, None])[group]


def scatter_matrix(columns: np.ndarray) -> np.ndarray:
    """The sums of squares and products about the mean."""
    deviations = centred(columns, np.zeros(len(columns), int))
    return deviations.T @ deviations


def noise_edge(columns: int, rows: int) -> float:
    """The largest variance that independent unit noises show in any direction.

    That is the upper edge of the law of Marchenko and Pastur.
    """
    return (1 + (columns / rows) ** 0.5) ** 2
