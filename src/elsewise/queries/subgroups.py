"""The cases that `by=` asks about: each level of a column, or each point along it."""

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset, columns_of, kind_of
from elsewise.errors import InputError
from elsewise.queries.intervals import Target

_CURVE_POINTS, _MIN_ROWS_NEARBY = 25, 30


def subgroups(data: Dataset, by: str | None) -> dict[str, np.ndarray]:
    """Which rows are in each. A continuous column is cut into quartiles."""
    if by is None:
        return {"all": np.ones(len(data), bool)}
    kind = kind_of(data, by)
    if kind.is_array:
        raise InputError(f"Cannot group by {by!r}, which is an {kind}. Name a column.")
    column = pd.Series(columns_of(data, [by])[by])
    groups = (
        pd.Categorical(column, kind.labels)
        if kind.has_labels
        else pd.qcut(column, 4, duplicates="drop")
    )
    groups = pd.Series(groups).cat.remove_unused_categories()
    return {str(group): (groups == group).to_numpy() for group in groups.cat.categories}


def points_along(data: Dataset, by: str | None) -> dict[float, Target]:
    """For a continuous column, a local line at each point of its middle 90% (Fan 1992).

    The kernel has Silverman's width, which is on the narrow side for a regression. That keeps the
    bias small beside the interval. It widens where rows are few.
    """
    if by is None or kind_of(data, by).has_labels:
        return {}
    x = kind_of(data, by).encode(by, data[by])
    seen = x[~np.isnan(x)]
    if len(seen) < _MIN_ROWS_NEARBY:
        return {}
    low, high = np.quantile(seen, [0.05, 0.95])
    width, targets = 1.06 * (high - low) / 3.29 * len(seen) ** -0.2, {}
    for point in np.linspace(low, high, _CURVE_POINTS) if high > low else ():
        offsets = np.nan_to_num(x - point)
        reach = np.partition(np.abs(seen - point), _MIN_ROWS_NEARBY - 1)[_MIN_ROWS_NEARBY - 1]
        kernel = np.exp(-((offsets / max(width, reach)) ** 2) / 2) * ~np.isnan(x)
        centre = kernel @ offsets / kernel.sum()
        spread = kernel @ (offsets - centre) ** 2 / kernel.sum() + 1e-12 * width**2
        weights = kernel * (1 - centre * (offsets - centre) / spread) / kernel.sum()
        targets[float(point)] = Target(weights[:, None], offsets)
    return targets
