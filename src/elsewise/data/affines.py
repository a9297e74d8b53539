"""The matrices that take a voxel's indices to its place in the world."""

from typing import Any

import numpy as np

from elsewise.errors import InputError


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
