"""Second moments, without the conditions' means and without the error of measurement."""

import numpy as np
from scipy import linalg

from elsewise.stats.moments import centred


def distinct_rows(was_set: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct set of targets, each row's number among them, and their counts of rows."""
    _, firsts, conditions, counts = np.unique(
        np.packbits(was_set, axis=1),
        return_index=True,
        return_inverse=True,
        return_counts=True,
        axis=0,
    )
    return was_set[firsts], conditions.ravel(), counts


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


def denoised(z: np.ndarray, conditions: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Values with the means and covariance that the readings `z` would have without their `error`.

    This is moment reconstruction (Freedman et al. 2004).
    """
    left, spread = centred_by_condition(z, conditions)[0], np.where(z.std(0) > 0, z.std(0), 1)
    covariance = np.cov((left / spread).T) + 1e-9 * np.eye(len(spread))
    shares, directions = linalg.eigh(error / np.outer(spread, spread), covariance)
    shrink = directions * np.sqrt(1 - shares.clip(0, 0.9)) @ np.linalg.inv(directions)
    return z - left + left / spread @ shrink * spread
