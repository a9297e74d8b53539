"""Shapley values, as the mean gain that each player brings over some orders of joining."""

from collections.abc import Callable

import numpy as np
from scipy import sparse


def with_reverses(places: np.ndarray) -> np.ndarray:
    """Each row of `places`, followed by the reverse order, which steadies the average."""
    return np.stack([places, places.shape[1] - 1 - places], 1).reshape(-1, places.shape[1])


def shapley_values(
    worth: Callable[[np.ndarray], np.ndarray], places: np.ndarray, blocks: np.ndarray
) -> np.ndarray:
    """(blocks, players, cases): each block of orders' part of the values, which are their sum.

    Args:
        worth: From (orders, players) flags, a coalition for each order, to (orders, cases) values.
        places: Each player's place in each order.
        blocks: The block of each order, numbered from zero.
    """
    orders, players = places.shape
    before = worth(places < 0)
    totals = np.zeros(((blocks.max() + 1) * players, before.shape[1]))
    for step, joining in enumerate(places.argsort(1).T):
        after, cells = worth(places <= step), (blocks * players + joining, np.arange(orders))
        credit = sparse.csr_array((np.ones(orders), cells), shape=(len(totals), orders))
        totals += credit @ (after - before)
        before = after
    return totals.reshape(-1, players, before.shape[1]) / orders
