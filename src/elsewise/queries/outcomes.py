"""One variable of the same cases, in any world that a question asks for."""

from collections.abc import Collection
from typing import Any

import networkx as nx
import numpy as np
import torch

from elsewise.data.dataset import Data, Dataset
from elsewise.data.kinds import Kind, missing_rows
from elsewise.diagnostics import UncertaintyWarning, warn
from elsewise.errors import InputError, check_count, check_known, check_level
from elsewise.scm.engine.batch import Cohort, observed_world, warn_of_low_sample_size
from elsewise.scm.engine.extrapolation import Extrapolation
from elsewise.scm.engine.interventions import Do
from elsewise.scm.engine.query import array_values
from elsewise.scm.engine.worlds import World
from elsewise.scm.model import CausalModel, checked_cases

_ENTRIES, _MAX_DRAWS = 200_000, 200
_MAX_ARRAY_VALUES = 2**26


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
        entries: int = _ENTRIES,
        also: Collection[str] = (),
    ) -> None:
        self.data = checked_cases(model, data)
        check_level(level)
        check_known([outcome, *also], model.kinds, "the graph")
        self.model = model
        self.name = outcome
        self.kind = model.kinds[outcome]
        self.event = event
        if event is None and not self.kind.is_numeric:
            raise InputError(
                f"{outcome!r} is {self.kind}, not a number. Say what to count with event=: a "
                "label or a function."
            )
        if event is not None and not callable(event):
            self.kind.encode(outcome, [event])
        members = len(model.state.members)
        if members == 1 and model.rows_used.any():
            warn(
                UncertaintyWarning(
                    "These intervals leave out the uncertainty of the fit itself. Fit with ensemble= "
                    "to include it."
                )
            )
        if draws is not None:
            check_count(draws, "draws")
        rows = model._with_readings(self.data)
        kinds = _relevant_kinds(model, rows, [outcome, *also])
        room = _MAX_ARRAY_VALUES // max(1, len(rows) * array_values(kinds.values()))
        usual = min(_MAX_DRAWS, max(min(members, 20), entries // len(rows)), max(1, room))
        self.draws = draws or usual
        if self.draws > room:
            raise InputError(
                f"This question holds every row's images or vectors for each draw, at most "
                f"{_MAX_ARRAY_VALUES:,} values. Ask about fewer rows, or for fewer draws."
            )
        equations = [
            {name: own for name, own in member.items() if name in kinds}
            for member in model.state.members
        ]
        with torch.no_grad():
            cohort = Cohort.observed(
                equations, observed_world(rows, kinds), rows.index, self.draws, seed
            )
        warn_of_low_sample_size(cohort.effective_sample_size, rows.index)
        self.cohort = cohort.leading_to(outcome, *also)

    @torch.no_grad()
    def worlds(
        self,
        do: Do | None,
        reference: list[World] | None = None,
        held: Collection[tuple[str, str]] = (),
    ) -> list[World]:
        """The `held` edges carry their values from `reference`."""
        actions = self.model._actions(do, self.data.index)
        worlds = [
            part.under(actions, reference[own] if reference else None, held)
            for own, part in enumerate(self.cohort.parts)
        ]
        doubts = Extrapolation(self.model.state, actions, self.data.index)
        doubts.note(self.cohort, worlds)
        doubts.warn()
        return worlds

    def of(self, worlds: list[World]) -> np.ndarray:
        """(rows, draws)."""
        return self.numbers(
            self.cohort.gather([world.values[self.name] for world in worlds])
        ).reshape(-1, self.draws)

    def under(self, do: Do | None) -> np.ndarray:
        return self.of(self.worlds(do))

    def numbers(self, codes: torch.Tensor) -> np.ndarray:
        values = np.asarray(self.kind.decode(codes.contiguous().numpy()))
        if self.event is not None:
            values = (
                np.asarray(self.event(values)) if callable(self.event) else values == self.event
            )
        if values.shape != (len(codes),) or values.dtype.kind in "US":
            raise InputError(f"event must give one number for each value of {self.name!r}.")
        return values.astype(float)

    @property
    def label(self) -> str:
        if self.event is None:
            return self.name
        return (
            f"the event in {self.name}"
            if callable(self.event)
            else f"P({self.name} = {self.event})"
        )


def _relevant_kinds(model: CausalModel, data: Dataset, names: list[str]) -> dict[str, Kind]:
    """An array that is no cause of `names` matters only as evidence on missing causes."""
    union = nx.compose_all(model.state.graphs)
    causes = set(names).union(*(nx.ancestors(union, name) for name in names))
    if not array_values(kind for name, kind in model.kinds.items() if name not in causes):
        return model.kinds
    kinds = {name: kind for name, kind in model.kinds.items() if name in causes}
    is_complete = all(
        name in data and not missing_rows(kind.encode(name, data[name])).any()
        for name, kind in kinds.items()
    )
    return kinds if is_complete else model.kinds


def described(do: Do | None) -> str:
    settings = [
        f"{name} = {value!s}" if np.isscalar(value) else f"a change in {name}"
        for name, value in (do or {}).items()
    ]
    return ", ".join(settings) or "as observed"
