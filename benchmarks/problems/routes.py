"""Whether a small graph with hidden causes identifies an effect, by exhaustive search."""

from collections.abc import Iterable, Iterator
from itertools import chain, combinations

import networkx as nx


def route(graph: nx.DiGraph, measured: set[int], treatment: int, outcome: int) -> str:
    """The simplest way to the effect. Each node that is not measured must be a root."""
    others = measured - {treatment, outcome}
    before = others - nx.descendants(graph, treatment)
    back = _without_effects(graph, {treatment})
    if any(nx.is_d_separator(back, treatment, outcome, given) for given in _subsets(before)):
        return "adjustment"
    if is_identified(graph, measured, treatment, outcome):
        is_front_door = any(
            _is_front_door(graph, treatment, outcome, mediators, given)
            for mediators in _subsets(others - before)
            for given in _subsets(before)
            if mediators
        )
        return "front door" if is_front_door else "longer formula"
    return "instrument" if instruments(graph, measured, treatment, outcome) else "not identified"


def is_identified(graph: nx.DiGraph, measured: set[int], treatment: int, outcome: int) -> bool:
    """Tian and Pearl's complete criterion, which makes no assumption about the mechanisms."""

    def ancestors(nodes: set[int], within: set[int]) -> set[int]:
        return nodes.union(*(nx.ancestors(graph.subgraph(within), node) for node in nodes))

    def district(node: int, within: set[int]) -> set[int]:
        hidden = [edge for edge in graph.edges if edge[0] not in measured and edge[1] in within]
        return nx.node_connected_component(nx.Graph([*hidden, (node, node)]), node) & within

    causes = ancestors({outcome}, measured - {treatment})
    for node in causes:
        wanted, known = district(node, causes), district(node, measured)
        while (needed := ancestors(wanted, known)) != wanted:
            if needed == known:
                return False
            known = district(node, needed)
    return True


def instruments(graph: nx.DiGraph, measured: set[int], treatment: int, outcome: int) -> list[int]:
    """The variables that, given some others, reach the outcome through the treatment alone."""
    before = measured - {treatment} - nx.descendants(graph, treatment)
    back = _without_effects(graph, {treatment})
    return [
        node
        for node in sorted(before)
        if any(
            nx.is_d_separator(back, node, outcome, given)
            and not nx.is_d_separator(graph, node, treatment, given)
            for given in _subsets(before - {node})
        )
    ]


def _is_front_door(
    graph: nx.DiGraph, treatment: int, outcome: int, mediators: set[int], given: set[int]
) -> bool:
    beyond = _without_effects(graph, mediators)
    return (
        not nx.has_path(beyond, treatment, outcome)
        and nx.is_d_separator(_without_effects(graph, {treatment}), treatment, mediators, given)
        and nx.is_d_separator(beyond, mediators, outcome, given | {treatment})
    )


def _without_effects(graph: nx.DiGraph, nodes: set[int]) -> nx.DiGraph:
    graph = graph.copy()
    graph.remove_edges_from(list(graph.out_edges(nodes)))
    return graph


def _subsets(nodes: Iterable[int]) -> Iterator[set[int]]:
    nodes = sorted(nodes)
    return map(set, chain(*(combinations(nodes, count) for count in range(len(nodes) + 1))))
