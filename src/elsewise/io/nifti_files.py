"""One NIfTI file to a volume in RAS orientation, and back."""

import gzip
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from elsewise.data.affines import is_affine
from elsewise.errors import InputError
from elsewise.extras import require

MAX_VALUES = 50_000_000
MAX_CHANNELS = 8
_LONGEST_HEADER = 540
# By the header's code for metres and for microns. Any other unit counts as millimetres.
_MILLIMETRES = {1: 1000.0, 3: 0.001}


@dataclass(frozen=True)
class Layout:
    """What a file's header says of the volume that `read_nifti` gives.

    Attributes:
        shape: (D, H, W) or (D, H, W, C).
        dtype: The smallest that holds the values once they are scaled.
        affine: To millimetres.
        is_oriented: False if the file has no orientation, so that `affine` is a convention.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    affine: np.ndarray
    is_oriented: bool


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def fits_nifti(shape: tuple[int, ...]) -> bool:
    """Whether a file with a volume of this shape could be read again."""
    return math.prod(shape[3:]) <= MAX_CHANNELS and math.prod(shape) <= MAX_VALUES


def read_layout(path: Path) -> Layout:
    """Refuses whatever can be refused without loading the voxels."""
    orientations = require("nibabel.orientations", "files")
    with _opened(path) as (image, file):
        stored, header = image.dataobj, image.header
        _check_contents(path, stored.shape, stored.dtype)
        _check_length(path, file, stored.offset + math.prod(stored.shape) * stored.dtype.itemsize)
    if not is_affine(image.affine):
        raise InputError(f"{path.name} has an affine that places no 3-D grid. Repair its header.")
    turn = orientations.io_orientation(image.affine)
    affine = image.affine @ orientations.inv_ornt_aff(turn, stored.shape)
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
    sides = [stored.shape[axis] for axis in np.argsort(turn[:, 0])]
    dtype = stored.dtype.newbyteorder("=")
    # nibabel moves the scaling from the header to `dataobj`, with 1 and 0 where there is none.
    is_scaled = (stored.slope, stored.inter) != (1, 0)
    return Layout(
        shape=(*sides, *_channel_axes(stored.shape)),
        dtype=np.result_type(dtype, np.float32) if is_scaled else dtype,
        affine=affine,
        is_oriented=bool(header["sform_code"] or header["qform_code"]),
    )


def read_nifti(path: Path) -> np.ndarray:
    """Scaled, with axes that run as nearly as they can to the right, front and top."""
    orientations = require("nibabel.orientations", "files")
    with _opened(path) as (image, file):
        voxels = np.asarray(image.dataobj)
        # nibabel stops at the last voxel, and gzip tests its checksum only at the end.
        file.seek(0, os.SEEK_END)
    voxels = voxels.reshape(*voxels.shape[:3], *_channel_axes(voxels.shape))
    return orientations.apply_orientation(voxels, orientations.io_orientation(image.affine))


def write_nifti(stem: Path, voxels: np.ndarray, affine: np.ndarray) -> Path:
    """Unscaled, so that the values stay exact. Returns the path with its ending."""
    # NIfTI has no type for these two.
    dtype = {"bool": "uint8", "float16": "float32"}.get(voxels.dtype.name, voxels.dtype.name)
    image = require("nibabel", "files").Nifti1Image(voxels.astype(dtype), affine, dtype=dtype)
    # nibabel sets only the sform, and some programs look only at the qform.
    image.header.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    path = stem.with_name(f"{stem.name}.nii.gz")
    image.to_filename(path)
    return path


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The image and its open file. `nibabel.load` cannot find a name that ends in `.Nii`."""
    nibabel = require("nibabel", "files")
    damage = (OSError, EOFError, ValueError, OverflowError, zlib.error)
    header_damage = (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError)
    try:
        with gzip.open(path) if _is_compressed(path) else path.open("rb") as file:
            start = file.read(_LONGEST_HEADER)
            file.seek(0)
            if nibabel.Nifti2Header.may_contain_header(start):
                yield nibabel.Nifti2Image.from_stream(file), file
            elif nibabel.Nifti1Header.may_contain_header(start):
                yield nibabel.Nifti1Image.from_stream(file), file
            else:
                raise ValueError("it has no NIfTI header")
    except InputError:
        raise
    except (*damage, *header_damage) as error:
        raise InputError(
            f"{path} is corrupt, cut short or not a NIfTI file ({error}). Replace it."
        ) from error


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _channel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape[3:] if length > 1)


def _check_contents(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if len(shape) < 3 or min(shape) < 1:
        raise InputError(
            f"{path.name} has shape {shape}, so it is no volume. Save 2-D images as PNG or TIFF."
        )
    if len(_channel_axes(shape)) > 1 or math.prod(shape[3:]) > MAX_CHANNELS:
        raise InputError(
            f"{path.name} has shape {shape}, like a series of volumes; the limit is one axis of "
            f"{MAX_CHANNELS} channels. Keep one volume of it, or their mean."
        )
    if math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{path.name} has shape {shape}, which is over {MAX_VALUES:,} values. Shrink or crop "
            "it first."
        )
    if dtype.kind not in "iuf":
        raise InputError(
            f"{path.name} has complex or packed colour voxels. Save it as real numbers, with any "
            "channels along a fourth axis."
        )


def _check_length(path: Path, file: Any, needed: int) -> None:
    if _is_compressed(path):
        # A gzip file ends with its unpacked length, which spares unpacking a sound one twice.
        with path.open("rb") as packed:
            packed.seek(-4, os.SEEK_END)
            if int.from_bytes(packed.read(), "little") == needed:
                return
    if (length := file.seek(0, os.SEEK_END)) < needed:
        raise EOFError(f"it has {length:,} of {needed:,} bytes")
