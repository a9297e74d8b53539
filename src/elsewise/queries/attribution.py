"""Why a case's outcome is unusual: Shapley values of each variable's noise."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elsewise.data.dataset import Data
from elsewise.errors import check_count
from elsewise.mechanisms import Mechanism
from elsewise.queries.answers import Answer, interval
from elsewise.queries.outcomes import Outcomes
from elsewise.randomness import seeded
from elsewise.scm.engine.worlds import Individuals
from elsewise.scm.model import CausalModel

_VALUES_AT_ONCE = 2**22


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

    The shares are in the outcome's units and sum to outcome − expected outcome. The table is
    indexed (row, variable), with the variable that explains most of that gap first in each row.

    Args:
        orderings: How many random orders of the variables the Shapley values average over.
    """
    check_count(orderings, "orderings")
    outcomes = Outcomes(model, data, outcome, event, draws, level, seed, entries=100)
    names = [
        name
        for name in model.kinds
        if any(name in part.equations for part in outcomes.cohort.parts)
    ]
    shares = outcomes.cohort.each(lambda part: _shapley(part, outcomes, names, orderings, seed))
    ends = interval(shares.numpy().reshape(-1, outcomes.draws, len(names)).swapaxes(1, 2), level)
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
    with seeded(seed, "attribution"):
        typical = {
            name: _typical_noise(mechanism, orderings)
            for name, mechanism in cases.equations.items()
        }
        keys = torch.rand((orderings + 1) // 2, len(typical))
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
                own, is_revealed = cases.noise(name)[entry], places[ordering, position] < revealed
                noises[name] = torch.where(
                    is_revealed.view(-1, *[1] * (own.ndim - 1)), own, typical[name][ordering]
                )
            levels.append(
                outcomes.numbers(cases.with_noises(entry, noises).under({}).values[outcomes.name])
            )
        steps = torch.tensor(np.diff(levels, axis=0)).T.gather(1, places[ordering])
        shares[entries[:, None], torch.tensor([names.index(name) for name in typical])] = (
            steps.view(len(entries), orderings, -1).mean(1)
        )
    return shares


def _typical_noise(mechanism: Mechanism, count: int) -> Tensor:
    """Evenly spread over its distribution where it is one number, which steadies the average."""
    if mechanism.sample_noise(1).ndim > 1:
        return mechanism.sample_noise(count)
    return mechanism.sample_noise(64 * count).sort().values[32::64][torch.randperm(count)]
