"""Natural direct and indirect effects."""

from collections.abc import Collection
from itertools import product
from typing import Any

import pandas as pd

from elsewise.data.dataset import Data
from elsewise.errors import InputError, check_known, listing
from elsewise.queries.answers import Answer, population_mean
from elsewise.queries.outcomes import Outcomes, described
from elsewise.scm.engine.interventions import Do
from elsewise.scm.model import CausalModel


def mediation(
    model: CausalModel,
    data: Data,
    outcome: str,
    do: Do,
    versus: Do | None = None,
    *,
    mediators: Collection[str] | None = None,
    event: Any = None,
    draws: int | None = None,
    level: float = 0.9,
    seed: int = 0,
) -> Answer:
    """Split an effect into the part that bypasses the `mediators` and the part through them.

        direct = Y(do, M(versus)) − Y(versus);  indirect = Y(do) − Y(do, M(versus))

    By default every other variable is a mediator. The other arguments are as in `effect`.
    """
    outcomes = Outcomes(model, data, outcome, event, draws, level, seed)
    control, treated = outcomes.worlds(versus), outcomes.under(do)
    ends = {*do, *(versus or ()), outcome}
    if mediators is None:
        mediators = set(model.kinds) - ends
    elif isinstance(mediators, str):
        mediators = [mediators]
    check_known(mediators, model.kinds, "the graph")
    if ends & set(mediators):
        raise InputError(
            f"{listing(ends & set(mediators))} is set or is the outcome, so it cannot be a "
            "mediator."
        )
    crossed = outcomes.of(outcomes.worlds(do, control, set(product(mediators, model.kinds))))
    baseline = outcomes.of(control)
    parts = {
        "total": treated - baseline,
        "direct": crossed - baseline,
        "indirect": treated - crossed,
    }
    table = pd.DataFrame({name: population_mean(change, level) for name, change in parts.items()}).T
    return Answer(
        f"Natural effects on {outcomes.label} of {described(do)} versus {described(versus)}",
        table,
        level,
    )
