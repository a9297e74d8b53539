"""What discovery found: probable graphs, and hidden variables."""

import networkx as nx
import pandas as pd

from elsewise.rendering.html import Section, fragment_html
from elsewise.views.graphs import LARGEST_DRAWN, draw_edge_probabilities, draw_graph

_EDGES_SHOWN = 40


def posterior_html(
    title: str, best: nx.DiGraph, probabilities: pd.DataFrame, edges: pd.DataFrame
) -> str:
    """`probabilities` is causes by effects; `edges` has a row for each edge, likeliest first."""
    figures = [draw_graph(best)] if len(best) <= LARGEST_DRAWN else []
    figures.append(draw_edge_probabilities(probabilities))
    about_graphs = (
        "The most probable graph, in which an edge without a number is all but certain, and "
        "every edge's probability."
    )
    likely = edges.query("probability >= 0.05").dropna(axis=1, how="all")
    about_weights = ""
    if "weight" in likely:
        about_weights = "A linear edge's weight is in the data's units, with its 90% interval."
    return fragment_html(
        [
            Section(title, about_graphs, figures),
            Section("The likeliest edges", about_weights, table=likely.head(_EDGES_SHOWN)),
        ]
    )


def hidden_variables_html(mixing: str, variables: pd.DataFrame) -> str:
    text = (
        f"Behind {mixing} mixing. Recovery is the estimated correlation between a variable and "
        "its reading."
    )
    table = variables.reset_index(names="variable")
    return fragment_html([Section("The hidden variables", text, table=table)])
