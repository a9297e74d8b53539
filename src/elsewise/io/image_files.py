"""One image file to an array and back, at its own depth."""

import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from elsewise.errors import InputError
from elsewise.extras import require

MAX_PIXELS = 50_000_000
_VOLUMES = (".dcm", ".dicom", ".nrrd", ".mha", ".mhd")
_NOT_DECODED = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
_CONVERTED_SPACES = ("SEPARATED", "YCBCR", "CIELAB")
_PNG_DEPTH_OFFSET = 24
_CONVERT = "Convert it to NIfTI, or export one 2-D slice a case as 16-bit PNG or TIFF."


def read_image(path: Path) -> np.ndarray:
    """(H, W) or (H, W, C), upright. Its size is checked before it is decoded."""
    if path.name.lower().endswith(_VOLUMES):
        raise InputError(f"{path.name} is DICOM or another volume format. {_CONVERT}")
    reader = _read_tiff if path.suffix.lower() in (".tif", ".tiff") else _read_with_pillow
    try:
        pixels, orientation = reader(path)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(path) from error
    except (
        OSError,
        ValueError,
        SyntaxError,
        RuntimeError,
        LookupError,
        struct.error,
        zlib.error,
    ) as error:
        raise InputError(f"{path} is corrupt or not an image ({error}). Replace it.") from error
    # EXIF orientations 1 to 8, as a transpose and two flips.
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::down, ::across]


def image_endings() -> tuple[str, ...]:
    formats = _formats()
    known = (ending for ending, form in Image.registered_extensions().items() if form in formats)
    return (*known, ".nii", ".nii.gz")


def write_image(stem: Path, pixels: np.ndarray) -> Path:
    """PNG where Pillow holds the depth, else TIFF. Returns the path with its ending."""
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    channels = pixels.shape[2:]
    if (pixels.dtype == np.uint8 and channels in ((), (2,), (3,), (4,))) or (
        pixels.dtype == np.uint16 and not channels
    ):
        path = stem.with_name(f"{stem.name}.png")
        Image.fromarray(pixels).save(path)
        return path
    path = stem.with_name(f"{stem.name}.tiff")
    photometric = "rgb" if channels in ((3,), (4,)) else "minisblack"
    planes = "contig" if channels else None
    require("tifffile", "files").imwrite(path, pixels, photometric=photometric, planarconfig=planes)
    return path


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    planes = np.moveaxis(np.atleast_3d(pixels), 2, 0).astype(np.float32)
    result = np.dstack(
        [
            np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))
            for plane in planes
        ]
    )
    result = result if pixels.dtype.kind == "f" else np.rint(result)
    return result.reshape(height, width, *pixels.shape[2:]).astype(pixels.dtype)


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} has over {MAX_PIXELS:,} pixels. Shrink or crop it first.")


def _formats() -> list[str]:
    """All that Pillow decodes itself. It hands the others to outside programs, or to nothing."""
    Image.init()
    return [form for form in Image.ID if form not in _NOT_DECODED]


def _read_with_pillow(path: Path) -> tuple[np.ndarray, int]:
    # Pillow warns of large images, which have our own limit, and of damaged metadata.
    with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_formats()) as image:
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(path)
        # A camera's MPO file has a preview as its second frame.
        if getattr(image, "n_frames", 1) > 1 and image.format not in ("MPO", "TIFF", "PSD"):
            raise InputError(f"{path.name} is an animation or a stack. {_CONVERT}")
        # Pillow would silently drop the low byte of 16-bit colour.
        if image.format == "PNG" and not image.mode.startswith("I"):
            content = path.read_bytes()
            if content[_PNG_DEPTH_OFFSET] == 16:
                return require("imagecodecs", "files").png_decode(content), _orientation(image)
        plain_mode = dict.fromkeys(["CMYK", "YCbCr", "LAB", "HSV", "RGBX"], "RGB") | {
            "1": "L",
            "PA": "RGBA",
            "P": "RGBA" if image.has_transparency_data else "RGB",
        }
        pixels = np.asarray(image.convert(plain_mode.get(image.mode, image.mode)))
        # It turns a TIFF upright itself.
        return pixels, 1 if image.format == "TIFF" else _orientation(image)


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        # The pixels are whole, and viewers show them as they are stored.
        return 1


def _read_tiff(path: Path) -> tuple[np.ndarray, int]:
    tifffile = require("tifffile", "files")
    try:
        opened = tifffile.TiffFile(path)
    except tifffile.TiffFileError as error:
        # Only its later versions make this a ValueError.
        raise ValueError(error) from error
    with opened as file:
        series = max(file.series, key=lambda one: one.size)
        page = series.keyframe
        others = (one for one in file.series if one is not series and not one.keyframe.is_reduced)
        is_stack = any(4 * one.keyframe.imagewidth > 3 * page.imagewidth for one in others)
        if is_stack or series.axes not in ("YX", "YXS", "SYX", "CYX"):
            raise InputError(
                f"{path.name} is a stack or volume of shape {series.shape}. {_CONVERT}"
            )
        if page.imagewidth * page.imagelength > MAX_PIXELS:
            raise _too_large(path)
        space = page.photometric.name
        is_raw = page.compression == 1 and page.bitspersample == 8 and series.axes == "YXS"
        if space == "YCBCR" and is_raw and not page.is_subsampled:
            # Pillow misreads this before version 12.
            image = Image.frombytes("YCbCr", series.shape[1::-1], series.asarray().tobytes())
            return np.asarray(image.convert("RGB")), int(page.tags.valueof("Orientation", 1))
        if space not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE"):
            if page.bitspersample == 8 and page.index == 0 and space in _CONVERTED_SPACES:
                return _read_with_pillow(path)
            raise InputError(
                f"{path.name} has {page.bitspersample}-bit {space} colour. Save it as RGB."
            )
        pixels = series.asarray()
        if space == "PALETTE":
            pixels = (page.colormap.T[pixels] >> 8).astype(np.uint8)
        elif space == "MINISWHITE" and pixels.dtype.kind == "u":
            pixels = pixels.dtype.type(2**page.bitspersample - 1) - pixels
        elif space == "MINISWHITE":
            pixels = 1 - pixels if pixels.dtype.kind == "f" else ~pixels
        orientation = int(page.tags.valueof("Orientation", 1))
        return pixels if series.axes.startswith("Y") else np.moveaxis(pixels, 0, 2), orientation
