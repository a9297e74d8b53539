"""An uploaded file as an image that a model takes, with a warning for each change."""

import tempfile
from pathlib import Path

import numpy as np

from elsewise.data.kinds import Kind
from elsewise.diagnostics import DataWarning, ExtrapolationWarning, warn
from elsewise.errors import InputError
from elsewise.io.image_files import read_image, resized
from elsewise.randomness import random_subset

_LUMA = [0.299, 0.587, 0.114]
_COMPARED_IMAGES, _MIN_COMPARED, _COMPARED_SIDE = 300, 10, 32
# How many times as far from its nearest neighbour as the loneliest usual image.
_UNLIKE = 1.3


def uploaded(kind: Kind, file_name: str, content: bytes, usual: np.ndarray | None) -> np.ndarray:
    """`usual` are the images that are being explored, which stand for the training images."""

    def note(change: str) -> None:
        warn(DataWarning(f"{file_name} was {change}."))

    pixels = np.atleast_3d(_read(file_name, content))
    if pixels.dtype != kind.dtype:
        if pixels.dtype.kind != "u" or not np.isfinite(kind.high - kind.low):
            raise InputError(
                f"{file_name} has {pixels.dtype} pixels, but the model was fitted on "
                f"{kind.dtype}. Save it at the depth of the training images."
            )
        note(f"scaled to [{kind.low:g}, {kind.high:g}], like the training images")
        pixels = kind.low + pixels / np.iinfo(pixels.dtype).max * (kind.high - kind.low)
    pixels, wanted = pixels.astype(float), kind.channels_first_shape[0]
    if pixels.shape[2] != wanted:
        if pixels.shape[2] > 4 or wanted not in (1, 3):
            raise InputError(
                f"{file_name} has {pixels.shape[2]} channels; the model needs {wanted}."
            )
        if pixels.shape[2] in (2, 4):
            if pixels[..., -1].min() < pixels[..., -1].max():
                note("laid on a plain background, as it is partly transparent")
            pixels = _flattened(pixels, kind)
        if pixels.shape[2] != wanted:
            note(f"converted to {'grey' if wanted == 1 else 'RGB'}")
            pixels = pixels.repeat(3, 2) if wanted == 3 else (pixels @ _LUMA)[..., None]
    if pixels.shape[:2] != kind.shape[:2]:
        padded = _padded(pixels, *kind.shape[:2])
        is_other_shape = pixels.shape[0] * kind.shape[1] != pixels.shape[1] * kind.shape[0]
        padding = "padded to the model's shape, and " if is_other_shape else ""
        note(f"{padding}resized to {kind.shape[0]}×{kind.shape[1]}")
        pixels = resized(padded, *kind.shape[:2])
    pixels = pixels.reshape(kind.shape)
    if usual is None or len(usual) < _MIN_COMPARED:
        warn(DataWarning(f"The data has too few images to tell whether {file_name} is like them."))
    elif not (neighbours := _Neighbours(usual)).hold(pixels):
        if np.isfinite(kind.high - kind.low) and neighbours.hold(kind.high + kind.low - pixels):
            note("inverted, as light and dark are the other way round in the data's images")
            return kind.decode(kind.high + kind.low - pixels)
        message = f"{file_name} is unlike the data's images, so do not trust what is read from it."
        warn(ExtrapolationWarning(message))
    return kind.decode(pixels)


class _Neighbours:
    def __init__(self, images: np.ndarray) -> None:
        some = images[random_subset(len(images), _COMPARED_IMAGES)]
        self.points = np.stack([_small(image) for image in some if not np.isnan(image).any()])
        distances = [np.partition(self._distances(point), 1)[1] for point in self.points]
        self.reach = _UNLIKE * max(distances)

    def hold(self, image: np.ndarray) -> bool:
        """Whether it has a near neighbour, and about as much contrast as some image has."""
        point, contrasts = _small(image), self.points.std(1)
        return bool(
            self._distances(point).min() <= self.reach and point.std() >= contrasts.min() / 4
        )

    def _distances(self, point: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.points - point, axis=1)


def _small(image: np.ndarray) -> np.ndarray:
    stride = 1 + (max(image.shape[:2]) - 1) // _COMPARED_SIDE
    return image[::stride, ::stride].astype(float).ravel()


def _read(file_name: str, content: bytes) -> np.ndarray:
    ending = Path(file_name).suffix.lower()
    if ending not in (".png", ".jpg", ".jpeg", ".tif", ".tiff"):
        raise InputError(f"{file_name} is not a PNG, JPEG or TIFF file. Convert it to one.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"upload{ending}"
        path.write_bytes(content)
        try:
            return read_image(path)
        except InputError as error:
            message = str(error).replace(str(path), file_name).replace(path.name, file_name)
            raise InputError(message) from error


def _flattened(pixels: np.ndarray, kind: Kind) -> np.ndarray:
    """Dark ink goes on white, and light ink on black."""
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    low, high = (kind.low, kind.high) if np.isfinite(kind.high - kind.low) else (0, alpha.max())
    opacity = (alpha - low) / ((high - low) or 1)
    is_dark = (opacity * (colours - (low + high) / 2)).sum() < 0
    return opacity * colours + (1 - opacity) * (high if is_dark else low)


def _padded(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """To the proportions of `height` and `width`, with the colour of its border."""
    factor = max(pixels.shape[0] / height, pixels.shape[1] / width)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    # Shrunk first, so that a long thin strip cannot make a vast square.
    shrink = min(1, 4 / factor)
    pixels = resized(pixels, *(max(1, round(side * shrink)) for side in pixels.shape[:2]))
    sides = [
        max(round(one * factor * shrink), own)
        for one, own in zip((height, width), pixels.shape, strict=False)
    ]
    canvas = np.full((*sides, pixels.shape[2]), np.median(border, 0))
    top, left = ((side - own) // 2 for side, own in zip(sides, pixels.shape, strict=False))
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas
