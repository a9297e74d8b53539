"""Causal graphs from text, edge lists and files."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import networkx as nx
import numpy as np
import pandas as pd

from elsewise.errors import InputError
from elsewise.graphs.bidirected import add_confounded, confounded_pairs
from elsewise.graphs.dot import dot_text, is_dot, parse_dot
from elsewise.graphs.gml import gml_text, is_gml, parse_gml
from elsewise.graphs.order import check_acyclic
from elsewise.graphs.text import EXAMPLE, parse_graph, with_normal_names
from elsewise.io.files import GRAPH_ENDINGS, write_atomically
from elsewise.io.readers import reading
from elsewise.io.tables import read_table, write_table

GraphLike: TypeAlias = str | Path | nx.DiGraph | pd.DataFrame | Iterable[tuple[str, str]]


def as_graph(source: GraphLike) -> nx.DiGraph:
    """A checked, acyclic copy."""
    if isinstance(source, Path) or (
        isinstance(source, str) and source.lower().endswith(GRAPH_ENDINGS)
    ):
        return read_graph(source)
    if isinstance(source, pd.DataFrame):
        source = _from_adjacency(source)
    if isinstance(source, nx.Graph):
        if not source.is_directed():
            raise InputError(
                "The graph is undirected. Give a networkx.DiGraph, from cause to effect."
            )
        graph = nx.relabel_nodes(nx.DiGraph(source), str)
    elif isinstance(source, str) and is_dot(source):
        graph = parse_dot(source)
    elif isinstance(source, str) and is_gml(source):
        graph = parse_gml(source)
    elif (
        isinstance(source, np.ndarray)
        and source.shape == 2 * source.shape[:1]
        and np.isin(source, (0, 1)).all()
    ):
        raise InputError(
            "A bare matrix does not name its variables. Give a DataFrame whose rows are the "
            "causes and whose columns are the effects."
        )
    else:
        graph = parse_graph(source)
    if not graph:
        raise InputError(f"The graph is empty. Write its edges, {EXAMPLE}.")
    graph = with_normal_names(graph)
    check_acyclic(graph, "The graph")
    return graph


def read_graph(path: str | Path) -> nx.DiGraph:
    """Read a causal graph from a file.

    Args:
        path: A DOT (.dot, .gv), DAGitty (.dagitty) or GML (.gml) file, or a table of edges (.csv,
            .tsv) with the columns `cause` and `effect`.

    Returns:
        An acyclic graph. Its edges keep any `probability` and `weight` that the file gives.
        Hidden causes are no edges of it, but it remembers them.

    >>> pd.DataFrame({"cause": ["age"], "effect": ["dose"]}).to_csv("graph.csv", index=False)
    >>> list(ew.read_graph("graph.csv").edges)
    [('age', 'dose')]
    """
    path = Path(path).expanduser()
    ending = _checked_ending(path)
    with reading(path):
        if ending in (".csv", ".tsv"):
            return as_graph(_read_edges(path))
        parse = parse_gml if ending == ".gml" else parse_dot
        return as_graph(parse(path.read_text(encoding="utf-8-sig")))


def write_graph(graph: nx.DiGraph, path: str | Path) -> None:
    """Write a causal graph to a file, with the attributes of its edges.

    Args:
        graph: An acyclic graph, such as `model.graph` or `posterior.best()`.
        path: Its ending chooses DOT (.dot, .gv), GML (.gml) or a table of edges (.csv, .tsv).

    >>> ew.write_graph(model.graph, "graph.gml")
    >>> sorted(ew.read_graph("graph.gml").predecessors("pressure"))
    ['age', 'dose', 'treated']
    """
    path, graph = Path(path).expanduser(), as_graph(graph)
    ending = _checked_ending(path)
    if ending == ".dagitty":
        raise InputError("DAGitty files can be read, but not written. End the name in .dot.")
    if ending not in (".csv", ".tsv"):
        write_atomically(path, (gml_text if ending == ".gml" else dot_text)(graph).encode())
    else:
        rows = [
            {"cause": cause, "effect": effect, **rest}
            for cause, effect, rest in graph.edges(data=True)
        ]
        rows += [{"cause": a, "effect": b, "arrow": "<->"} for a, b in confounded_pairs(graph)]
        rows += [{"cause": name, "effect": None} for name in nx.isolates(graph)]
        write_table(pd.DataFrame(rows), path)


def _checked_ending(path: Path) -> str:
    if path.suffix.lower() not in GRAPH_ENDINGS:
        raise InputError(
            f"A graph file must end in {', '.join(GRAPH_ENDINGS)}, unlike {path.name}."
        )
    return path.suffix.lower()


def _from_adjacency(table: pd.DataFrame) -> nx.DiGraph:
    if (
        set(table.index) != set(table.columns)
        or table.select_dtypes(["number", bool]).shape != table.shape
        or table.isna().any(axis=None)
    ):
        raise InputError(
            "A DataFrame is read as an adjacency matrix of numbers, so its rows (the causes) and "
            "its columns (the effects) need the same names. For a table of edges, pass "
            "table[['cause', 'effect']].to_numpy()."
        )
    graph = nx.DiGraph()
    graph.add_nodes_from(table.columns)
    graph.add_edges_from((table.index[a], table.columns[b]) for a, b in np.argwhere(table))
    return graph


def _read_edges(path: Path) -> nx.DiGraph:
    table = read_table(path).rename(columns=str.casefold)
    for ends in (["cause", "effect"], ["source", "target"], ["from", "to"], ["parent", "child"]):
        if set(ends) <= set(table):
            break
    else:
        raise InputError(f"{path.name} needs a header that names the columns 'cause' and 'effect'.")
    graph = nx.DiGraph()
    for row in table.to_dict("records"):
        present = [row[end] for end in ends if row[end]]
        graph.add_nodes_from(present)
        if len(present) == 2 and row.get("arrow") == "<->":
            add_confounded(graph, [present])
        elif len(present) == 2:
            numbers = {
                key: float(row[key].replace(",", "."))
                for key in ("probability", "weight")
                if row.get(key)
            }
            graph.add_edge(*present, **numbers)
    return graph
