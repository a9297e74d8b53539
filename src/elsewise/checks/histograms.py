"""Histograms of observed and sampled values."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from elsewise.data.kinds import Count, Kind
from elsewise.display.style import BLUE, GREY, panels, wrapped

_COLUMNS, _MAX_NAMED = 36, 20


def draw_histograms(
    observed: pd.DataFrame, sampled: pd.DataFrame, kinds: Mapping[str, Kind]
) -> Figure:
    """Both frames hold codes."""
    names = [name for name in kinds if name in observed and observed[name].notna().any()]
    columns = min(3, len(names)) or 1
    figure, axes = panels(math.ceil(len(names) / columns) or 1, columns, 3.2, 2.3)
    for panel in axes.flat[len(names) :]:
        panel.axis("off")
    for panel, name in zip(axes.flat, names, strict=False):
        kind = kinds[name]
        seen, drawn = (frame[name].dropna() for frame in (observed, sampled))
        low, high = np.quantile(np.concatenate([seen, drawn]), [0.001, 0.999])
        bins: np.ndarray = np.linspace(low, high, 31)
        if kind.has_labels:
            bins = np.arange(len(kind.labels) + 1) - 0.5
            panel.set_xticks(
                range(len(kind.labels)), [wrapped(label, 16) for label in kind.labels], size=8
            )
            if sum(len(str(label)) + 1 for label in kind.labels) > _COLUMNS:
                panel.tick_params("x", labelrotation=90, labelbottom=len(kind.labels) <= _MAX_NAMED)
        elif isinstance(kind, Count):
            bins = np.arange(low, high + 2, max(1, (high - low) // 30)).round() - 0.5
        panel.hist(seen, bins, density=True, color=GREY, alpha=0.6, label="observed")
        panel.hist(
            drawn, bins, density=True, histtype="step", color=BLUE, linewidth=1.6, label="sampled"
        )
        panel.set(xlabel=wrapped(name, _COLUMNS), yticks=[])
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    return figure
