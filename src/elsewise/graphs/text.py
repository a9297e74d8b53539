"""Graphs to and from text such as "a -> b; a, b -> c"."""

import re
from collections.abc import Iterable
from itertools import pairwise, product
from typing import Any

import networkx as nx

from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError, listing
from elsewise.graphs.hidden_causes import add_confounded, confounded_pairs
from elsewise.graphs.order import causal_order

EXAMPLE = "such as 'a -> b; a, b -> c'"
_QUOTED = r'"[^"]*"'


def parse_graph(source: Any) -> nx.DiGraph:
    """From text or pairs. In text, double quotes protect a name with punctuation."""
    graph = nx.DiGraph()
    if not isinstance(source, str):
        for edge in source if isinstance(source, Iterable) else [source]:
            if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 2:
                raise InputError(
                    f"{edge!r} is not an edge. Give (cause, effect) pairs, or text {EXAMPLE}."
                )
            graph.add_edge(*map(str, edge))
        return graph
    for statement in filter(None, _split(source, r"[;\n]")):
        parts = _split(statement, "(<->|↔|->|→)")
        groups, arrows = [_split(group, ",") for group in parts[::2]], parts[1::2]
        if any(
            not name or re.match(r'(?!").*(<-|--|=>|-$)', name)
            for group in groups
            for name in group
        ):
            raise InputError(
                f"Cannot read {statement!r} in the graph. Write causes -> effects, {EXAMPLE}."
            )
        groups = [[name.strip('"') for name in group] for group in groups]
        graph.add_nodes_from(name for group in groups for name in group)
        for (causes, effects), arrow in zip(pairwise(groups), arrows, strict=True):
            if arrow in ("->", "→"):
                graph.add_edges_from(product(causes, effects))
            else:
                add_confounded(graph, product(causes, effects))
        if middle := next((group for group in groups[1:-1] if len(group) > 1), None):
            message = (
                f"In {statement!r}, each of {listing(middle)} is joined to both sides. If you "
                "meant separate edges, part them with a semicolon. If not, write it as two "
                "statements."
            )
            warn(DataWarning(message, middle))
    return graph


def graph_text(graph: nx.DiGraph) -> str:
    def quoted(name: str) -> str:
        return f'"{name}"' if re.search(r"[,;\n→↔]|->|<-|--|=>|-$|^\s|\s$", name) else name

    statements = []
    for name in causal_order(graph):
        if causes := sorted(graph.predecessors(name)):
            statements.append(f"{', '.join(map(quoted, causes))} -> {quoted(name)}")
        elif not graph.out_degree(name):
            statements.append(quoted(name))
    statements += [" <-> ".join(map(quoted, pair)) for pair in confounded_pairs(graph)]
    return "; ".join(statements)


def _split(text: str, separator: str) -> list[str]:
    outside_quotes = rf'(?:{separator})(?=(?:[^"]*{_QUOTED})*[^"]*$)' if '"' in text else separator
    return [part.strip() for part in re.split(outside_quotes, text)]
