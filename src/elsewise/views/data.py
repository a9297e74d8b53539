"""Pictures of data: histograms and grids of images."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from elsewise.data.kinds import Count, Kind
from elsewise.views.style import BLUE, GREY, literal, panels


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
            panel.set_xticks(range(len(kind.labels)), map(literal, kind.labels), size=8)
        elif isinstance(kind, Count):
            bins = np.arange(low, high + 2, max(1, (high - low) // 30)).round() - 0.5
        panel.hist(seen, bins, density=True, color=GREY, alpha=0.6, label="observed")
        panel.hist(
            drawn, bins, density=True, histtype="step", color=BLUE, linewidth=1.6, label="sampled"
        )
        panel.set(xlabel=literal(name), yticks=[])
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    return figure


def draw_images(
    rows: Sequence[tuple[str, np.ndarray]],
    titles: Sequence[str] = (),
    differences: Sequence[int] = (),
) -> Figure:
    """Labelled rows of images on one scale. The rows in `differences` are signed: red is more."""
    pictures = [images for position, (_, images) in enumerate(rows) if position not in differences]
    low = min(0, *(float(images.min()) for images in pictures))
    high = max(float(images.max()) for images in pictures)
    figure, axes = panels(len(rows), max(len(images) for _, images in rows), 0.95, 0.85)
    figure.set_size_inches(figure.get_size_inches() + [1.2, 0.3])
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for position, (label, images) in enumerate(rows):
        axes[position, 0].set_ylabel(literal(label), rotation=0, ha="right", va="center", size=9)
        for panel, image in zip(axes[position], images, strict=False):
            scaled = np.atleast_3d(image) / ((high - low) or 1)
            if position in differences:
                panel.imshow(scaled.mean(2), cmap="RdBu_r", vmin=-0.5, vmax=0.5)
            else:
                shown = scaled[..., :3] if scaled.shape[2] in (3, 4) else scaled.mean(2)
                panel.imshow(
                    (shown - low / ((high - low) or 1)).clip(0, 1), cmap="gray", vmin=0, vmax=1
                )
    for panel, title in zip(axes[0], titles, strict=False):
        panel.set_title(literal(title), size=9)
    return figure
