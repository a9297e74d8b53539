"""How a label map follows an edit, whatever the mechanism.

An edit carries some of an image along, and paints the rest anew. What it carries shows when a faint
dye is added to a label's pixels before the edit: the dye comes out where the label went, however
far. What it paints shows as the optical flow from the carried image to the edited one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from elsewise.extras import require
from elsewise.scm.edits import Edit

# Of the image's range: faint enough for the edit to be linear in it, and well above rounding.
_DYE = 0.01
# Where an edit lets less than this share of a dye through, labels stay as they were.
_LEAST_RESPONSE = 0.05
_FLOW_RADIUS = 4
_KEPT_FIT = 0.95
# Of a difference in edges. At 0.5, masks drift after the shadows of a moving light.
_UNEXPLAINED = 0.25


def followed(edit: Edit, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`mask` after the edit of its image. It costs one more edit for each label."""
    labels, low, span = np.unique(mask), float(image.min()), float(image.max()) - float(image.min())
    if len(labels) == 1 or not span:
        return mask
    planes = (image.astype(np.float32).reshape(*mask.shape, -1) - low) / span
    # Room is made for the dye, which a bound on the pixels would cut off.
    faded = low + span * (1 - _DYE) * planes

    def dyed(pattern: Any) -> np.ndarray:
        pixels = (faded + _DYE * span * pattern).astype(np.float32).reshape(1, *image.shape)
        return edit(pixels).reshape(planes.shape)

    after = dyed(0)
    response = (dyed(1) - after).mean(-1, keepdims=True) / (_DYE * span)
    lacking = np.maximum(_LEAST_RESPONSE - response, 0)

    def carried(pattern: np.ndarray) -> np.ndarray:
        shown = (dyed(pattern) - after) / (_DYE * span)
        return (shown + lacking * pattern) / (response + lacking)

    def moved(carry: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        sources = _sources(_edges(carry(planes)), _edges(after))
        result, best = mask.copy(), np.full(mask.shape, -np.inf)
        for label in labels:
            share = _sampled(carry(1.0 * (mask == label)[..., None]).mean(-1), sources)
            result[share > best] = label
            best = np.maximum(best, share)
        return result

    by_dye = moved(carried)
    if _explained(after, by_dye) >= _KEPT_FIT * _explained(planes, mask):
        return by_dye
    # A network may take the dye for a part of the shape. The labels then fit the image less well.
    return max(by_dye, moved(lambda pattern: pattern), key=partial(_explained, after))


def _explained(planes: np.ndarray, mask: np.ndarray) -> float:
    """The share of the image's variance that lies between the labels."""
    pixels = pd.DataFrame(planes.reshape(mask.size, -1))
    return pixels.groupby(mask.ravel()).transform("mean").var().sum() / (pixels.var().sum() + 1e-30)


def _sources(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each pixel of `after`, its place in `before`."""
    places = np.indices(after.shape)
    optical_flow = require("skimage.registration", "files").optical_flow_ilk
    flow = optical_flow(after, before, radius=_FLOW_RADIUS, num_warp=5, gaussian=True)
    still, moved = (
        ndimage.gaussian_filter((after - one) ** 2, _FLOW_RADIUS)
        for one in (before, _sampled(before, places + flow))
    )
    # Motion can explain a part of any change, so it counts only where it explains most.
    return places + flow * (moved < _UNEXPLAINED * still)


def _edges(planes: np.ndarray) -> np.ndarray:
    """Their strength against their surroundings, which a change of light or colour leaves alone."""
    channels = np.moveaxis(planes, -1, 0)
    squares = np.sum([ndimage.gaussian_gradient_magnitude(one, 1) ** 2 for one in channels], 0)
    around = ndimage.gaussian_filter(squares, _FLOW_RADIUS)
    return np.sqrt(squares / (around + 0.1 * around.mean() + 1e-30))


def _sampled(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(values, places, order=1, mode="nearest")
