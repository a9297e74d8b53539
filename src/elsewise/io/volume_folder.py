"""Many NIfTI files on one grid, as one array."""

import itertools
import math
from pathlib import Path

import numpy as np

from elsewise.data.affines import resized_affine
from elsewise.data.large_arrays import allocate
from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError, check_count, listing
from elsewise.io.image_files import resized
from elsewise.io.nifti_files import MAX_VALUES, Layout, is_nifti, read_layout, read_nifti
from elsewise.progress import progress_bar

# In voxels. Rounding in a header moves a grid far less, and a real misalignment far more.
_GRID_TOLERANCE = 0.1


def read_volumes(
    paths: list[Path], resize: int | tuple[int, ...] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The volumes and their affine. Every header is checked before any voxel is loaded."""
    layouts = _checked_layouts(paths)
    first = layouts[0]
    sides, channels = first.shape[:3], first.shape[3:]
    size = sides if resize is None else _checked_size(resize, math.prod(channels))
    dtype = np.result_type(*{layout.dtype for layout in layouts})
    volumes = allocate((len(paths), *size, *channels), dtype)
    with progress_bar("Reading volumes") as report:
        for position, path in enumerate(paths):
            voxels = read_nifti(path).astype(dtype, copy=False)
            _check_finite(path, voxels)
            volumes[position] = voxels if size == sides else _resized(voxels, size)
            report(position / len(paths))
    return volumes, resized_affine(first.affine, sides, size)


def _checked_layouts(paths: list[Path]) -> list[Layout]:
    if others := [path.name for path in paths if not is_nifti(path)]:
        volumes = [path.name for path in paths if is_nifti(path)]
        raise InputError(
            f"The table lists NIfTI files ({listing(volumes, 3)}) beside others "
            f"({listing(others, 3)}). List only NIfTI files, or export one 2-D slice a case as "
            "16-bit PNG or TIFF."
        )
    layouts: list[Layout] = []
    for path in paths:
        layouts.append(read_layout(path))
        _check_alike(paths[0], layouts[0], path, layouts[-1])
    unoriented = [
        path.name for path, layout in zip(paths, layouts, strict=True) if not layout.is_oriented
    ]
    if unoriented:
        message = (
            f"No orientation is stated in {listing(unoriented, 3)}, so the axes are taken to run "
            "to the left, front and top. If that is wrong, set the sform or qform."
        )
        warn(DataWarning(message))
    return layouts


def _check_alike(first_path: Path, first: Layout, path: Path, other: Layout) -> None:
    if first.shape[3:] != other.shape[3:]:
        raise InputError(
            f"{first_path.name} and {path.name} have {math.prod(first.shape[3:])} and "
            f"{math.prod(other.shape[3:])} channels. Give every file the same channels."
        )
    if difference := _grid_difference(first, other):
        raise InputError(
            f"{first_path.name} and {path.name} are not on one grid: {difference}. Register the "
            "scans to one template or, if they already line up, resample them to one grid with "
            "nibabel.processing.resample_from_to."
        )


def _grid_difference(first: Layout, other: Layout) -> str | None:
    if first.shape != other.shape:
        return f"they have {_times(first.shape[:3])} and {_times(other.shape[:3])} voxels"
    spacing, other_spacing = (np.linalg.norm(one.affine[:3, :3], axis=0) for one in (first, other))
    tolerance = _GRID_TOLERANCE * spacing.min()
    if (abs(spacing - other_spacing) * first.shape[:3]).max() > tolerance:
        return f"their voxels measure {_times(spacing)} and {_times(other_spacing)} mm"
    # No voxel moves further between two grids than the furthest corner does.
    corners = np.array(list(itertools.product(*((0, side - 1) for side in first.shape[:3]))))
    change = (other.affine - first.affine)[:3]
    turned = corners @ change[:, :3].T
    if (gap := np.linalg.norm(turned + change[:, 3], axis=1).max()) <= tolerance:
        return None
    if np.linalg.norm(turned, axis=1).max() > tolerance:
        return f"one is tilted against the other, which puts voxels up to {gap:.3g} mm apart"
    return f"their origins lie {gap:.3g} mm apart"


def _times(lengths: tuple[int, ...] | np.ndarray) -> str:
    return "×".join(f"{length:.5g}" for length in lengths)


def _check_finite(path: Path, voxels: np.ndarray) -> None:
    """A volume that is NaN throughout is a missing value."""
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all() and not np.isnan(voxels).all():
        raise InputError(
            f"{path.name} has voxels that are NaN or infinite. Fill them, with 0 where they lie "
            "outside a mask."
        )


def _checked_size(resize: int | tuple[int, ...], channels: int) -> tuple[int, ...]:
    sides = np.ravel(resize).tolist()
    if len(sides) not in (1, 3):
        raise InputError(f"For volumes, resize must be one side or three, not {resize!r}.")
    for side in sides:
        check_count(side, "resize")
    size = tuple(sides * 3 if len(sides) == 1 else sides)
    if math.prod(size) * channels > MAX_VALUES:
        raise InputError(
            f"resize asks for over {MAX_VALUES:,} values a volume. Use a smaller resize= "
            "(--resize)."
        )
    return size


def _resized(voxels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The filter for images is separable, so two passes of it cover three axes."""
    depth, height, width = size
    planes = voxels.astype(np.float32).reshape(*voxels.shape[:2], -1)
    partly = resized(planes, depth, height).reshape(depth * height, voxels.shape[2], -1)
    result = resized(partly, depth * height, width).reshape(*size, *voxels.shape[3:])
    return result if voxels.dtype.kind == "f" else np.rint(result)
