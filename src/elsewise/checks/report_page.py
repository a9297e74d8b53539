"""The report of a model's checks, in plain words."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

from elsewise.checks.histograms import draw_histograms
from elsewise.data.kinds import Kind, Volume
from elsewise.display.graphs import LARGEST_DRAWN, draw_graph
from elsewise.display.html import Displayable, Section, fragment_html
from elsewise.display.images import draw_images
from elsewise.io.pages import write_page

# By the value in a finding's `check` column.
EXPLANATIONS = {
    "fit": (
        "Does each variable fit?",
        "The figure is the widest gap between the distribution of a variable's recovered noise "
        "and the one the model expects. For a category it is the gap between the shares of its "
        "levels, and for an exact rule such as a sum, how far the rows are from that rule.",
    ),
    "independence": (
        "Does the graph hold, and does each mechanism follow its parents?",
        "Given its parents, a variable should be unrelated to everything that it does not cause, "
        "and its noise should be unrelated to those parents. The figure is a correlation that "
        "also picks up curves and changes of spread. A missing edge can show here. A reversed "
        "edge, or confounding between neighbours, generally cannot.",
    ),
    "hidden cause": (
        "Do pairs move together that no experiment moves?",
        "The figure is their correlation in the observed rows.",
    ),
    "invariance": (
        "Do mechanisms stay the same across experiments?",
        "Setting one variable should leave the others' noise as it was. The figure is the "
        "correlation between a noise and the condition.",
    ),
    "effectiveness": (
        "Do edits do what was asked?",
        "A judge trained on real cases only reads each parent off the counterfactuals. The "
        "figure is the share of the change left undone.",
    ),
    "composition": (
        "Can a case be rebuilt?",
        "The residual, which makes real answers exact here, is switched off. The figure is the "
        "error, as a share of how far two cases differ.",
    ),
    "reversibility": (
        "Can an edit be undone?",
        "Also without the residual, and on the same scale.",
    ),
}


def report_html(
    *,
    summary: str,
    findings: pd.DataFrame,
    flagged: pd.DataFrame,
    assumptions: Sequence[str],
    includes_training_rows: bool,
    graph: nx.DiGraph,
    kinds: Mapping[str, Kind],
    observed: pd.DataFrame,
    sampled: pd.DataFrame,
    examples: Mapping[str, Sequence[tuple[str, np.ndarray]]],
) -> str:
    """`observed` and `sampled` hold codes; `examples` has labelled rows of images or volumes."""
    points = [f"Flagged, {row.subject}: {row.message}" for row in flagged.itertuples()]
    if includes_training_rows:
        points.insert(
            0,
            "The model was fitted on some of these rows, so the figures flatter it. Check it on "
            "held-out rows.",
        )
    blamed = [name for name in graph if any(_names(one, name) for one in flagged["subject"])]
    about = "A red variable is named by a flagged check." if blamed else ""
    figures = [draw_graph(graph, blamed)] if len(graph) <= LARGEST_DRAWN else []
    sections = [Section(summary, about, figures, alerts=points)]
    for check, (title, text) in EXPLANATIONS.items():
        table = findings[findings["check"] == check].drop(columns="check")
        if table.empty:
            continue
        figures = []
        if check == "fit":
            figures = [draw_histograms(observed, sampled, kinds)]
        elif check == "effectiveness":
            figures = [
                draw_images(rows, volumes=isinstance(kinds[name], Volume))
                for name, rows in examples.items()
            ]
        sections.append(Section(title, text, figures, table))
    untestable = "The answers also rest on these assumptions."
    sections.append(Section("What data cannot test", untestable, points=assumptions))
    return fragment_html(sections)


def _names(subject: str, name: str) -> bool:
    """A subject is a name, or two things joined by "and", "on" or an arrow."""
    joint = "(?: and | on | -> |, )"
    return bool(re.search(rf"(?:^|{joint}){re.escape(name)}(?:$|{joint})", subject))


def write_report(report: Displayable, path: str | Path) -> None:
    lead = (
        "A check is flagged when its figure is above the limit by more than chance explains. "
        "Passing does not prove a model right."
    )
    write_page(path, "How far can this model be trusted?", lead, [report])
