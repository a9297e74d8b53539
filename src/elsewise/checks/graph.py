"""Tests of the graph itself: given its parents, a variable is independent of its non-descendants.

One side of each test is the variable's residual. Given the parents, that holds the same information
as the value, so the test stays valid when the mechanism is wrong, and gains power when it is right.
"""

from collections.abc import Iterator, Mapping, Sequence

import networkx as nx
import numpy as np

from elsewise.checks.dependence import Conditioning, Dependence, Features
from elsewise.checks.findings import (
    FALSE_ALARMS,
    FLAGGED,
    INDEPENDENCE,
    PASSED,
    UNTESTED,
    Finding,
)
from elsewise.checks.residuals import MIN_ROWS, Residual
from elsewise.errors import listing
from elsewise.graphs.bidirected import with_confounder_nodes
from elsewise.scm.engine.worlds import World

# A weaker dependence explains under 0.25% of the noise's variance.
_LIMIT = 0.05
# Below this `identity_error`, the residuals are rounding error and say nothing.
_ROUNDING = 0.002

Claim = tuple[str, str]
"""A variable, and another that is independent of it given its parents."""


def graph_findings(
    graph: nx.DiGraph, residuals: Mapping[str, Residual], seen: World
) -> Iterator[Finding]:
    """The edges that seem to be missing, and then each variable that misses none."""
    tests = _Tests(graph, residuals, seen)
    results: dict[Claim, Dependence] = {}
    for name, others in tests.others.items():
        results |= tests.run(name, others, graph)
    failed = {claim: result for claim, result in results.items() if tests.rejects(result)}
    yield from _missing_edges(tests, failed)
    has_failed = {name for name, _ in failed}
    for name, others in tests.others.items():
        if others and name not in has_failed:
            yield _unrefuted(tests, name, {other: results.get((name, other)) for other in others})


class _Tests:
    def __init__(self, graph: nx.DiGraph, residuals: Mapping[str, Residual], seen: World) -> None:
        self.graph, self.residuals = graph, residuals
        self.others, full = {}, with_confounder_nodes(graph)
        for name in residuals:
            related = {name, *graph.pred[name], *nx.descendants(graph, name)}
            self.others[name] = [other for other in residuals if other not in related]
            if len(full.pred[name]) > len(graph.pred[name]):
                given = set(graph.pred[name])
                self.others[name] = [
                    other
                    for other in self.others[name]
                    if nx.is_d_separator(full, name, other, given)
                ]
        self.count = sum(map(len, self.others.values()))
        self.is_present, self.features = {}, {}
        for name, residual in residuals.items():
            codes = seen.values[name].numpy()
            self.is_present[name] = ~np.isnan(codes)
            self.features[name] = Features.of(codes, residual.mechanism.kind)

    def rejects(self, result: Dependence) -> bool:
        return result.strength > _LIMIT and result.p_value * self.count < FALSE_ALARMS

    def is_exact(self, name: str) -> bool:
        residual = self.residuals[name]
        error = residual.identity_error if len(residual) >= MIN_ROWS else None
        return error is not None and error < _ROUNDING

    def run(self, name: str, others: Sequence[str], graph: nx.DiGraph) -> dict[Claim, Dependence]:
        """`name` against each of `others` that has enough rows, given its parents in `graph`."""
        if not others or self.is_exact(name):
            return {}
        residual = self.residuals[name]
        given = [parent for parent in graph.pred[name] if parent in self.features]
        usable = np.logical_and.reduce([residual.rows, *(self.is_present[one] for one in given)])
        # Those that are present in the same rows share one regression.
        by_rows: dict[bytes, list[str]] = {}
        for other in others:
            by_rows.setdefault((usable & self.is_present[other]).tobytes(), []).append(other)
        results = {}
        for mask, group in by_rows.items():
            rows = np.frombuffer(mask, bool)
            if rows.sum() < MIN_ROWS:
                continue
            parents = Conditioning([self.features[parent][rows] for parent in given], rows.sum())
            if parents.rows_left < MIN_ROWS / 2:
                continue
            own = parents.residuals(residual.features[rows[residual.rows]])
            for other in group:
                result = parents.test(own, parents.residuals(self.features[other][rows]))
                results[name, other] = residual.discounted(result)
        return results


def _missing_edges(tests: _Tests, failed: dict[Claim, Dependence]) -> Iterator[Finding]:
    """One missing edge fails many tests. So add the likeliest, and see which of them still fail."""
    mended, failed = tests.graph.copy(), dict(failed)
    while failed:
        name, other = max(failed, key=lambda claim: failed[claim].strength)
        yield _missing_edge(tests, name, other, list(mended.pred[name]), failed[name, other])
        mended.add_edge(other, name)
        failed = {
            (child, cause): result
            for (child, cause), result in failed.items()
            if not mended.has_edge(cause, child) and not nx.has_path(mended, child, cause)
        }
        again = [cause for child, cause in failed if child == name]
        for claim, result in tests.run(name, again, mended).items():
            if tests.rejects(result):
                failed[claim] = result
            else:
                del failed[claim]


def _missing_edge(
    tests: _Tests, name: str, other: str, given: Sequence[str], result: Dependence
) -> Finding:
    condition = f" given {listing(given)}" if given else ""
    chance = f"p = {result.p_value:.0e}" if result.p_value > 1e-99 else "p < 1e-99"
    edge = f"{other} -> {name}"
    if not nx.has_path(tests.graph, other, name):
        edge += f" (or {name} -> {other})"
    message = (
        f"{name!r} depends on {other!r}{condition} ({chance}), which the graph rules out. Add the "
        f"edge {edge}, or a common cause of the two ({other} <-> {name} if it is hidden), and fit "
        "again."
    )
    if arrays := [parent for parent in given if parent not in tests.residuals]:
        message += f" If neither can be, train longer: its mechanism misreads {listing(arrays)}."
    subject = " and ".join(one for one in tests.residuals if one in (name, other))
    return Finding(INDEPENDENCE, subject, FLAGGED, result.strength, _LIMIT, message)


def _unrefuted(tests: _Tests, name: str, results: Mapping[str, Dependence | None]) -> Finding:
    subject = f"{name} and its non-descendants"
    if tests.is_exact(name):
        message = "Its parents fix it exactly, so nothing else can bear on it."
        return Finding(INDEPENDENCE, subject, PASSED, 0.0, _LIMIT, message)
    strengths = {
        other: result.strength
        for other, result in results.items()
        if result is not None and not np.isnan(result.strength)
    }
    sentences = []
    if strengths:
        condition = " given its parents" if tests.graph.pred[name] else ""
        sentences.append(f"No dependence on {listing(strengths)} shows{condition}.")
    if untested := [other for other in results if other not in strengths]:
        sentences.append(
            f"It was not tested against {listing(untested)}. Give at least {MIN_ROWS} rows in "
            "which both are present and vary."
        )
    figure = max(strengths.values(), default=np.nan)
    verdict = PASSED if strengths else UNTESTED
    return Finding(INDEPENDENCE, subject, verdict, figure, _LIMIT, " ".join(sentences))
