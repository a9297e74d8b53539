"""Smooth columns, with which a linear regression can follow a curve."""

import numpy as np
from scipy import interpolate

CURVES = 8
_MAX_INTERACTING = 8


def curves(column: np.ndarray, count: int = CURVES) -> np.ndarray:
    """Cubic splines of unit variance, orthogonal to a straight line, smoothest first.

    A column with few distinct values has fewer than `count`.
    """
    if len(np.unique(column)) <= 2:
        return np.zeros((len(column), 0))
    shares = np.linspace(0, 1, count + 2)
    # Knots follow the rows, but not so closely that the tails go without.
    evenly_spaced = np.interp(shares, [0, 1], np.quantile(column, [0.002, 0.998]))
    knots = 0.7 * np.quantile(column, shares) + 0.3 * evenly_spaced
    knots[[0, -1]] = column.min(), column.max()
    knots = np.pad(np.unique(knots), 3, mode="edge")
    splines = interpolate.BSpline(knots, np.eye(len(knots) - 4), 3)
    basis, bending = splines(column), splines(np.linspace(knots[0], knots[-1], 200), nu=2)
    sizes, directions = np.linalg.eigh(basis.T @ basis / len(column))
    whiten = directions[:, sizes > 1e-6] / np.sqrt(sizes[sizes > 1e-6])
    line = np.linalg.qr(np.column_stack([np.ones(len(column)), column]))[0]
    _, _, by_overlap = np.linalg.svd(line.T @ basis @ whiten)
    # The first two directions span the line.
    whiten = whiten @ by_overlap[2:].T
    if not whiten.size:
        return np.zeros((len(column), 0))
    _, _, roughest_first = np.linalg.svd(bending @ whiten)
    return basis @ whiten @ roughest_first[::-1][:count].T


def curves_and_products(x: np.ndarray, count: int) -> np.ndarray:
    """`count` curves of each column and, where the columns are few, the product of each pair."""
    first, second = np.triu_indices(x.shape[1] if x.shape[1] <= _MAX_INTERACTING else 0, 1)
    return np.hstack([*(curves(column, count) for column in x.T), x[:, first] * x[:, second]])
