"""The order of a graph's variables, causes first."""

import networkx as nx

from elsewise.errors import InputError


def check_acyclic(graph: nx.DiGraph, what: str) -> None:
    if not nx.is_directed_acyclic_graph(graph):
        cycle = [cause for cause, _ in nx.find_cycle(graph)]
        raise InputError(
            f"{what} has a cycle: {' -> '.join([*cycle, cycle[0]])}. Remove one of its edges."
        )


def causal_order(graph: nx.DiGraph) -> list[str]:
    """Causes first; ties go by name, so the order in which they were written never matters."""
    return list(nx.lexicographical_topological_sort(graph))
