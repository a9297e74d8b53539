"""Drawings of graphs and of edge probabilities."""

import warnings
from collections.abc import Collection
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from elsewise.display.style import BLUE, INK, ORANGE, RED, display_width, panels, wrapped
from elsewise.graphs.bidirected import confounded_pairs
from elsewise.graphs.order import causal_order

LARGEST_DRAWN = 40
_LARGEST_ANNOTATED = 14
_MAX_SKIPPING_EDGES = 3
_NAME_COLUMNS, _LARGEST_INCHES, _LABEL_PIXELS, _CERTAIN = 14, 60, 32, 0.995
_LARGEST_NAMED = 100


def layered_positions(graph: nx.DiGraph) -> dict[str, tuple[float, float]]:
    """Causes above effects; each layer is ordered to sit under its causes."""
    positions: dict[str, tuple[float, float]] = {}
    for depth, layer in enumerate(nx.topological_generations(graph)):
        pull = {
            name: np.mean([positions[cause][0] for cause in graph.predecessors(name)] or 0)
            for name in layer
        }
        for place, (_, name) in enumerate(sorted((value, name) for name, value in pull.items())):
            positions[name] = (place - (len(layer) - 1) / 2, -depth)
    return positions


def ring_positions(graph: nx.DiGraph) -> dict[str, tuple[float, float]]:
    """Causal order, clockwise from the top. No straight edge passes through a third variable."""
    radius, angles = max(1, len(graph) / 6.3), np.linspace(0, 2 * np.pi, len(graph), endpoint=False)
    places = zip(causal_order(graph), angles, strict=True)
    return {
        name: (radius * np.sin(angle), 1.6 * radius * (np.cos(angle) - 1)) for name, angle in places
    }


def graph_positions(graph: nx.DiGraph) -> dict[str, tuple[float, float]]:
    """Layers, unless many edges would have to skip one."""
    positions = layered_positions(graph)
    skipping = sum(positions[cause][1] - positions[effect][1] > 1 for cause, effect in graph.edges)
    return ring_positions(graph) if skipping > _MAX_SKIPPING_EDGES else positions


def draw_graph(graph: nx.DiGraph, flagged: Collection[str] = ()) -> Figure:
    """An uncertain edge shows its `probability`, and is fainter the less likely it is.

    A hidden cause is a dashed arrow with two heads. `flagged` variables are red.
    """
    positions = graph_positions(graph)
    is_ring = positions != layered_positions(graph)
    labels = {name: wrapped(name, _NAME_COLUMNS) for name in graph}
    lines = max(label.count("\n") for label in labels.values())
    across, down = np.ptp(list(positions.values()), axis=0)
    size = 1.6 * across + 3.2, (0.95 + 0.18 * lines) * (down + 0.85)
    figure, ((axes,),) = panels(1, 1, *np.minimum(size, _LARGEST_INCHES))
    nodes = {}
    for name, (x, y) in positions.items():
        colours = ("#fde8e6", RED, 2.5) if name in flagged else ("#e8f0fa", BLUE, 1)
        box = dict(zip(("facecolor", "edgecolor", "linewidth"), colours, strict=True))
        box["boxstyle"] = "round,pad=0.45"
        nodes[name] = axes.text(x, y, labels[name], ha="center", va="center", bbox=box)
    axes.set(xlim=(-across / 2 - 1, across / 2 + 1), ylim=(-down - 0.4, 0.4))
    axes.axis("off")
    # Arrows stop at the boxes, which have a size only once laid out. A missing font is for the
    # final drawing to warn of.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.draw_without_rendering()

    def arrow(cause: str, effect: str, bend: float, **style: Any) -> None:
        ends = {"patchA": nodes[cause].get_bbox_patch(), "patchB": nodes[effect].get_bbox_patch()}
        style |= {"connectionstyle": f"arc3,rad={bend}", "mutation_scale": 14, **ends}
        axes.add_patch(FancyArrowPatch(positions[cause], positions[effect], **style))

    for first, second in confounded_pairs(graph):
        arrow(first, second, -0.45, arrowstyle="<|-|>", color=ORANGE, linestyle="--")
    taken = list(axes.transData.transform(list(positions.values())))
    for cause, effect, probability in graph.edges(data="probability", default=1):
        start, end = np.array(positions[cause]), np.array(positions[effect])
        bend = 0 if is_ring else _bend(start, end)
        arrow(cause, effect, bend, arrowstyle="-|>", color=INK, alpha=0.2 + 0.8 * probability)
        if probability < _CERTAIN:
            taken.append(_free_place(axes.transData.transform([start, end]), bend, taken))
            x, y = axes.transData.inverted().transform(taken[-1])
            label = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.text(x, y, f"{probability:.2f}", size=8, ha="center", va="center", bbox=label)
    return figure


def _free_place(ends: np.ndarray, bend: float, taken: list[Any]) -> np.ndarray:
    """The point on an edge, in pixels, that is nearest its middle and clear of other text."""
    start, end = ends
    along = np.array([0.5, 0.42, 0.58, 0.34, 0.66, 0.26, 0.74])[:, None]
    aside = 2 * bend * along * (1 - along) * (end - start)[::-1] * [1, -1]
    places = start + along * (end - start) + aside
    room = np.linalg.norm(places[:, None] - taken, axis=2).min(1)
    return places[room.clip(max=_LABEL_PIXELS).argmax()]


def _bend(start: np.ndarray, end: np.ndarray) -> float:
    """An edge that skips a layer curves outwards, round the variables in that layer."""
    if start[1] - end[1] == 1:
        return 0
    is_on_the_left = start[0] + end[0] <= 0
    return 0.3 if is_on_the_left else -0.3


def draw_edge_probabilities(probabilities: pd.DataFrame) -> Figure:
    count = len(probabilities)
    side = min(14, 2.4 + 0.4 * count)
    margin = 0.075 * min(max(display_width(name) for name in probabilities), 40)
    figure, ((axes,),) = panels(1, 1, side + 1 + margin, side + margin - 0.6)
    figure.colorbar(
        axes.imshow(probabilities, vmin=0, vmax=1, cmap="Blues"),
        label="probability of the edge",
        shrink=0.8,
    )
    if count <= _LARGEST_NAMED:
        names, size = [wrapped(name, 40) for name in probabilities], min(10, 700 / count)
        axes.set_xticks(range(count), names, rotation=90, size=size)
        axes.set_yticks(range(count), names, size=size)
    axes.set(xlabel="effect", ylabel="cause")
    for (row, column), value in np.ndenumerate(probabilities):
        if count <= _LARGEST_ANNOTATED and value >= 0.05:
            axes.text(
                column,
                row,
                f"{value:.2f}",
                ha="center",
                va="center",
                size=8,
                color="white" if value > 0.6 else INK,
            )
    return figure
