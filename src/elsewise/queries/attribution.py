"""Why a case's outcome is unusual: Shapley values of each variable's noise."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elsewise.data.dataset import Data
from elsewise.errors import check_count
from elsewise.mechanisms.base import Mechanism, drawing_from
from elsewise.queries.answers import Answer, interval, with_diagnostics
from elsewise.queries.outcomes import Outcomes
from elsewise.randomness import torch_generator
from elsewise.scm.engine.worlds import Individuals
from elsewise.scm.model import CausalModel

_VALUES_AT_ONCE = 2**22
_MAX_ORDERINGS = 1_000_000


@with_diagnostics
@torch.no_grad()
def attribute(
    model: CausalModel,
    data: Data,
    outcome: str,
    *,
    event: Any = None,
    orderings: int = 256,
    draws: int | None = None,
    level: float = 0.9,
    seed: int = 0,
) -> Answer:
    """How much each variable's own noise moves each case's outcome from what is expected.

    The shares are in the outcome's units and sum to outcome − expected outcome. They are Shapley
    values (Budhathoki et al. 2022): a noise's share is how far revealing it moves the expected
    outcome, on average over the orders in which the noises could be revealed.

    Args:
        model: A fitted model.
        data: The cases to ask about. Missing values are inferred.
        outcome: The variable to look at.
        orderings: How many random orders of the variables to average over.
        event: Turns the outcome into a number: a label to count, or a function of its values.
        draws: How many for each case. By default up to 200, and fewer for large data.
        level: The probability that an interval holds the truth.
        seed: Seeds the draws.

    Returns:
        An answer whose table is indexed (row, variable), with the variable that explains most of
        the gap first in each row.

    >>> odd = patients[:1].assign(pressure=150)
    >>> ew.attribute(model, odd, "pressure").table.loc[0].index[0]
    'pressure'
    """
    check_count(orderings, "orderings", maximum=_MAX_ORDERINGS)
    outcomes = Outcomes(model, data, outcome, event, draws, level, seed, entries=100)
    query = outcomes.query
    names = [name for name in model.kinds if any(name in member for member in query.members)]
    shares = np.empty((len(outcomes.data), query.draws, len(names)))
    for batch in query.batches():
        by_member = [
            _shapley(cases, outcomes, names, orderings, seed) for cases in batch.individuals
        ]
        shares[batch.place] = batch.gather(by_member)
    ends = interval(shares.swapaxes(1, 2), level)
    ranking = np.argsort(
        -ends["estimate"] * np.sign(ends["estimate"].sum(1, keepdims=True)), axis=1
    )
    index = pd.MultiIndex.from_arrays(
        [outcomes.data.index.to_flat_index().repeat(len(names)), np.array(names)[ranking].ravel()],
        names=["row", "variable"],
    )
    table = pd.DataFrame(
        {end: np.take_along_axis(values, ranking, 1).ravel() for end, values in ends.items()}, index
    )
    return Answer(
        f"Each noise's share in how far {outcomes.label} is from its expectation", table, level
    )


def _shapley(
    cases: Individuals, outcomes: Outcomes, names: list[str], orderings: int, seed: int
) -> Tensor:
    """(entries, variables). An ordering turns a typical case into this one, noise by noise."""
    generator = torch_generator(seed, "attribution")
    typical = {
        name: _typical_noise(mechanism, orderings, generator)
        for name, mechanism in cases.equations.items()
    }
    # Each order is paired with its reverse, which steadies the average.
    keys = torch.rand((orderings + 1) // 2, len(typical), dtype=torch.float32, generator=generator)
    places = torch.cat([keys, -keys])[:orderings].argsort(1).argsort(1)
    width = sum(noise[0].numel() for noise in typical.values())
    shares = torch.zeros(len(cases.rows), len(names), dtype=torch.float64)
    for entries in torch.arange(len(cases.rows)).split(
        max(1, _VALUES_AT_ONCE // (orderings * width))
    ):
        entry = entries.repeat_interleave(orderings)
        ordering = torch.arange(orderings).repeat(len(entries))
        levels = []
        for revealed in range(len(typical) + 1):
            noises = {}
            for position, name in enumerate(typical):
                actual, is_revealed = (
                    cases.noise[name][entry],
                    places[ordering, position] < revealed,
                )
                noises[name] = torch.where(
                    is_revealed.view(-1, *[1] * (actual.ndim - 1)), actual, typical[name][ordering]
                )
            levels.append(
                outcomes.numbers(cases.with_noises(entry, noises).under({}).values[outcomes.name])
            )
        steps = torch.tensor(np.diff(levels, axis=0)).T.gather(1, places[ordering])
        shares[entries[:, None], torch.tensor([names.index(name) for name in typical])] = (
            steps.view(len(entries), orderings, -1).mean(1)
        )
    return shares


def _typical_noise(mechanism: Mechanism, count: int, generator: torch.Generator) -> Tensor:
    """Evenly spread over its distribution where it is one number, which steadies the average."""
    if drawing_from(generator, mechanism.sample_noise, 1).ndim > 1:
        return drawing_from(generator, mechanism.sample_noise, count)
    ordered = drawing_from(generator, mechanism.sample_noise, 64 * count).sort().values
    return ordered[32::64][torch.randperm(count, generator=generator)]
