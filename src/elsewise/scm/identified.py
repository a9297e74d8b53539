"""The refusal of questions whose answer hidden causes leave open."""

from collections.abc import Collection

import networkx as nx

from elsewise.diagnostics import IdentificationWarning, warn
from elsewise.errors import InputError, listing
from elsewise.graphs.identification import ADJUSTMENT, FRONT_DOOR, identification
from elsewise.scm.state import ModelState

_REMEDY = (
    "Measure the hidden cause, add an instrument, or fit on experiments that set the treatment. "
    "ew.sensitivity (elsewise effect --sensitivity) shows how much the hidden cause could matter."
)


def check_identified(
    state: ModelState, treatments: Collection[str], outcomes: Collection[str], is_total: bool
) -> None:
    """`is_total` is false for an effect along some paths only.

    A model that fits the observations answers rightly wherever adjustment or a front door would.
    Any other question needs each mechanism on its way to be free of hidden causes.
    """
    if state.copula is None or not treatments:
        return
    graph, copula = state.graphs[0].copy(), state.copula
    if len(treatments) > 1:
        graph.remove_edges_from(list(graph.in_edges(treatments)))
    later = set().union(*(nx.descendants(graph, name) for name in treatments))
    for outcome in sorted(later.intersection(outcomes)):
        on_the_way = later & (nx.ancestors(graph, outcome) | {outcome})
        causes = [name for name in treatments if nx.has_path(graph, name, outcome)]
        if len(treatments) == 1 and is_total:
            found = identification(graph, causes[0], outcome)
            if found.route in (ADJUSTMENT, FRONT_DOOR):
                continue
            if not found and causes[0] not in copula.experimented:
                raise InputError(f"{found!r} {_REMEDY}")
        if unresolved := sorted(on_the_way.intersection(copula.unresolved)):
            raise InputError(
                f"This effect of {listing(causes)} on {outcome!r} is not identified: nothing in "
                f"the graph parts the parents of {listing(unresolved)} from its hidden cause. "
                f"{_REMEDY}"
            )
        for name in sorted(on_the_way.intersection(copula.weak)):
            warn(IdentificationWarning(copula.weak[name], [name]))
