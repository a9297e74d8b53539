"""The log densities of observed cases."""

import math
from collections import Counter

import pandas as pd
import torch
from torch import Tensor

from elsewise.data.cases import Cases
from elsewise.diagnostics import ApproximationWarning, warn
from elsewise.mechanisms.base import Mechanism, drawing_from
from elsewise.randomness import torch_generator
from elsewise.scm.engine.worlds import World
from elsewise.scm.query import Query
from elsewise.scm.state import ModelState


@torch.inference_mode(False)
@torch.no_grad()
def log_densities(state: ModelState, cases: Cases, joint: bool) -> pd.DataFrame:
    of_batch = _joint if joint else _by_variable
    batches = Query.about(state, cases, draws=1, seed=0, impute=False).batches()
    values = torch.cat([of_batch(state, batch.individuals[0].factual) for batch in batches])
    for name, mechanism in state.members[0].items():
        if mechanism.density_caveat:
            message = f"The log density of {name!r} is {mechanism.density_caveat}."
            warn(ApproximationWarning(message, [name]))
    if not joint and len(state.fitted) > len(state.kinds):
        message = (
            "Each column of log_prob averages over graphs that give its variable different "
            "parents, so a row does not sum to a log density. Pass joint=True for that."
        )
        warn(ApproximationWarning(message))
    return pd.DataFrame(values.numpy(), cases.index, ["joint"] if joint else list(state.kinds))


def _by_variable(state: ModelState, seen: World) -> Tensor:
    """log meanₘ pₘ(xᵢ | parents), over the members m."""
    columns, gains = [], _of_confounders(state, seen)
    for name in state.kinds:
        uses = Counter(member[name] for member in state.members)
        terms = [
            _log_prob(mechanism, seen) + math.log(count / len(state.members))
            for mechanism, count in uses.items()
        ]
        columns.append(torch.stack(terms).logsumexp(0) + gains.get(name, 0))
    return torch.stack(columns, 1)


def _joint(state: ModelState, seen: World) -> Tensor:
    """log meanₘ ∏ᵢ pₘ(xᵢ | parents), over the variables i that no experiment set."""
    terms = {
        mechanism: _log_prob(mechanism, seen).masked_fill(seen.is_set[family.name], 0)
        for family, fitted in state.fitted.items()
        for mechanism in fitted.replicates
    }
    totals = [
        torch.stack([terms[mechanism] for mechanism in member.values()]).sum(0)
        for member in state.members
    ]
    gain = sum(_of_confounders(state, seen).values())
    return (torch.stack(totals).logsumexp(0) + gain)[:, None] - math.log(len(totals))


def _of_confounders(state: ModelState, seen: World) -> dict[str, Tensor]:
    if state.copula is None:
        return {}
    return state.copula.log_terms(state.members[0], seen, torch_generator(0, "log_prob"))


def _log_prob(mechanism: Mechanism, seen: World) -> Tensor:
    usable = seen.usable(mechanism.name, mechanism.parent_kinds)
    result = torch.full(usable.shape, torch.nan, dtype=torch.float64)
    if usable.any():
        generator = torch_generator(0, "log_prob", mechanism.name)
        evidence = seen.value_and_parents(mechanism, usable)
        result[usable] = drawing_from(generator, mechanism.log_prob, *evidence).double()
        if not mechanism.kind.is_array:
            result[usable & (seen.values[mechanism.name] < mechanism.kind.low)] = -torch.inf
    return result
