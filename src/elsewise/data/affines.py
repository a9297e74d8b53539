"""The matrices that take a voxel's indices to its place in the world."""

import itertools
from typing import Any

import numpy as np

from elsewise.errors import InputError

# In voxels. Rounding in a header moves a grid far less, and a real misalignment far more.
_GRID_TOLERANCE = 0.1


def is_affine(matrix: np.ndarray) -> bool:
    return bool(
        matrix.shape == (4, 4)
        and matrix.dtype.kind in "iuf"
        and np.isfinite(matrix).all()
        and np.allclose(matrix[3], [0, 0, 0, 1])
        and np.linalg.matrix_rank(matrix[:3, :3].astype(float)) == 3
    )


def checked_affine(affine: Any) -> np.ndarray:
    if not is_affine(matrix := np.asarray(affine)):
        raise InputError(
            "affine must be an invertible 4×4 matrix whose last row is 0, 0, 0, 1, such as "
            "np.diag([2, 2, 2, 1]) for voxels of 2 mm."
        )
    return matrix.astype(np.float64)


def resized_affine(affine: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> np.ndarray:
    """For the same box, cut into `new` voxels a side in place of `old`."""
    steps = np.divide(old, new)
    to_old_indices = np.diag([*steps, 1.0])
    to_old_indices[:3, 3] = (steps - 1) / 2  # An index names a voxel's centre.
    return affine @ to_old_indices


def grid_difference(
    first: np.ndarray, other: np.ndarray, sides: tuple[int, ...], has_origin: bool
) -> str | None:
    """How two affines for these `sides` differ. A scanner's own coordinates have no set origin."""
    spacing, other_spacing = (np.linalg.norm(one[:3, :3], axis=0) for one in (first, other))
    tolerance = _GRID_TOLERANCE * spacing.min()
    if (abs(spacing - other_spacing) * sides).max() > tolerance:
        return f"their voxels measure {times(spacing)} and {times(other_spacing)} mm"
    # No voxel moves further between two grids than the furthest corner does.
    corners = np.array(list(itertools.product(*((0, side - 1) for side in sides))))
    change = (other - first)[:3]
    turned = corners @ change[:, :3].T
    if (gap := np.linalg.norm(turned + has_origin * change[:, 3], axis=1).max()) <= tolerance:
        return None
    if np.linalg.norm(turned, axis=1).max() > tolerance:
        return f"one is tilted against the other, which puts voxels up to {gap:.3g} mm apart"
    return f"their origins lie {gap:.3g} mm apart"


def times(lengths: tuple[int, ...] | np.ndarray) -> str:
    return "×".join(f"{length:.5g}" for length in lengths)
