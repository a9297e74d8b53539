"""Graphs in GML, as networkx, igraph and DoWhy write it."""

import re

import networkx as nx

from elsewise.errors import InputError
from elsewise.graphs.bidirected import (
    confounded_pairs,
    directed_part,
    without_unobserved,
)


def is_gml(text: str) -> bool:
    return bool(re.search(r"^\s*graph\s*\[\s*\w+[\s\[]", text, re.MULTILINE))


def parse_gml(text: str) -> nx.DiGraph:
    try:
        graph = nx.parse_gml(text, label=None)
    except (nx.NetworkXError, RecursionError) as error:
        raise InputError(f"Cannot read the GML graph: {error}.") from error
    if not graph.is_directed():
        raise InputError("The GML graph is undirected. Write `directed 1` in it.")
    names = {
        node: str(given.pop("label", given.pop("name", node)))
        for node, given in graph.nodes.items()
    }
    if len(set(names.values())) < len(names):
        raise InputError("Two nodes of the GML graph have the same label. Rename one.")
    graph = nx.relabel_nodes(nx.DiGraph(graph), names)
    unobserved = [name for name, observed in graph.nodes(data="observed") if observed == "no"]
    return without_unobserved(graph, unobserved)


def gml_text(graph: nx.DiGraph) -> str:
    """A hidden cause becomes a node that is marked as DoWhy marks one."""
    twin = directed_part(graph)
    for pair in confounded_pairs(graph):
        twin.add_node(cause := " <-> ".join(pair), observed="no")
        twin.add_edges_from((cause, name) for name in pair)
    return "\n".join([*nx.generate_gml(twin), ""])
