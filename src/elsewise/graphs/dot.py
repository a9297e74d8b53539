"""Graphs in the DOT language, and in DAGitty's dialect of it. An edge means what it looks like."""

import re
from collections import deque
from itertools import product
from typing import NoReturn

import networkx as nx

from elsewise.errors import InputError
from elsewise.graphs.bidirected import add_confounded, confounded_pairs, without_unobserved

Attributes = dict[str, str]

_START = re.compile(r"(strict\s+)?(digraph|graph|dag|pdag|mag|pag)\b[^{\[]*\{", re.IGNORECASE)
_SKIPPED = r"\s+|//[^\n]*|/\*.*?\*/|(?m:^\#[^\n]*)"
_TOKEN = re.compile(
    rf"""{_SKIPPED}|(?P<token>"(?:\\.|[^"\\])*"|<->|->|<-|--|@-[>@]|<(?:[^<>]|<[^<>]*>)*>"""
    r"""|-?[^\s{}\[\];,=:<>"+@-]+|.)""",
    re.DOTALL,
)
_ARROWS = {"->": "forward", "<-": "back", "<->": "both", "--": "none", "@->": "none", "@-@": "none"}
_MAX_DEPTH = 30


def is_dot(text: str) -> bool:
    return bool(_START.match(re.sub(rf"\A(?:{_SKIPPED})*+", "", text, flags=re.DOTALL)))


def parse_dot(text: str) -> nx.DiGraph:
    parser = _Parser(text)
    if not is_dot(text) or "graph" in (word.lower() for word in parser.heading()[:2]):
        raise InputError("The graph is not a DOT digraph. It should read: digraph { a -> b; }")
    parser.block({}, {}, depth=0)
    if parser.tokens:
        parser.refuse()
    graph, nodes = parser.graph, parser.nodes
    unobserved = [
        name
        for name, given in nodes.items()
        if given.keys() & {"latent", "unobserved"} or given.get("observed") == "no"
    ]
    graph = without_unobserved(graph, unobserved)
    labels = {name: nodes[name].get("label", "") for name in graph}
    # causal-learn and igraph number their nodes, and put the names in labels.
    if all(name.isdigit() for name in graph) and len(set(labels.values()) - {""}) == len(graph):
        pairs = [[labels[name] for name in pair] for pair in confounded_pairs(graph)]
        graph = nx.relabel_nodes(graph, labels)
        add_confounded(graph, pairs)
    return graph


def dot_text(graph: nx.DiGraph) -> str:
    def quoted(name: object) -> str:
        return '"' + str(name).replace("\\", "\\\\").replace('"', '\\"') + '"'

    both = [(*pair, {"dir": "both", "style": "dashed"}) for pair in confounded_pairs(graph)]
    lines = [f"  {quoted(name)};" for name in graph]
    for cause, effect, attributes in (*graph.edges(data=True), *both):
        listed = ", ".join(f"{key}={quoted(value)}" for key, value in attributes.items())
        edge = f"  {quoted(cause)} -> {quoted(effect)}"
        lines.append(f"{edge} [{listed}];" if listed else f"{edge};")
    return "\n".join(["digraph {", *lines, "}", ""])


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = deque(filter(None, (match["token"] for match in _TOKEN.finditer(text))))
        self.graph, self.nodes = nx.DiGraph(), dict[str, Attributes]()

    def heading(self) -> list[str]:
        words = []
        while self.tokens and self.tokens[0] != "{":
            words.append(self.tokens.popleft())
        return words[:1] if words[0].lower() != "strict" else words

    def block(self, of_nodes: Attributes, of_edges: Attributes, depth: int) -> list[str]:
        """The variables between braces. Defaults that it sets end with it."""
        if depth > _MAX_DEPTH:
            raise InputError(f"The graph nests subgraphs over {_MAX_DEPTH} deep. Flatten it.")
        if not self._took("{"):
            self.refuse()
        defaults, members = {"node": dict(of_nodes), "edge": dict(of_edges), "graph": {}}, []
        while not self._took("}"):
            if self._took(";"):
                continue
            if self._next(0).lower() in defaults and self._next(1) == "[":
                defaults[self.tokens.popleft().lower()] |= self._attributes()
            elif self._next(1) == "=":
                self._name(), self._took("="), self._name()
            else:
                members += self._statement(defaults["node"], defaults["edge"], depth)
        return members

    def refuse(self) -> NoReturn:
        where = f"at {' '.join(list(self.tokens)[:6])!r}" if self.tokens else "as it ends early"
        raise InputError(f"Cannot read the DOT or DAGitty graph {where}. Check its brackets.")

    def _statement(self, of_nodes: Attributes, of_edges: Attributes, depth: int) -> list[str]:
        ends, arrows = [self._end(of_nodes, of_edges, depth)], []
        while self._next(0) in _ARROWS:
            arrows.append(self.tokens.popleft())
            ends.append(self._end(of_nodes, of_edges, depth))
        given = self._attributes()
        for name in () if arrows else ends[0]:
            self.nodes[name] |= given
        for tails, arrow, heads in zip(ends, arrows, ends[1:], strict=False):
            for tail, head in product(tails, heads):
                self._add_edge(tail, head, {"dir": _ARROWS[arrow]} | of_edges | given)
        return [name for names in ends for name in names]

    def _end(self, of_nodes: Attributes, of_edges: Attributes, depth: int) -> list[str]:
        if self._next(0).lower() == "subgraph":
            self.tokens.popleft()
            if self._next(0) != "{":
                self._name()
        if self._next(0) == "{":
            return self.block(of_nodes, of_edges, depth + 1)
        names: list[str] = []
        while not names or self._took(","):
            names.append(name := self._name())
            self.graph.add_node(name)
            self.nodes.setdefault(name, dict(of_nodes))
            while self._took(":"):
                self._name()  # A port only says where on the box the edge ends.
        return names

    def _add_edge(self, tail: str, head: str, given: Attributes) -> None:
        if "invis" in given.get("style", ""):
            return
        at_head = (
            given.get("arrowhead", "normal") if given["dir"] in ("forward", "both") else "none"
        )
        at_tail = given.get("arrowtail", "normal") if given["dir"] in ("back", "both") else "none"
        if at_head == at_tail == "none" or "odot" in (at_head, at_tail):
            raise InputError(
                f"The edge between {tail!r} and {head!r} has no definite direction. Give it one "
                "arrowhead, or two for a hidden cause."
            )
        if "none" not in (at_head, at_tail):
            add_confounded(self.graph, [(tail, head)])
            return
        numbers = {key: float(given[key]) for key in ("probability", "weight") if key in given}
        self.graph.add_edge(*((head, tail) if at_head == "none" else (tail, head)), **numbers)

    def _attributes(self) -> Attributes:
        given = {}
        while self._took("["):
            while not self._took("]"):
                key = self._name()
                given[key] = self._name() if self._took("=") else ""
                self._took(",", ";")
        return given

    def _name(self) -> str:
        word = self._next(0)
        if not word or word in _ARROWS or word in '{}[];,=:<>"+@-':
            self.refuse()
        self.tokens.popleft()
        if word.startswith('"'):
            word = re.sub(r'\\\r?\n|\\(["\\])', lambda match: match[1] or "", word[1:-1])
        while self._took("+"):
            word += self._name()
        return word

    def _next(self, ahead: int) -> str:
        return self.tokens[ahead] if ahead < len(self.tokens) else ""

    def _took(self, *words: str) -> bool:
        return self._next(0) in words and bool(self.tokens.popleft())
