"""Second moments, without the conditions' means and without the error of measurement."""

import numpy as np
from scipy import linalg

from elsewise.stats.moments import centred


def centred_by_condition(y: np.ndarray, conditions: np.ndarray) -> tuple[np.ndarray, int]:
    """With the degrees of freedom left. Conditions of a row or two each are centred as one."""
    _, group, sizes = np.unique(conditions, return_inverse=True, return_counts=True)
    if len(y) - len(sizes) < max(len(y) / 2, y.shape[1] + 2):
        return y - y.mean(0), len(y) - 1
    return centred(y, group), len(y) - len(sizes)


def without_error(covariance: np.ndarray, error: np.ndarray) -> np.ndarray:
    """`covariance` − `error`, leaving a tenth at least in every direction."""
    variances = covariance.diagonal()
    regular = covariance + np.diag(1e-13 * (variances + variances.mean()) + 1e-100)
    shares, directions = linalg.eigh(error, regular)
    loadings = regular @ directions
    return covariance - loadings * shares.clip(0, 0.9) @ loadings.T
