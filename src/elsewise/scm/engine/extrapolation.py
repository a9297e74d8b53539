"""Where a query leaves the training data."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from elsewise.diagnostics import ExtrapolationWarning, OutOfRangeWarning, warn
from elsewise.errors import listing
from elsewise.scm.engine.interventions import Interventions
from elsewise.scm.engine.worlds import Individuals, World, at
from elsewise.scm.state import Family, ModelState


class Extrapolation:
    """Gathers it over the batches and scenarios of one query, so that each variable warns once."""

    def __init__(self, state: ModelState, index: pd.Index, draws: int) -> None:
        self.state, self.index, self.draws = state, index, draws
        self._settings_outside: dict[str, dict[Hashable, float]] = defaultdict(dict)
        self._far_draws: dict[str, dict[Hashable, np.ndarray]] = defaultdict(dict)

    def note(
        self,
        scenario: Hashable,
        actions: Interventions,
        individuals: Sequence[Individuals],
        worlds: Sequence[World],
    ) -> None:
        if not actions:
            return
        for cases, world in zip(individuals, worlds, strict=True):
            self._note_settings(scenario, actions, world)
            self._note_parents(scenario, cases, world)

    def warn(self) -> None:
        for name, values in self._settings_outside.items():
            low, high = self.state.ranges[name]
            shown = ", ".join(dict.fromkeys(f"{value:g}" for value in values.values()))
            message = (
                f"do sets {name!r} to {shown}, outside its training range [{low:g}, {high:g}]. "
                "The answer is an extrapolation."
            )
            warn(OutOfRangeWarning(message, [name]))
        for name, counts in self._far_draws.items():
            if (is_far := np.max(list(counts.values()), axis=0) > self.draws / 2).any():
                message = (
                    f"The query takes the parents of {name!r} far from any training row, in rows "
                    f"{listing(self.index[is_far])}. Its answer there is an extrapolation."
                )
                warn(ExtrapolationWarning(message, [name], self.index[is_far]))

    def _note_settings(self, scenario: Hashable, actions: Interventions, world: World) -> None:
        for name, action in actions.items():
            if action and name in self.state.ranges and name in world.values:
                (low, high), values = self.state.ranges[name], world.values[name]
                if (outside := values[(values < low) | (values > high)]).numel():
                    self._settings_outside[name].setdefault(scenario, float(outside[0]))

    def _note_parents(self, scenario: Hashable, cases: Individuals, world: World) -> None:
        for name, mechanism in cases.equations.items():
            support = self.state.fitted[Family(name, tuple(mechanism.parent_kinds))].support
            if support is None or not world.is_recomputed[name].any():
                continue
            rows = at(world.is_recomputed[name])
            parents = {parent: world.values[parent][rows] for parent in mechanism.parent_kinds}
            if (far_rows := cases.rows[rows][support.excludes(parents)]).numel():
                counts = self._far_draws[name].setdefault(scenario, np.zeros(len(self.index), int))
                np.add.at(counts, far_rows.numpy(), 1)
