"""Ways to lay out the same data, none of which may change an answer."""

import numpy as np
import pandas as pd

from problems.traits import Traits

ROW_ORDERS = {"shuffled rows": 3, "sorted rows": 1, "interleaved rows": 1}
UNITS = {"plain units": 2, "odd units": 1}


def row_order(arms: np.ndarray, traits: Traits, generator: np.random.Generator) -> np.ndarray:
    """Positions that shuffle the rows, sort them by arm, or take the arms in turn."""
    shuffled = generator.permutation(len(arms))
    arms = pd.Series(np.asarray(arms)[shuffled])
    if "sorted rows" in traits:
        return shuffled[np.argsort(arms.to_numpy(), kind="stable")]
    if "interleaved rows" in traits:
        return shuffled[np.lexsort((arms, arms.groupby(arms).cumcount()))]
    return shuffled


def units(
    columns: int, traits: Traits, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A positive factor and an offset for each column."""
    factors, offsets = 10 ** generator.uniform(-6, 6, columns), generator.normal(0, 30, columns)
    if "odd units" in traits:
        return factors, factors * offsets
    return np.ones(columns), np.zeros(columns)
