"""Grids of images, and of slices through volumes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from elsewise.display.style import literal, panels


def middle_slices(volume: np.ndarray, place: float = 0.5) -> np.ndarray:
    """One image of three orthogonal slices: coronal and sagittal above, axial below.

    The names hold where the axes run to the right, front and top, as those of NIfTI files do once
    read. Neighbouring slices share an axis, and the space around them is zero. `place` moves all
    three from the middle, as a share of each side.
    """
    across, deep, tall = volume.shape[:3]
    x, y, z = (min(int(place * side), side - 1) for side in volume.shape[:3])
    image = np.zeros((tall + 1 + deep, across + 1 + deep, *volume.shape[3:]), volume.dtype)
    image[:tall, :across] = np.rot90(volume[:, y])
    image[:tall, -deep:] = np.rot90(volume[x])
    image[-deep:, :across] = np.rot90(volume[:, :, z])
    return image


def largest_change(difference: np.ndarray) -> np.ndarray:
    """Of each pixel's channels. A mean over them would hide a change of hue."""
    channels = np.atleast_3d(difference)
    return np.take_along_axis(channels, np.abs(channels).argmax(2)[..., None], 2)[..., 0]


def draw_images(
    rows: Sequence[tuple[str, np.ndarray]],
    titles: Sequence[str] = (),
    differences: Sequence[int] = (),
    volumes: bool = False,
    scale: tuple[float, float] | None = None,
) -> Figure:
    """Labelled rows of images on one scale. The rows in `differences` are signed: red is more.

    With `volumes`, each entry is a volume, and is shown by its `middle_slices`. `scale` has the
    values of black and white; by default, those that the images reach.
    """
    if volumes:
        rows = [(label, np.stack(list(map(middle_slices, entries)))) for label, entries in rows]
    width, height = (1.4, 1.35) if volumes else (0.95, 0.85)
    pictures = [images for position, (_, images) in enumerate(rows) if position not in differences]
    low = min(0, *(float(images.min()) for images in pictures))
    high = max(float(images.max()) for images in pictures)
    low, high = scale or (low, high)
    span = (high - low) or 1
    figure, axes = panels(len(rows), max(len(images) for _, images in rows), width, height)
    figure.set_size_inches(figure.get_size_inches() + [1.2, 0.3])
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for position, (label, images) in enumerate(rows):
        axes[position, 0].set_ylabel(literal(label), rotation=0, ha="right", va="center", size=9)
        for panel, image in zip(axes[position], images, strict=False):
            scaled = np.atleast_3d(image) / span
            if position in differences:
                panel.imshow(largest_change(scaled), cmap="RdBu_r", vmin=-0.5, vmax=0.5)
            else:
                shown = scaled[..., :3] if scaled.shape[2] in (3, 4) else scaled.mean(2)
                panel.imshow((shown - low / span).clip(0, 1), cmap="gray", vmin=0, vmax=1)
    for panel, title in zip(axes[0], titles, strict=False):
        panel.set_title(literal(title), size=9)
    return figure
