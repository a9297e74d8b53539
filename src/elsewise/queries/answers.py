"""What a question returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REPLICATES = 4000


@dataclass
class Answer:
    """`table` has the columns estimate, low and high; low to high holds the truth at `level`."""

    title: str
    table: pd.DataFrame
    level: float
    is_curve: bool = False

    def plot(self) -> "Figure":
        from elsewise.views.answers import draw_answer

        return draw_answer(self.title, self.table, self.level, self.is_curve)

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.4g}".format, max_rows=40)
        return f"{self.title}, with {100 * self.level:g}% intervals\n{table}"

    def _repr_html_(self) -> str:
        from elsewise.views.answers import answer_html

        return answer_html(self.title, self.table, self.plot())


def interval(draws: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """The mean and central interval along the last axis."""
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=-1)
    return {"estimate": draws.mean(-1), "low": low, "high": high}


def population_mean(
    values: np.ndarray, level: float, among: np.ndarray | None = None
) -> dict[str, float]:
    """Of `values` (rows, draws). The interval adds sampling error to the draws' spread."""
    among = np.broadcast_to(True if among is None else among, values.shape)
    values, among = values[:, among.any(0)], among[:, among.any(0)]
    if not values.size:
        return dict.fromkeys(("estimate", "low", "high"), np.nan)
    means = values.mean(0, where=among)
    errors = np.sqrt(values.var(0, where=among) / np.maximum(among.sum(0) - 1, 1))
    normal = np.random.default_rng(0).normal(size=(-(-_REPLICATES // len(means)), len(means)))
    ends = interval((means + errors * np.concatenate([normal, -normal])).ravel(), level)
    return {name: float(value) for name, value in ends.items()}
