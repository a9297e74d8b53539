"""Redraw a handwritten glyph at another thickness, intensity, slant or position.

The steps are those of Morpho-MNIST (Castro et al. 2019): enlarge, move the stroke's
edge, shrink. The edge moves along a signed distance field, so thickness is continuous.
"""

import numpy as np
from scipy import ndimage

from elsewise.extras import require

ENLARGEMENT = 4


def enlarge(image: np.ndarray) -> np.ndarray:
    """The image at four times its size, as ink (true) and paper (false)."""
    transform = require("skimage.transform", "demo")
    large = transform.pyramid_expand(image.astype(float), upscale=ENLARGEMENT, order=3)
    return large >= (large.min() + large.max()) / 2


def stroke_intensity(image: np.ndarray) -> float:
    """The median of the pixels above half range."""
    pixels = image.astype(float)
    return float(np.median(pixels[pixels >= (pixels.min() + pixels.max()) / 2]))


class Handwriting:
    """One glyph's shape, which stays the same whatever it is drawn with."""

    def __init__(self, image: np.ndarray) -> None:
        ink = enlarge(image)
        inside = ndimage.distance_transform_edt(ink)
        outside = ndimage.distance_transform_edt(~ink)
        skeleton = require("skimage.morphology", "demo").skeletonize(ink)
        self.thickness = 2 * float(inside[skeleton].mean()) / ENLARGEMENT
        self.depth = np.where(ink, inside - 0.5, 0.5 - outside).astype(np.float32)

    def draw(
        self,
        thickness: float,
        intensity: float,
        slant: float | None = None,
        shift: float | None = None,
    ) -> np.ndarray:
        """An 8-bit image. `slant` (a shear) and `shift` (pixels) are to the right.

        Each replaces the glyph's own, so that it can be read off the image alone.
        """
        depth = self.depth
        if slant is not None or shift is not None:
            rows, columns = np.nonzero(depth > 0)
            shear = 0 if slant is None else slant + np.cov(rows, columns)[0, 1] / rows.var()
            centre = (
                columns.mean() if shift is None else (depth.shape[1] - 1) / 2 + shift * ENLARGEMENT
            )
            offset = [0, columns.mean() - centre - shear * rows.mean()]
            depth = ndimage.affine_transform(
                depth, np.array([[1, 0], [shear, 1]]), offset, order=1, mode="nearest"
            )
        growth = (thickness - self.thickness) * ENLARGEMENT / 2
        # However thin the pen, some ink has to stay for intensity to mean anything.
        ink = np.clip(depth + max(growth, 1 - depth.max()) + 0.5, 0, 1)
        blurred = ndimage.gaussian_filter(ink, 0.3 * ENLARGEMENT)
        small = ndimage.zoom(blurred, 1 / ENLARGEMENT, order=1, grid_mode=True, mode="nearest")
        scaled = small * intensity / stroke_intensity(small)
        return np.clip(np.rint(scaled), 0, 255).astype(np.uint8)
