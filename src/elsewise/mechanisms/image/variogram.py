"""How much images would still differ if their parents were equal."""

import math

import torch

from elsewise.data.rows import Rows
from elsewise.networks.encoders import ArrayScaling
from elsewise.networks.features import ParentFeatures
from elsewise.stats.least_squares import least_squares, with_intercept

_NEIGHBOURS = 4
_MAX_VALUES = 2**21


def variogram(rows: Rows, scaling: ArrayScaling, features: ParentFeatures) -> tuple[float, float]:
    """Half the squared difference between two images: at no distance, and between neighbours.

    Distance is in the parents. The first figure, the *nugget* (Matheron 1963), is the variance that
    is the cases' own, and comes from a line through the nearest few. Too few rows give infinity.
    """
    rows = rows.at_most(20_000)
    if len(rows) < 10 * _NEIGHBOURS:
        return math.inf, math.inf
    plain, count = features.of(rows), min(len(rows), 300, max(32, _MAX_VALUES // scaling.kind.size))
    cases = torch.linspace(0, len(rows) - 1, count).long()
    distances = torch.cdist(plain[cases], plain)
    distances[torch.arange(count), cases] = math.inf
    nearest = distances.topk(_NEIGHBOURS, largest=False)
    images = scaling(rows[cases.numpy()].value)
    neighbours = (scaling(rows[column.numpy()].value) for column in nearest.indices.T)
    variances = torch.stack([(others - images).square().mean() / 2 for others in neighbours])
    line = least_squares(with_intercept(nearest.values.mean(0)[:, None]), variances[:, None])
    return float(line[0]), float(variances[0])
