"""Drawings of graphs and of edge probabilities."""

import textwrap

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from elsewise.graphs.order import causal_order
from elsewise.rendering.style import BLUE, INK, literal, panels

LARGEST_DRAWN = 40
_LARGEST_ANNOTATED = 14
_MAX_SKIPPING_EDGES = 3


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
    radius, angles = max(1, len(graph) / 7), np.linspace(0, 2 * np.pi, len(graph), endpoint=False)
    places = zip(causal_order(graph), angles, strict=True)
    return {
        name: (radius * np.sin(angle), 1.6 * radius * (np.cos(angle) - 1)) for name, angle in places
    }


def graph_positions(graph: nx.DiGraph) -> dict[str, tuple[float, float]]:
    """Layers, unless many edges would have to skip one."""
    positions = layered_positions(graph)
    skipping = sum(positions[cause][1] - positions[effect][1] > 1 for cause, effect in graph.edges)
    return ring_positions(graph) if skipping > _MAX_SKIPPING_EDGES else positions


def draw_graph(graph: nx.DiGraph) -> Figure:
    """An uncertain edge shows its `probability`, and is fainter the less likely it is."""
    positions = graph_positions(graph)
    is_ring = positions != layered_positions(graph)
    across, down = np.ptp(list(positions.values()), axis=0)
    figure, ((axes,),) = panels(1, 1, min(30, 1.6 * across + 3.2), min(30, 0.95 * down + 0.8))
    box = {"boxstyle": "round,pad=0.45", "facecolor": "#e8f0fa", "edgecolor": BLUE}
    nodes = {
        name: axes.text(x, y, literal(textwrap.fill(name, 14)), ha="center", va="center", bbox=box)
        for name, (x, y) in positions.items()
    }
    axes.set(xlim=(-across / 2 - 1, across / 2 + 1), ylim=(-down - 0.4, 0.4))
    axes.axis("off")
    # Arrows stop at the boxes, which have a size only once laid out.
    figure.draw_without_rendering()
    for cause, effect, probability in graph.edges(data="probability"):
        start, end = np.array(positions[cause]), np.array(positions[effect])
        bend = 0 if is_ring else _bend(start, end)
        arrow = FancyArrowPatch(
            tuple(start),
            tuple(end),
            arrowstyle="-|>",
            mutation_scale=14,
            connectionstyle=f"arc3,rad={bend}",
            patchA=nodes[cause].get_bbox_patch(),
            patchB=nodes[effect].get_bbox_patch(),
            color=INK,
            alpha=1 if probability is None else 0.2 + 0.8 * probability,
        )
        axes.add_patch(arrow)
        if probability is not None and probability < 0.995 and len(graph) <= _LARGEST_ANNOTATED:
            first, last = axes.transData.transform([start, end])
            middle = (first + last) / 2 + bend / 2 * (last - first)[::-1] * [1, -1]
            label = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.text(
                *axes.transData.inverted().transform(middle),
                f"{probability:.2f}",
                size=8,
                ha="center",
                va="center",
                bbox=label,
            )
    return figure


def _bend(start: np.ndarray, end: np.ndarray) -> float:
    """An edge that skips a layer curves outwards, round the variables in that layer."""
    if start[1] - end[1] == 1:
        return 0
    is_on_the_left = start[0] + end[0] <= 0
    return 0.3 if is_on_the_left else -0.3


def draw_edge_probabilities(probabilities: pd.DataFrame) -> Figure:
    count = len(probabilities)
    side = min(14, 2.4 + 0.4 * count)
    figure, ((axes,),) = panels(1, 1, side + 1.6, side)
    figure.colorbar(
        axes.imshow(probabilities, vmin=0, vmax=1, cmap="Blues"),
        label="probability of the edge",
        shrink=0.8,
    )
    names, size = [literal(name) for name in probabilities], min(10, 700 / count)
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
