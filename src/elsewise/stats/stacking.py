"""The blend of several predictors that does best on left-out rows (Breiman 1996)."""

import numpy as np
from scipy.optimize import nnls


def stacking_weights(errors: np.ndarray) -> np.ndarray:
    """The weights, none negative and with a sum of one, whose blend of the columns is smallest."""
    sizes, directions = np.linalg.eigh(errors.T @ errors + 1e-300)
    root = (directions * np.sqrt(sizes.clip(0) / sizes[-1])).T
    weights, _ = nnls(np.vstack([root, np.ones(len(root))]), np.eye(len(root) + 1)[-1])
    return weights / weights.sum()
