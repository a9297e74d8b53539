"""Measurements of digit images."""

import numpy as np

from elsewise.extras import require
from elsewise.simulate.strokes import ENLARGEMENT, enlarge, stroke_intensity


def image_error(images: np.ndarray, truth: np.ndarray) -> float:
    """Mean absolute difference, in grey levels."""
    return float(np.abs(images.astype(float) - truth).mean())


def measured_thickness(images: np.ndarray) -> np.ndarray:
    """Twice the mean distance to the edge along the medial axis, in pixels."""
    medial_axis = require("skimage.morphology", "demo").medial_axis
    axes = (medial_axis(enlarge(image), return_distance=True, rng=0) for image in images)
    return np.array([2 * distance[axis].mean() / ENLARGEMENT for axis, distance in axes])


def measured_intensity(images: np.ndarray) -> np.ndarray:
    return np.array([stroke_intensity(image) for image in images])
