"""Whether a graph lets an effect be known from observation, and by which route (Pearl 2009)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import networkx as nx

from elsewise.errors import listing
from elsewise.graphs.bidirected import with_confounder_nodes

ADJUSTMENT, FRONT_DOOR, INSTRUMENT = "adjustment", "front door", "instrument"
_MAX_MEDIATOR_SETS = 2000
_ASSUMPTIONS = {
    ADJUSTMENT: "At every value of the variables adjusted for, each treatment has some chance.",
    FRONT_DOOR: "Under each treatment, every value of the mediators has some chance.",
    INSTRUMENT: (
        "The instrument moves the treatment enough, and the effect is the same whatever the hidden "
        "cause. If it is not, the answer holds only for cases whose treatment the instrument moves."
    ),
}


@dataclass(frozen=True)
class Identification:
    """What `identify` found. It is true if the effect can be known.

    Attributes:
        treatment: The cause asked about.
        outcome: The effect asked about.
        route: "adjustment", "front door" or "instrument"; or None if there is none.
        variables: Those to adjust for, the mediators, or the instrument.
        given: What must be adjusted for besides, with a front door or an instrument.
        reason: Why there is no route, if there is none.
    """

    treatment: str
    outcome: str
    route: str | None
    variables: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    reason: str = ""

    @property
    def assumption(self) -> str:
        """What the route needs beyond the graph."""
        return _ASSUMPTIONS.get(self.route or "", "")

    def __bool__(self) -> bool:
        return self.route is not None

    def __repr__(self) -> str:
        effect = f"The effect of {self.treatment!r} on {self.outcome!r}"
        if not self:
            return f"{effect} is not identified: {self.reason}."
        names = listing(self.variables, 30)
        how = {
            ADJUSTMENT: f"by adjusting for {names}" if names else "with nothing to adjust for",
            FRONT_DOOR: f"by the front door {names}",
            INSTRUMENT: f"by the instrument {names}",
        }[self.route or ""]
        given = f", given {listing(self.given, 30)}" if self.given else ""
        return f"{effect} is identified {how}{given}.\nIt assumes: {self.assumption}"


def identification(graph: nx.DiGraph, treatment: str, outcome: str) -> Identification:
    """The routes are tried in the order of how little they assume."""
    search = _RouteSearch(graph, treatment, outcome)
    if (adjusted := search.separator({treatment}, {outcome})) is not None:
        return Identification(treatment, outcome, ADJUSTMENT, tuple(sorted(adjusted)))
    if not nx.has_path(graph, treatment, outcome):
        # The graph itself says that the effect is zero.
        return Identification(treatment, outcome, ADJUSTMENT)
    for route, found in ((FRONT_DOOR, search.front_doors()), (INSTRUMENT, search.instruments())):
        for variables, given in found:
            return Identification(treatment, outcome, route, variables, tuple(sorted(given)))
    reason = (
        f"a hidden cause ({search.open_pairs()}) links the two by a path that no measured variable "
        "blocks, and the graph has neither a front door nor an instrument"
    )
    return Identification(treatment, outcome, None, reason=reason)


class _RouteSearch:
    def __init__(self, graph: nx.DiGraph, treatment: str, outcome: str) -> None:
        self.graph, self.treatment, self.outcome = graph, treatment, outcome
        self.full = with_confounder_nodes(graph)
        self.later = nx.descendants(graph, treatment)
        self.earlier = set(graph) - self.later - {treatment, outcome}
        self.back_doors = self._without_effects_of({treatment})

    def separator(self, first: set[str], second: set[str]) -> set[str] | None:
        """A minimal set from before the treatment that blocks all but the treatment's effects."""
        allowed = self.earlier - first - second
        return nx.find_minimal_d_separator(self.back_doors, first, second, restricted=allowed)

    def front_doors(self) -> Iterator[tuple[tuple[str, ...], set[str]]]:
        treatment, outcome = self.treatment, self.outcome
        between = sorted(self.later & nx.ancestors(self.graph, outcome))
        sets = (some for size in range(len(between)) for some in combinations(between, size + 1))
        for mediators in islice(sets, _MAX_MEDIATOR_SETS):
            if nx.has_path(nx.restricted_view(self.graph, mediators, []), treatment, outcome):
                continue
            after = self._without_effects_of(set(mediators))
            allowed = self.earlier | {treatment}
            second = nx.find_minimal_d_separator(
                after, set(mediators), {outcome}, included={treatment}, restricted=allowed
            )
            first = self.separator({treatment}, set(mediators))
            if first is None or second is None:
                continue
            given = (first | second) - {treatment}
            if nx.is_d_separator(
                self.back_doors, {treatment}, set(mediators), given
            ) and nx.is_d_separator(after, set(mediators), {outcome}, given | {treatment}):
                yield mediators, given

    def instruments(self) -> Iterator[tuple[tuple[str, ...], set[str]]]:
        """The treatment's own parents come first, as they are the strongest."""
        parents = self.graph.pred[self.treatment]
        for name in sorted(self.earlier, key=lambda name: (name not in parents, name)):
            given = self.separator({name}, {self.outcome})
            if given is not None and not nx.is_d_separator(self.full, name, self.treatment, given):
                yield (name,), given

    def open_pairs(self) -> str:
        ends = {self.treatment, self.outcome}
        causes = ends.union(*(nx.ancestors(self.graph, end) for end in ends))
        pairs = [node for node in self.full if node not in self.graph and set(node) <= causes]
        return ", ".join(" <-> ".join(pair) for pair in pairs)

    def _without_effects_of(self, names: set[str]) -> nx.DiGraph:
        return nx.restricted_view(self.full, [], list(self.full.out_edges(names)))
