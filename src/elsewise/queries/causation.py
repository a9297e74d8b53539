"""Probabilities of necessity and sufficiency."""

from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.dataset import Data
from elsewise.errors import InputError
from elsewise.queries.answers import Answer, with_diagnostics
from elsewise.queries.intervals import COLUMNS, Target
from elsewise.queries.outcomes import Outcomes
from elsewise.scm.model import CausalModel, encoded


@with_diagnostics
def probabilities_of_causation(
    model: CausalModel,
    data: Data,
    outcome: str,
    treatment: str,
    treated: Any = 1,
    control: Any = 0,
    *,
    event: Any = None,
    draws: int | None = None,
    level: float = 0.9,
    seed: int = 0,
) -> Answer:
    """Three probabilities over the cases in `data`, beside their bounds (Tian and Pearl 2000).

    - necessity: among the treated with the outcome, that under control they would not have had it;
    - sufficiency: among controls without it, that if treated they would have had it;
    - both: among all, that they would have it if treated and not otherwise.

    An estimate rests on how the mechanism couples the two worlds, which no data can test.
    `lower_bound` and `upper_bound` hold under any coupling.

    Args:
        model: A fitted model.
        data: The cases to ask about. Missing values are inferred.
        outcome: The variable to look at.
        treatment: A categorical or ordinal variable.
        treated: Its label under treatment.
        control: Its label without.
        event: Turns the outcome into a number: a label to count, or a function of its values.
        draws: How many for each case. By default up to 200, and fewer for large data.
        level: The probability that an interval holds the truth.
        seed: Seeds the draws.

    Returns:
        An answer whose table has those three rows, and the bounds as two further columns.

    >>> answer = ew.probabilities_of_causation(
    ...     model, patients, "pressure", "treated", event=lambda pressure: pressure < 110
    ... )
    >>> list(answer.table.index)
    ['necessity', 'sufficiency', 'both']
    """
    outcomes = Outcomes(
        model, encoded(model, data), outcome, event, draws, level, seed, also=[treatment]
    )
    if not model.kinds[treatment].has_labels:
        raise InputError(
            f"{treatment!r} is {model.kinds[treatment]}, but the treatment must be categorical or "
            "ordinal."
        )
    observed = outcomes.scenario(None)
    arms = [outcomes.scenario({treatment: label}) for label in (treated, control)]
    received, with_it, without = outcomes.under([observed, *arms], codes_of={observed: treatment})
    if not np.isin([with_it, without], (0, 1)).all():
        raise InputError(
            f"{outcome!r} is not yes or no. Say what counts with event=: a label, or a function "
            "such as lambda y: y > 0."
        )
    is_treated, is_control = (
        received == code for code in model.kinds[treatment].encode(treatment, [treated, control])
    )

    def bounds(group: np.ndarray) -> np.ndarray:
        """Fréchet's, on how many of `group` the treatment decides the outcome for."""
        yes_if_treated, no_if_not = with_it[group].sum(), (1 - without[group]).sum()
        return np.array(
            [max(0, yes_if_treated + no_if_not - group.sum()), min(yes_if_treated, no_if_not)]
        )

    questions = {
        "necessity": (is_treated & (with_it == 1), bounds(is_treated)),
        "sufficiency": (is_control & (without == 0), bounds(is_control)),
        "both": (
            np.ones_like(is_treated),
            sum(map(bounds, (is_treated, is_control, ~is_treated & ~is_control))),
        ),
    }
    shares = [
        outcomes.intervals.for_mean(with_it * (1 - without), Target.among(among))
        for among, _ in questions.values()
    ]
    table = pd.DataFrame(shares, list(questions), COLUMNS)
    outcomes.warn_if_groups_are_absent()
    table[["lower_bound", "upper_bound"]] = [
        ends / (among.sum() or np.nan) for among, ends in questions.values()
    ]
    return Answer(
        f"Probabilities that {treatment} = {treated}, not {control}, causes {outcomes.label}",
        table.clip(0, 1),
        level,
    )
