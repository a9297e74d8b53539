"""How a label map follows an edit, whatever the mechanism.

An edit carries some of an image along, and paints the rest anew. What it carries shows when a faint
dye is added to a label's pixels before the edit: the dye comes out where the label went, however
far. What it paints shows as the optical flow from the carried image to the edited one.
"""

import numpy as np
from scipy import ndimage

from elsewise.extras import require
from elsewise.scm.edits import Edit

# Of the image's range: faint enough for the edit to be linear in it, and well above rounding.
_DYE = 0.01
# Where an edit lets less than this share of a dye through, labels stay as they were.
_LEAST_RESPONSE = 0.05
_FLOW_RADIUS = 4


def followed(edit: Edit, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`mask` after the edit of its image. It costs one more edit for each label."""
    labels, low, span = np.unique(mask), float(image.min()), float(image.max()) - float(image.min())
    if len(labels) == 1 or not span:
        return mask
    # Room is made for the dye, which a bound on the pixels would cut off.
    faded = low + (1 - _DYE) * (image - low).astype(np.float32)
    channels = (..., *[None] * (image.ndim - mask.ndim))

    def grey(pixels: np.ndarray) -> np.ndarray:
        return pixels.reshape(*mask.shape, -1).mean(-1)

    def dyed(pattern: np.ndarray) -> np.ndarray:
        return grey(edit((faded + _DYE * span * pattern[channels]).astype(np.float32)[None])[0])

    after = dyed(np.zeros(mask.shape))
    response = (dyed(np.ones(mask.shape)) - after) / (_DYE * span)
    lacking = np.maximum(_LEAST_RESPONSE - response, 0)

    def carried(pattern: np.ndarray) -> np.ndarray:
        shown = (dyed(pattern) - after) / (_DYE * span)
        return (shown + lacking * pattern) / (response + lacking)

    sources = _sources(carried((grey(image) - low) / span), after)
    moved, best = mask.copy(), np.full(mask.shape, -np.inf)
    for label in labels:
        share = ndimage.map_coordinates(carried(mask == label), sources, order=1, mode="nearest")
        moved[share > best] = label
        best = np.maximum(best, share)
    return moved


def _sources(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each pixel of `after`, its place in `before`."""
    flow = require("skimage.registration", "files").optical_flow_ilk
    return np.indices(after.shape) + flow(
        _contrast(after), _contrast(before), radius=_FLOW_RADIUS, num_warp=5, gaussian=True
    )


def _contrast(image: np.ndarray) -> np.ndarray:
    """Each pixel against its surroundings, so that a change of light or tone is no motion."""
    detail = ndimage.gaussian_filter(image, 0.7) - ndimage.gaussian_filter(image, _FLOW_RADIUS)
    energy = ndimage.gaussian_filter(detail**2, _FLOW_RADIUS)
    return detail / np.sqrt(energy + 0.1 * energy.mean() + 1e-30)
