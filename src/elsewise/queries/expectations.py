"""The mean outcome among all cases that share a row's values from before the treatment."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import missing_rows
from elsewise.graphs.hidden_causes import confounded_pairs
from elsewise.mechanisms.base import Mechanism, drawing_from
from elsewise.mechanisms.registry import is_built_in
from elsewise.mechanisms.variants import Integrable
from elsewise.queries.intervals import Intervals
from elsewise.queries.outcomes import USUAL_ENTRIES, Outcomes
from elsewise.randomness import torch_generator
from elsewise.scm.engine.batch import Batch
from elsewise.scm.engine.interventions import Do, Interventions
from elsewise.scm.engine.worlds import Equations, World, causes_only
from elsewise.scm.model import CausalModel

_ENTRIES, _MIN_NOISES, _MAX_NOISES = 2**17, 32, 256
_NOISES_A_STRATUM = 64


class Expectations(NamedTuple):
    """`means` has an array of shape (rows, members) for each intervention."""

    means: list[np.ndarray]
    intervals: Intervals
    outcomes: Outcomes


def after(model: CausalModel, names: Collection[str]) -> set[str]:
    """These variables, and whatever they cause under any of the model's graphs."""
    graphs = set(model.state.graphs)
    return set(names).union(*(nx.descendants(graph, name) for graph in graphs for name in names))


def expected_outcomes(
    model: CausalModel,
    data: Dataset,
    outcome: str,
    dos: Sequence[Do | None],
    event: Any,
    draws: int | None,
    level: float,
    seed: int,
    entries: int = USUAL_ENTRIES,
) -> Expectations:
    """The outcome's own noise is integrated out, and any other is averaged over.

    Every member and row gets the same evenly spread noises, so members differ by their fit alone.
    `entries` is as for `Outcomes`.
    """
    actions = [model.parse_do(do, data.index) for do in dos]
    given = _before(model, data, outcome, {name for action in actions for name in action})
    is_open = any(
        _leaves_noise(model, member, given, outcome, action)
        for member in model.state.graph_members()
        for action in actions
    )
    is_integrated = all(
        _is_integrable(member[outcome]) for member in model.state.graph_members()
    ) and not any(outcome in action for action in actions)
    # A noise that shares a hidden cause with any but a treatment must be drawn beside that one.
    treatments = {name for name in actions[0] if all(name in action for action in actions)}
    pairs = confounded_pairs(model.state.graphs[0])
    coupled = {name for pair in pairs if treatments.isdisjoint(pair) for name in pair}
    is_integrated &= outcome not in coupled
    # Where noises are drawn anyway, a continuous outcome's own costs least as one more of them.
    is_integrated &= not is_open or model.kinds[outcome].has_labels
    count = draws or int(np.clip(_ENTRIES // len(data), _MIN_NOISES, _MAX_NOISES))
    count = 1 if is_integrated and not is_open else count
    outcomes = Outcomes(
        model, data, outcome, event, None, level, seed, entries, given=given, draws_a_member=count
    )
    _share_noises(outcomes, coupled, count, seed)
    members, member_of_draw = np.unique(outcomes.query.member_of_draw, return_inverse=True)
    scenarios = [outcomes.scenario(do) for do in dos]
    totals = {scenario: np.zeros((len(data), len(members))) for scenario in scenarios}
    for batch, scenario, worlds in outcomes.worlds(scenarios):
        for cases, world in zip(batch.individuals, worlds, strict=True):
            if is_integrated:
                values = _expectation(outcomes, cases.equations[outcome], world)
            else:
                values = outcomes.numbers(world.values[outcome])
            sums = values.reshape(-1, len(batch.rows)).sum(0)
            totals[scenario][batch.place[0], member_of_draw[cases.draws[0]]] += sums
    means = [total / np.bincount(member_of_draw) for total in totals.values()]
    return Expectations(means, outcomes.intervals_for(members), outcomes)


def evenly_spread_noise(mechanism: Mechanism, count: int, generator: torch.Generator) -> Tensor:
    """One from each slice of its distribution where it is one number, in random order."""
    if drawing_from(generator, mechanism.sample_noise, 1).ndim > 1:
        return drawing_from(generator, mechanism.sample_noise, count)
    many = drawing_from(generator, mechanism.sample_noise, _NOISES_A_STRATUM * max(count, 256))
    middles = ((torch.arange(count) + 0.5) * len(many) / count).long()
    return many.sort().values[middles][torch.randperm(count, generator=generator)]


def _before(model: CausalModel, data: Dataset, outcome: str, treatments: set[str]) -> Dataset:
    """The cases without their treatments, their outcome, and anything that follows from those."""
    data, later = model.with_readings(data), after(model, {outcome, *treatments})
    names = [name for name in data.names if name not in later]
    known = data[names] if names else Dataset(pd.DataFrame(index=data.index))
    arrays = {name: known[name] for name in names if name not in known.to_frame()}
    # The engine wants at least one of the model's variables, if only to find it missing.
    blank = next(name for name in (outcome, *later) if not model.kinds[name].is_array)
    frame = known.to_frame().assign(**{blank: np.nan})
    kinds = {name: model.kinds[name] for name in arrays if name in model.kinds}
    return Dataset(frame, arrays=arrays, intervened=known.intervened, kinds=kinds)


def _leaves_noise(
    model: CausalModel, member: Equations, given: Dataset, outcome: str, actions: Interventions
) -> bool:
    """Whether any cause of the outcome is neither known nor set to a fixed value."""
    for name in causes_only(member, [outcome]).keys() - {outcome}:
        if (action := actions.get(name)) and not (action.function or action.distribution):
            continue
        if name not in given or missing_rows(model.kinds[name].encode(name, given[name])).any():
            return True
    return False


def _is_integrable(mechanism: Mechanism) -> bool:
    is_ours = is_built_in(type(mechanism)) and isinstance(mechanism, Integrable)
    return is_ours and not mechanism.kind.is_array


def _expectation(outcomes: Outcomes, mechanism: Mechanism, world: World) -> np.ndarray:
    def numbers(codes: Tensor) -> Tensor:
        return torch.tensor(outcomes.numbers(codes))

    assert isinstance(mechanism, Integrable)
    parents = {name: world.values[name] for name in mechanism.parent_kinds}
    is_plain = outcomes.event is None and not outcomes.kind.has_labels
    count = len(world.values[outcomes.name])
    with torch.no_grad():
        return mechanism.expectation(parents, count, None if is_plain else numbers).numpy()


def _share_noises(outcomes: Outcomes, coupled: set[str], count: int, seed: int) -> None:
    """Make the query give a member's jth draw the jth noise, in every row and for every member."""
    query, noises = outcomes.query, dict[tuple[str, type], Tensor]()
    members = pd.Series(query.member_of_draw)
    turn_of_draw = torch.tensor(members.groupby(members).cumcount().to_numpy())

    def noise_of(name: str, mechanism: Mechanism, draws: Tensor) -> Tensor:
        if (key := (name, type(mechanism))) not in noises:
            noises[key] = evenly_spread_noise(mechanism, count, torch_generator(seed, name))
        return noises[key][turn_of_draw[draws]]

    def make_batch(rows: range, draws: range) -> Batch:
        batch = query.make_batch(rows, draws)
        for cases in batch.individuals:
            for name, mechanism in cases.equations.items():
                if name not in coupled and not cases.factual.usable(name).all():
                    cases.noise.chosen[name] = partial(noise_of, name, mechanism, cases.draws)
        return batch

    outcomes.query = replace(query, make_batch=make_batch)
