"""A fitted model's graph, beside a table of its variables."""

import networkx as nx
import pandas as pd

from elsewise.display.graphs import LARGEST_DRAWN, draw_graph
from elsewise.display.html import Section, fragment_html


def model_html(title: str, graph: nx.DiGraph, variables: pd.DataFrame) -> str:
    figures = [draw_graph(graph)] if len(graph) <= LARGEST_DRAWN else []
    return fragment_html([Section(title, figures=figures, table=variables)])
