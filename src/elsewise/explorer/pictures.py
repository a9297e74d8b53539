"""Arrays as something that a browser can show, and uploaded files as arrays."""

import base64
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from elsewise.data.kinds import Kind, Volume
from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError
from elsewise.io.image_files import read_image, resized
from elsewise.rendering.images import middle_slices

_THUMBNAIL_SIDE = 96
_LUMA = [0.299, 0.587, 0.114]


def shown(kind: Kind, factual: np.ndarray, counterfactual: np.ndarray) -> dict[str, Any]:
    """Vectors as lists. Images and volumes as PNG data URLs, on the scale of the factual one."""
    difference = counterfactual.astype(float) - factual
    parts = {"factual": factual, "counterfactual": counterfactual, "difference": difference}
    if not kind.spatial_axes:
        return {label: values.tolist() for label, values in parts.items()}
    low, high = _scale(kind, factual)
    channels = np.atleast_3d(_flat(kind, difference))
    # A mean over channels would hide a change of hue.
    largest = np.take_along_axis(channels, np.abs(channels).argmax(2)[..., None], 2)[..., 0]
    signed = colormaps["RdBu_r"](0.5 + largest / (high - low), bytes=True)
    return {
        "factual": _data_url(_picture(_flat(kind, factual), low, high)),
        "counterfactual": _data_url(_picture(_flat(kind, counterfactual), low, high)),
        "difference": _data_url(Image.fromarray(signed[..., :3])),
        "difference_scale": (high - low) / 2,
    }


def thumbnail(kind: Kind, pixels: np.ndarray) -> str:
    pixels = np.nan_to_num(pixels)
    picture = _picture(_flat(kind, pixels), *_scale(kind, pixels))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return _data_url(picture)


def uploaded(kind: Kind, file_name: str, content: bytes) -> np.ndarray:
    """The file as an image of `kind`, with a warning for each change that this takes."""
    ending = Path(file_name).suffix.lower()
    if ending not in (".png", ".jpg", ".jpeg", ".tif", ".tiff"):
        raise InputError(f"{file_name} is not a PNG, JPEG or TIFF file. Convert it to one.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"upload{ending}"
        path.write_bytes(content)
        try:
            pixels = read_image(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), file_name)) from error
    if pixels.dtype != kind.dtype:
        if pixels.dtype.kind != "u" or (kind.low, kind.high) != (0, 1):
            raise InputError(
                f"{file_name} has {pixels.dtype} pixels, but the model was fitted on "
                f"{kind.dtype}. Save it at the depth of the training images."
            )
        warn(DataWarning(f"{file_name} was scaled to [0, 1], like the training images."))
        pixels = pixels / np.iinfo(pixels.dtype).max
    if pixels.shape[:2] != kind.shape[:2]:
        warn(DataWarning(f"{file_name} was resized to {kind.shape[0]}×{kind.shape[1]}."))
        pixels = resized(pixels, *kind.shape[:2])
    return kind.decode(_with_channels(kind, file_name, np.atleast_3d(pixels)).reshape(kind.shape))


def _with_channels(kind: Kind, file_name: str, pixels: np.ndarray) -> np.ndarray:
    channels, wanted = pixels.shape[2], kind.channels_first_shape[0]
    if channels == wanted:
        return pixels
    if channels > 4 or wanted not in (1, 3):
        raise InputError(f"{file_name} has {channels} channels, but the model needs {wanted}.")
    warn(DataWarning(f"{file_name} was converted to {'grey' if wanted == 1 else 'RGB'}."))
    colours = pixels[..., :3] if channels >= 3 else pixels[..., :1].repeat(3, 2)
    return colours if wanted == 3 else colours @ _LUMA


def _flat(kind: Kind, pixels: np.ndarray) -> np.ndarray:
    return middle_slices(pixels) if isinstance(kind, Volume) else pixels


def _scale(kind: Kind, pixels: np.ndarray) -> tuple[float, float]:
    """16-bit and unbounded images seldom fill their range, so each takes its own."""
    if kind.high - kind.low <= 255:
        return kind.low, kind.high
    low, high = float(pixels.min()), float(pixels.max())
    return low, high if high > low else low + 1


def _picture(pixels: np.ndarray, low: float, high: float) -> Image.Image:
    scaled = (np.atleast_3d(pixels).astype(float) - low) / (high - low)
    visible = scaled[..., :3] if scaled.shape[2] in (3, 4) else scaled.mean(2)
    return Image.fromarray(np.rint(255 * visible.clip(0, 1)).astype(np.uint8))


def _data_url(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "png", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
