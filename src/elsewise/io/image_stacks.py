"""Many image or volume files as one array, which is mapped from a temporary file when large."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from elsewise.data.affines import grid_difference, resized_affine, times
from elsewise.data.kind_inference import array_kind
from elsewise.data.kinds import Mask, Picture, Volume
from elsewise.data.large_arrays import allocate
from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError, check_count, listing
from elsewise.io.dicom_files import is_dicom, read_dicom
from elsewise.io.image_files import MAX_PIXELS, Scan, read_image, resized
from elsewise.io.nifti_files import is_nifti, read_nifti
from elsewise.progress import progress_bar


class Stack(NamedTuple):
    """`first` is the first file, with its path, as it was before any resizing."""

    pixels: np.ndarray
    kind: Any
    affine: np.ndarray | None
    first: tuple[Path, Scan]


def read_stack(
    name: str,
    paths: list[Path],
    resize: int | tuple[int, ...] | None,
    declared: Any,
    beside: tuple[Path, Scan] | None,
) -> Stack:
    """The variable `name`. Volumes must be on the grid of any volume that they are `beside`."""
    as_labels = isinstance(declared, Mask) or declared == Mask.name
    first = _read(paths[0], as_labels)
    size = first.sides if resize is None else checked_size(resize, len(first.sides))
    if beside and beside[1].affine is not None and first.affine is not None:
        _check_grid(*beside, paths[0], first)
    stack = allocate((len(paths), *size, *first.pixels.shape[len(size) :]), first.pixels.dtype)
    is_mixed = has_colour = False
    padding, spacings, unoriented = {}, set(), []
    with progress_bar(f"Reading {name}") as report:
        for row, path in enumerate(paths):
            scan = _read(path, as_labels) if row else first
            _check_alike(paths[0], first, path, scan, needs_one_size=resize is None)
            pixels = resized(scan.pixels, *size, as_labels=as_labels)
            if scan.padding is not None:
                padding[row] = scan.padding
                is_padding = resized(scan.pixels == scan.padding, *size, as_labels=True)
                pixels = np.where(is_padding, pixels.dtype.type(scan.padding), pixels)
            is_mixed |= pixels.shape[len(size) :] != stack.shape[1 + len(size) :]
            has_colour = has_colour or _has_colour(pixels)
            shape = (*size, *[3] * has_colour) if is_mixed else pixels.shape
            dtype = np.result_type(stack.dtype, pixels.dtype)
            if (shape, dtype) != (stack.shape[1:], stack.dtype):
                earlier, stack = stack, allocate((len(paths), *shape), dtype)
                for done in range(row):
                    stack[done] = _in_shape(earlier[done], shape)
            stack[row] = _in_shape(pixels, shape)
            spacings.add(
                tuple(np.multiply(scan.spacing, scan.sides) / size) if scan.spacing else ()
            )
            unoriented += [path.name] * (scan.space == 0)
            report(row / len(paths))
    if unoriented:
        message = (
            f"No orientation is stated in {listing(unoriented, 3)}, so the axes are taken to run "
            "to the left, front and top. If that is wrong, set the sform or qform."
        )
        warn(DataWarning(message))
    # Each scanner has its own value for padding, and a variable has one.
    lowest = min(padding.values(), default=None)
    for row, value in padding.items():
        stack[row][stack[row] == value] = lowest
    affine = None if first.affine is None else resized_affine(first.affine, first.sides, size)
    kind = declared
    if not as_labels:
        kind = array_kind(name, stack, declared or (None if affine is None else Volume.name))
    if isinstance(kind, Picture):
        spacing = tuple(map(float, spacings.pop())) if len(spacings) == 1 else ()
        kind = replace(
            kind, padding=lowest, modality=first.modality, spacing=spacing, space=first.space
        )
    return Stack(stack, kind, affine, (paths[0], first))


def checked_size(resize: int | tuple[int, ...], axes: int) -> tuple[int, ...]:
    sides = np.ravel(resize).tolist()
    if len(sides) not in (1, axes):
        several = "(height, width)" if axes == 2 else "three, for volumes"
        raise InputError(f"resize must be one side or {several}, not {resize!r}.")
    for side in sides:
        check_count(side, "resize")
    if math.prod(size := tuple(sides * (axes // len(sides)))) > MAX_PIXELS:
        raise InputError(f"resize asks for over {MAX_PIXELS:,} pixels. Use a smaller resize=.")
    return size


def _read(path: Path, as_labels: bool) -> Scan:
    if is_nifti(path):
        return read_nifti(path)
    if path.is_dir() or is_dicom(path):
        return read_dicom(path)
    pixels = read_image(path, as_labels)
    if as_labels and _has_colour(pixels):
        raise InputError(f"The mask {path.name} is in colour. Save it as grey or with a palette.")
    return Scan(_in_shape(pixels, pixels.shape[:2]) if as_labels else pixels)


def _has_colour(pixels: np.ndarray) -> bool:
    return pixels.shape[2:] in ((3,), (4,)) and bool((pixels[..., 1:3] != pixels[..., :1]).any())


def _in_shape(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Grey, RGB or either with opacity, as grey or RGB. What is transparent lies on black."""
    if pixels.shape == shape:
        return pixels
    planes = np.atleast_3d(pixels)
    if planes.shape[2] in (2, 4):
        opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
        planes = planes[..., :-1] * (planes[..., -1:] / opaque)
        planes = (planes if opaque == 1 else np.rint(planes)).astype(pixels.dtype)
    return planes if len(shape) == 3 else planes[..., 0]


def _check_alike(
    first_path: Path, first: Scan, path: Path, other: Scan, needs_one_size: bool
) -> None:
    axes, one, two = len(first.sides), first.pixels, other.pixels
    channels = {math.prod(scan.pixels.shape[len(scan.sides) :]) for scan in (first, other)}
    # Where files state their units, a wider type holds the same values.
    has_units = axes == 3 or (first.modality and other.modality)
    remedy = None
    if axes != len(other.sides):
        remedy = "List only volumes, or export one 2-D slice a case as 16-bit PNG or TIFF."
    elif len(channels) > 1 and (axes == 3 or max(channels) > 4):
        remedy = "Give every file the same channels."
    elif axes == 3:
        _check_grid(first_path, first, path, other)
    elif needs_one_size and first.sides != other.sides:
        remedy = "Bring them to one size with resize= (--resize)."
    elif one.dtype != two.dtype and not has_units:
        remedy = "Convert them to one depth."
    if remedy:
        raise InputError(
            f"{first_path.name} is {one.shape} {one.dtype}, but {path.name} is {two.shape} "
            f"{two.dtype}. {remedy}"
        )


def _check_grid(first_path: Path, first: Scan, path: Path, other: Scan) -> None:
    assert first.affine is not None and other.affine is not None
    difference: str | None = f"they have {times(first.sides)} and {times(other.sides)} voxels"
    if first.sides == other.sides:
        has_origin = not (first.modality or other.modality)
        difference = grid_difference(first.affine, other.affine, first.sides, has_origin)
    if difference:
        raise InputError(
            f"{first_path.name} and {path.name} are not on one grid: {difference}. Register the "
            "scans to one template or, if they already line up, resample them to one grid with "
            "nibabel.processing.resample_from_to."
        )
