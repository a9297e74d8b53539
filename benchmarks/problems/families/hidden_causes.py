"""Random graphs of 4 to 8 variables with hidden common causes, and one question about each."""

from collections.abc import Iterable
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd

import elsewise as ew
from problems.forms import (
    NOISE_WEIGHTS,
    NOISES,
    Network,
    random_weights,
    shared_within,
    with_hidden_causes,
)
from problems.interval_scores import interval_figures, interval_scores, regression
from problems.layout import ROW_ORDERS, UNITS, row_order, units
from problems.routes import instruments, route
from problems.traits import Menu, Traits, size, which

ROWS = {
    "few rows": (300, 800),
    "usual rows": (800, 5000),
    "many rows": (5000, 50_000),
    "huge table": (50_001, 120_000),
}
ROUTES = {
    "adjustment": 3,
    "front door": 2,
    "longer formula": 1,
    "instrument": 2,
    "not identified": 2,
}
FORMS = {"linear": 1, "curved": 1, "interacting": 1}
MENU = Menu(
    aspects=[
        dict(zip(ROWS, (25, 69, 5, 1), strict=True)),
        ROUTES,
        FORMS,
        {"two arms": 1, "dose": 1},
        {"real outcome": 4, "yes-or-no outcome": 1},
        {"continuous": 2, "mixed kinds": 1},
        NOISE_WEIGHTS,
        ROW_ORDERS,
        UNITS,
    ],
    troubles=[{"groups": 0.1}, {"weak instrument": 0.04}, {"missing cells": 0.04}],
    needs={"weak instrument": ["instrument"], "instrument": ["real outcome"]},
)
_POPULATION = 200_000


@dataclass(frozen=True)
class ConfoundedProblem:
    """A method may see all but `effect`, `naive_effect` and `hidden`.

    Attributes:
        options: For `fit`.
        arms: The treatment's two values to compare.
        naive_effect: What a line through the whole population would give for `effect`.
        hidden: The values of the hidden causes.
    """

    traits: Traits
    frame: pd.DataFrame
    graph: str
    kinds: dict[str, str]
    options: dict[str, str]
    treatment: str
    outcome: str
    arms: tuple[float, float]
    effect: float
    naive_effect: float
    hidden: np.ndarray


def draw(seed: int, wanted: Iterable[str] = ()) -> ConfoundedProblem:
    traits, generator = MENU.draw(seed, wanted), np.random.default_rng([seed, 2])
    weights, count, t, y = _graph_with(which(ROUTES, traits), generator)
    graph, nodes = nx.DiGraph(weights), len(weights)
    forms = np.full(nodes, which(FORMS, traits), object)
    levels = generator.choice([0, 2, 4], nodes) * ("mixed kinds" in traits)
    levels[count:] = 0
    levels[[t, y]] = 2 * ("two arms" in traits), 2 * ("yes-or-no outcome" in traits)
    if "instrument" in traits:
        # An instrument gives the average effect only where the effect is the same for everyone.
        after = list(nx.descendants(graph, t))
        forms[after], levels[after] = "linear", 0
    if "weak instrument" in traits:
        weights[instruments(graph, set(range(count)), t, y)] *= 0.1
    network, shaped = Network.draw(weights, forms, levels, generator), NOISES[which(NOISES, traits)]

    arms = (1, 0) if levels[t] else (0.5, -0.5)
    noise = shaped(generator.normal(size=(_POPULATION, nodes)))
    treated, control = (
        network.solve(noise, np.where(np.arange(nodes) == t, arm, np.nan))[:, y] for arm in arms
    )
    naive = np.polyfit(*network.solve(noise[:20_000])[:, [t, y]].T, 1)[0]

    rows = size(ROWS, traits, generator)
    groups = np.arange(rows) // (generator.integers(3, 9) if "groups" in traits else 1)
    values = network.solve(shaped(shared_within(groups, nodes, generator)))
    order = row_order(values[:, t] > np.mean(arms), traits, generator)
    factors, offsets = units(count, traits, generator)
    factors[levels[:count] > 0], offsets[levels[:count] > 0] = 1, 0
    names = [f"v{node}" for node in range(count)]
    frame = pd.DataFrame(values[order, :count] * factors + offsets, columns=names)
    if "missing cells" in traits:
        frame = frame.mask(generator.random(frame.shape) < 0.1)
    statements = [f"v{cause} -> v{effect}" for cause, effect in graph.edges if cause < count]
    statements += ["v{} <-> v{}".format(*graph[hidden]) for hidden in range(count, nodes)]
    return ConfoundedProblem(
        traits,
        frame.assign(group=groups[order]) if "groups" in traits else frame,
        "; ".join(dict.fromkeys(statements)),
        {name: "ordinal" for name, own in zip(names, levels, strict=False) if own},
        {"groups": "group"} if "groups" in traits else {},
        names[t],
        names[y],
        tuple(float(arm * factors[t] + offsets[t]) for arm in arms),
        float(factors[y] * np.mean(treated - control)),
        float(factors[y] * naive),
        values[order, count:],
    )


def _graph_with(wanted: str, generator: np.random.Generator) -> tuple[np.ndarray, int, int, int]:
    """Weights whose last nodes are hidden, how many are measured, the treatment and the outcome."""
    while True:
        count, hidden = int(generator.integers(4, 9)), generator.integers(1, 4)
        weights = random_weights(count, generator.uniform(1, 1.6), generator)
        weights = with_hidden_causes(weights, hidden, generator)
        graph = nx.DiGraph(weights)
        t = int(generator.choice([node for node in range(count) if graph.out_degree(node)]))
        y = int(generator.choice(sorted(nx.descendants(graph, t))))
        is_whole = nx.is_weakly_connected(graph.subgraph(range(count)))
        if is_whole and route(graph, set(range(count)), t, y) == wanted:
            return weights, count, t, y


def score(problem: ConfoundedProblem, time_limit: float | None = None) -> dict[str, float]:
    """The baseline is least squares on all that the treatment does not cause.

    To refuse a question that is not identified is the right answer, and counts as no refusal.
    """
    t, y, (treated, control) = problem.treatment, problem.outcome, problem.arms
    is_known = "not identified" not in problem.traits
    is_allowed = ew.identify(problem.graph, t, y).route is not None
    scores = {"identify right": float(is_allowed == is_known)}
    try:
        data = ew.Dataset(problem.frame, kinds=problem.kinds)
        model = ew.SCM(problem.graph).fit(data, time_limit=time_limit, **problem.options)
        answer = ew.effect(model, data, y, {t: treated}, {t: control})
    except ew.InputError as error:
        return scores | (
            {"refused": str(error)} if is_known else {"wrongly answered": 0, "badness": 0}
        )
    if not is_known:
        return scores | {"wrongly answered": 1, "badness": np.inf}
    edges = [own.split(" -> ") for own in problem.graph.split("; ") if " -> " in own]
    graph = nx.DiGraph(edges)
    frame = problem.frame[sorted(set(graph) - nx.descendants(graph, t) | {y})]
    baseline = np.multiply(regression(frame, y, t), treated - control)
    direction = np.sign(problem.naive_effect - problem.effect)
    scores["warned"] = float(bool(model.diagnostics or answer.diagnostics))
    return scores | interval_scores(answer.table.iloc[0], baseline, problem.effect, direction)


def figures(scores: pd.DataFrame) -> dict[str, float]:
    return interval_figures(scores) | {
        "identify right": scores["identify right"].mean(),
        "wrongly answered": scores["wrongly answered"].sum(),
    }
