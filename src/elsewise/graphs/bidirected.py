"""Pairs of variables that share a hidden cause, written `a <-> b`.

A graph's edges are its directed part. The pairs are an attribute of it, which copies keep.
"""

from collections.abc import Collection, Iterable
from itertools import combinations

import networkx as nx

from elsewise.errors import InputError

_KEY = "confounded"


def confounded_pairs(graph: nx.DiGraph) -> list[tuple[str, str]]:
    return [(a, b) for a, b in graph.graph.get(_KEY, ()) if a in graph and b in graph]


def add_confounded(graph: nx.DiGraph, pairs: Iterable[Iterable[str]]) -> None:
    known = set(confounded_pairs(graph))
    for first, second in map(sorted, pairs):
        if first == second:
            raise InputError(f"The graph has {first} <-> {first}. Name two different variables.")
        graph.add_nodes_from([first, second])
        known.add((first, second))
    if known:
        graph.graph[_KEY] = sorted(known)


def directed_part(graph: nx.DiGraph) -> nx.DiGraph:
    twin = graph.copy()
    twin.graph.pop(_KEY, None)
    return twin


def confounding(graph: nx.DiGraph) -> nx.Graph:
    """Every variable, joined to those with which it shares a hidden cause."""
    pairs = nx.Graph(confounded_pairs(graph))
    pairs.add_nodes_from(graph)
    return pairs


def with_confounder_nodes(graph: nx.DiGraph) -> nx.DiGraph:
    """For separation tests: each hidden cause is a node, whose name is its pair."""
    twin = directed_part(graph)
    twin.add_edges_from((pair, name) for pair in confounded_pairs(graph) for name in pair)
    return twin


def without_unobserved(graph: nx.DiGraph, unobserved: Collection[str]) -> nx.DiGraph:
    """The latent projection (Verma and Pearl 1990): what those variables leave among the rest."""
    graph = graph.copy()
    for name in unobserved:
        effects, partners = list(graph[name]), list(confounding(graph)[name])
        graph.add_edges_from((cause, one) for cause in list(graph.pred[name]) for one in effects)
        graph.remove_node(name)
        shared = [(partner, one) for partner in partners for one in effects if partner != one]
        add_confounded(graph, [*combinations(effects, 2), *shared])
    return graph
