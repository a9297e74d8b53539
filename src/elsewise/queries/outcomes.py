"""One variable of the same cases, in any worlds that a question asks for."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from elsewise.data.dataset import Data
from elsewise.diagnostics import UncertaintyWarning, warn
from elsewise.errors import InputError, check_known, check_level
from elsewise.scm.engine.batch import array_values
from elsewise.scm.engine.interventions import Do
from elsewise.scm.engine.query import Query, Scenario, relevant_kinds
from elsewise.scm.engine.worlds import Edges
from elsewise.scm.model import CausalModel, checked_cases

_USUAL_ENTRIES, _MAX_USUAL_DRAWS = 200_000, 200
_USUAL_ARRAY_VALUES = 2**26
_MEMBERS_ALWAYS_DRAWN = 20


class Outcomes:
    """The noise is recovered once, so each further world costs one pass over the outcome's causes.

    Args:
        event: Turns the outcome into a number: a label to count, or a function of its values.
        entries: About how many rows × draws to take by default.
        also: Other variables that the question reads.
    """

    def __init__(
        self,
        model: CausalModel,
        data: Data,
        outcome: str,
        event: Any,
        draws: int | None,
        level: float,
        seed: int,
        entries: int = _USUAL_ENTRIES,
        also: Collection[str] = (),
    ) -> None:
        self.data = checked_cases(model, data)
        check_level(level)
        wanted = [outcome, *also]
        check_known(wanted, model.kinds, "the graph")
        self.model, self.name, self.event = model, outcome, event
        self.kind = model.kinds[outcome]
        if event is None and not self.kind.is_numeric:
            raise InputError(
                f"{outcome!r} is {self.kind}, not a number. Say what to count with event=: a "
                "label or a function."
            )
        if event is not None and not callable(event):
            self.kind.encode(outcome, [event])
        members, rows = len(model.state.members), model.with_readings(self.data)
        if members == 1 and model.rows_used.any():
            message = (
                "These intervals leave out the uncertainty of the fit itself. Fit with ensemble= "
                "to include it."
            )
            warn(UncertaintyWarning(message))
        if draws is None:
            values = len(rows) * array_values(relevant_kinds(model.state, rows, wanted).values())
            affordable = min(entries // len(rows), _USUAL_ARRAY_VALUES // max(1, values))
            draws = min(_MAX_USUAL_DRAWS, max(min(members, _MEMBERS_ALWAYS_DRAWN), affordable))
        self.query = Query.about(model.state, rows, draws, seed, wanted)

    def scenario(
        self, do: Do | None, reference: Scenario | None = None, held: Edges = ()
    ) -> Scenario:
        return Scenario(self.model.parse_do(do, self.data.index), reference, held)

    def under(
        self, scenarios: Sequence[Scenario], codes_of: Mapping[Scenario, str] | None = None
    ) -> list[np.ndarray]:
        """The outcome in each, shaped (rows, draws); or the codes of the variable in `codes_of`."""
        tables = {scenario: np.empty((len(self.data), self.query.draws)) for scenario in scenarios}
        for batch, scenario, worlds in self.query.worlds(*scenarios):
            if codes_of and scenario in codes_of:
                values = batch.values(codes_of[scenario], worlds).numpy()
            else:
                values = self.numbers(batch.values(self.name, worlds).flatten(0, 1))
            tables[scenario][batch.place] = values.reshape(len(batch.rows), -1)
        return list(tables.values())

    def numbers(self, codes: torch.Tensor) -> np.ndarray:
        values = np.asarray(self.kind.decode(codes.contiguous().numpy()))
        if callable(self.event):
            values = np.asarray(self.event(values))
        elif self.event is not None:
            values = values == self.event
        if values.shape != (len(codes),) or values.dtype.kind in "US":
            raise InputError(f"event must give one number for each value of {self.name!r}.")
        return values.astype(float)

    @property
    def label(self) -> str:
        if self.event is None:
            return self.name
        if callable(self.event):
            return f"the event in {self.name}"
        return f"P({self.name} = {self.event})"


def described(do: Do | None) -> str:
    settings = [
        f"{name} = {value!s}" if np.isscalar(value) else f"a change in {name}"
        for name, value in (do or {}).items()
    ]
    return ", ".join(settings) or "as observed"
