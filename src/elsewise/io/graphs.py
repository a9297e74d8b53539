"""Causal graphs from text, edge lists and files."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import networkx as nx
import pandas as pd

from elsewise.errors import InputError
from elsewise.extras import require
from elsewise.graphs.order import check_acyclic
from elsewise.graphs.text import EXAMPLE, parse_graph
from elsewise.io.files import GRAPH_ENDINGS, write_atomically
from elsewise.io.readers import reading
from elsewise.io.tables import read_table, write_table

GraphLike: TypeAlias = str | Path | nx.DiGraph | Iterable[tuple[str, str]]


def as_graph(source: GraphLike) -> nx.DiGraph:
    """A checked, acyclic copy."""
    if isinstance(source, Path) or (
        isinstance(source, str) and source.lower().endswith(GRAPH_ENDINGS)
    ):
        return read_graph(source)
    if isinstance(source, nx.Graph):
        if not source.is_directed():
            raise InputError(
                "The graph is undirected. Give a networkx.DiGraph, from cause to effect."
            )
        graph = nx.relabel_nodes(nx.DiGraph(source), str)
    else:
        graph = parse_graph(source)
    if not graph:
        raise InputError(f"The graph is empty. Write its edges, {EXAMPLE}.")
    check_acyclic(graph, "The graph")
    return graph


def read_graph(path: str | Path) -> nx.DiGraph:
    """Read a causal graph from a file.

    Args:
        path: A DOT (.dot, .gv) or GML (.gml) file, or a table of edges (.csv, .tsv) with the
            columns `cause` and `effect`.

    Returns:
        An acyclic graph. Its edges keep any `probability` and `weight` that the file gives.

    >>> pd.DataFrame({"cause": ["age"], "effect": ["dose"]}).to_csv("graph.csv", index=False)
    >>> list(ew.read_graph("graph.csv").edges)
    [('age', 'dose')]
    """
    path = Path(path)
    ending = _checked_ending(path)
    with reading(path):
        if ending == ".gml":
            try:
                return as_graph(nx.read_gml(path))
            except nx.NetworkXError as error:
                raise ValueError(error) from error
        return as_graph(_read_dot(path) if ending in (".dot", ".gv") else _read_edges(path))


def write_graph(graph: nx.DiGraph, path: str | Path) -> None:
    """Write a causal graph to a file, with the attributes of its edges.

    Args:
        graph: An acyclic graph, such as `model.graph` or `posterior.best()`.
        path: Its ending chooses DOT (.dot, .gv), GML (.gml) or a table of edges (.csv, .tsv).

    >>> ew.write_graph(model.graph, "graph.gml")
    >>> sorted(ew.read_graph("graph.gml").predecessors("pressure"))
    ['age', 'dose', 'treated']
    """
    path, graph = Path(path), as_graph(graph)
    ending = _checked_ending(path)
    if ending == ".gml":
        write_atomically(path, "\n".join([*nx.generate_gml(graph), ""]).encode())
    elif ending in (".dot", ".gv"):
        lines = [f"  {_dot_name(name)};" for name in graph]
        for cause, effect, attributes in graph.edges(data=True):
            listed = ", ".join(
                f"{key}={_dot_name(str(value))}" for key, value in attributes.items()
            )
            edge = f"  {_dot_name(cause)} -> {_dot_name(effect)}"
            lines.append(f"{edge} [{listed}];" if listed else f"{edge};")
        write_atomically(path, "\n".join(["digraph {", *lines, "}", ""]).encode())
    else:
        rows = [
            {"cause": cause, "effect": effect, **rest}
            for cause, effect, rest in graph.edges(data=True)
        ]
        rows += [{"cause": name, "effect": None} for name in nx.isolates(graph)]
        write_table(pd.DataFrame(rows), path)


def _checked_ending(path: Path) -> str:
    if path.suffix.lower() not in GRAPH_ENDINGS:
        raise InputError(
            f"A graph file must end in {', '.join(GRAPH_ENDINGS)}, unlike {path.name}."
        )
    return path.suffix.lower()


def _dot_name(name: str) -> str:
    return '"' + name.replace('"', '\\"') + '"'


def _read_dot(path: Path) -> nx.DiGraph:
    parsed = require("pydot", "files").graph_from_dot_data(path.read_text(encoding="utf-8-sig"))
    if not parsed or parsed[0].get_type() != "digraph":
        raise InputError(f"{path.name} is not a DOT digraph. It should read: digraph {{ a -> b; }}")
    graph = nx.DiGraph()

    def text(word: str) -> str:
        return word[1:-1].replace('\\"', '"') if word.startswith('"') else word

    def names(end: Any) -> list[str]:
        return [text(end)] if isinstance(end, str) else [text(name) for name in end["nodes"]]

    def add(part: Any) -> None:
        declared = (node.get_name() for node in part.get_nodes())
        graph.add_nodes_from(
            text(name) for name in declared if name not in ("node", "edge", "graph")
        )
        for edge in part.get_edges():
            given = {key: text(value) for key, value in edge.get_attributes().items()}
            if given.get("dir", "forward") != "forward":
                raise InputError(
                    f"{path.name} has an edge with dir={given['dir']}. Write it as cause -> effect."
                )
            numbers = {key: float(given[key]) for key in ("probability", "weight") if key in given}
            graph.add_edges_from(
                product(names(edge.get_source()), names(edge.get_destination())), **numbers
            )
        for subgraph in part.get_subgraphs():
            add(subgraph)

    add(parsed[0])
    return graph


def _read_edges(path: Path) -> nx.DiGraph:
    table = read_table(path, as_text=True).rename(columns=str.casefold)
    for ends in (["cause", "effect"], ["source", "target"], ["from", "to"], ["parent", "child"]):
        if set(ends) <= set(table):
            break
    else:
        raise InputError(f"{path.name} needs a header that names the columns 'cause' and 'effect'.")
    graph = nx.DiGraph()
    for row in table.to_dict("records"):
        present = [row[end] for end in ends if row[end]]
        graph.add_nodes_from(present)
        if len(present) == 2:
            numbers = {
                key: float(row[key].replace(",", "."))
                for key in ("probability", "weight")
                if row.get(key)
            }
            graph.add_edge(*present, **numbers)
    return graph
