"""Where a query leaves the training data."""

from collections.abc import Sequence

import pandas as pd
import torch

from elsewise.diagnostics import ExtrapolationWarning, warn
from elsewise.errors import listing
from elsewise.scm.engine.batch import Cohort
from elsewise.scm.engine.interventions import Interventions
from elsewise.scm.engine.worlds import Individuals, World, at
from elsewise.scm.fitting import Family
from elsewise.scm.state import ModelState


class Extrapolation:
    """Gathers it over the pieces of one query, so that each variable warns once.

    Attributes:
        outside: For each variable that is set beyond its training range, one such value.
    """

    def __init__(self, state: ModelState, actions: Interventions, index: pd.Index) -> None:
        self.state, self.actions, self.index = state, actions, index
        self.outside: dict[str, float] = {}
        self._far_draws = {name: torch.zeros(len(index)) for name in state.kinds}
        self._entries = dict.fromkeys(state.kinds, 0)

    def note(self, cohort: Cohort, worlds: Sequence[World]) -> None:
        for part, world in zip(cohort.parts, worlds, strict=True) if self.actions else ():
            self._note_settings(world)
            self._note_parents(part, world)

    def warn(self) -> None:
        for name, value in self.outside.items():
            low, high = self.state.ranges[name]
            warn(
                ExtrapolationWarning(
                    f"do sets {name!r} to {value:g}, outside its training range [{low:g}, {high:g}]. "
                    "The answer is an extrapolation.",
                    [name],
                )
            )
        for name, counts in self._far_draws.items():
            if (rows := counts > self._entries[name] / len(self.index) / 2).any():
                warn(
                    ExtrapolationWarning(
                        f"The query takes the parents of {name!r} far from any training row, in rows "
                        f"{listing(self.index[rows.numpy()])}. Its answer there is an extrapolation.",
                        [name],
                    )
                )

    def _note_settings(self, world: World) -> None:
        for name, (low, high) in self.state.ranges.items():
            if self.actions.get(name) and name in world.values:
                values = world.values[name]
                if (outside := values[(values < low) | (values > high)]).numel():
                    self.outside.setdefault(name, float(outside[0]))

    def _note_parents(self, part: Individuals, world: World) -> None:
        for name, mechanism in part.equations.items():
            self._entries[name] += len(part.rows)
            support = self.state.fitted[Family(name, tuple(mechanism.parent_kinds))].support
            if support is not None and world.is_recomputed[name].any():
                rows = at(world.is_recomputed[name])
                far = support.excludes(
                    {parent: world.values[parent][rows] for parent in mechanism.parent_kinds}
                )
                self._far_draws[name] += part.rows[rows][far].bincount(minlength=len(self.index))
