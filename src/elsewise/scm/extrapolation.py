"""Where a query leaves the training data, by more than new rows from the same population do."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from elsewise.data.rows import Parents
from elsewise.diagnostics import ExtrapolationWarning, OutOfRangeWarning, warn
from elsewise.errors import row_listing
from elsewise.mechanisms import Mechanism
from elsewise.scm.engine.individuals import Individuals
from elsewise.scm.engine.interventions import Interventions
from elsewise.scm.engine.support import Support
from elsewise.scm.engine.worlds import World, is_missing
from elsewise.scm.state import Family, ModelState

# How often one variable may be warned of in rows like the training rows.
_FALSE_ALARMS = 0.002
# With this share of a query outside, it no longer matters whether chance put it there.
_LARGE_SHARE = 0.2
_UNSEEN_SHARE = 0.02
# A few draws of each row tell as much as all of them.
_DRAWS_LOOKED_AT = 9


class _Tally:
    """How many draws of each input row lay outside a support, far out, or at an unseen level."""

    def __init__(self, rows: int) -> None:
        self.rows, self.entries, self.expected_outside = rows, 0, 0.0
        # Made only when needed, as most tallies never count anything.
        self.counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(rows, np.int32))
        self.unseen_levels: dict[str, set[float]] = defaultdict(set)

    def add(self, rows: Tensor, scalars: Parents, support: Support) -> None:
        x = torch.stack(list(scalars.values()), 1)
        distances, is_outside = support.locate(x)
        is_far = distances > support.distance_exceeded(_FALSE_ALARMS / self.rows)
        is_unseen = support.has_unseen_level(x)
        self.expected_outside = float(support.outside_rate)
        for place, mask in {
            "outside": is_outside,
            "far": is_far,
            "unseen": is_unseen.any(1),
        }.items():
            if mask.any():
                np.add.at(self.counts[place], rows[mask].numpy(), 1)
        for column in is_unseen.any(0).nonzero()[:, 0].tolist():
            codes = x[is_unseen[:, column], column].unique()
            self.unseen_levels[list(scalars)[column]].update(codes.tolist())

    def rows_outside(self) -> np.ndarray:
        """Those far out; and those just outside, if there are more than chance explains."""
        shares = self._shares("outside")
        count = int(shares.sum())
        chance = special.bdtrc(count - 1, self.rows, self.expected_outside) if count else 1
        is_far = self._shares("far") > 0.5
        if shares.mean() >= _LARGE_SHARE or chance < _FALSE_ALARMS:
            return is_far | _most_affected(shares)
        return is_far

    def rows_unseen(self) -> np.ndarray:
        shares = self._shares("unseen")
        return _most_affected(shares) if shares.mean() >= _UNSEEN_SHARE else shares > 0.5

    def _shares(self, place: str) -> np.ndarray:
        """Of each row's draws. As many are looked at in every row."""
        return self.counts.get(place, np.zeros(self.rows)) * (self.rows / self.entries)


@dataclass
class _Settings:
    """How many of the values that one scenario sets lie beyond a range, and the farthest."""

    low: float
    high: float
    entries: int = 0
    beyond: int = 0
    farthest: float = math.nan

    def add(self, values: Tensor) -> None:
        self.entries += len(values)
        # A range that was worked out from its middle and reach may be off by rounding.
        beyond = values[self._excess(values) > 1e-9 * (self.high - self.low)]
        if len(beyond):
            candidates = torch.cat([beyond, beyond.new_tensor([self.farthest])])
            self.farthest = float(candidates[self._excess(candidates).nan_to_num().argmax()])
            self.beyond += len(beyond)

    @property
    def is_largely_beyond(self) -> bool:
        return self.beyond >= _LARGE_SHARE * self.entries

    def _excess(self, values: Tensor) -> Tensor:
        return torch.maximum(self.low - values, values - self.high)


Tallies = dict[str, dict[Hashable, _Tally]]
"""For each variable, one for each scenario."""


class Extrapolation:
    """Gathers it over the batches and scenarios of one query, so that each cause warns once."""

    def __init__(self, state: ModelState, index: pd.Index) -> None:
        self.state, self.index = state, index
        self._settings: Tallies = defaultdict(dict)
        self._observed_values: Tallies = defaultdict(dict)
        self._observed_parents: Tallies = defaultdict(dict)
        self._new_parents: Tallies = defaultdict(dict)
        # By the variable that is set, and the one whose training rows give the range.
        self._ranges: dict[tuple[str, str], dict[Hashable, _Settings]] = defaultdict(dict)

    def note(
        self,
        scenario: Hashable,
        actions: Interventions,
        individuals: Sequence[Individuals],
        worlds: Sequence[World],
    ) -> None:
        for cases, world in zip(individuals, worlds, strict=True):
            if cases.draws.min() >= _DRAWS_LOOKED_AT:
                continue
            for name, action in actions.items():
                if action and name in self.state.ranges and name in world.values:
                    self._note_setting(scenario, name, cases, world)
            if actions:
                self.note_observed(scenario, cases, world.is_recomputed)
                self.note_reached(scenario, cases, world, world.is_recomputed)
            else:
                self.note_reached(scenario, cases, world, _predicted_from_given(cases, world))

    def note_observed(
        self, scenario: Hashable, cases: Individuals, is_used: Mapping[str, Tensor]
    ) -> None:
        """The entries whose noise `is_used`, and so is recovered from the rows as they are."""
        for name, mechanism in cases.equations.items():
            mask = is_used[name]
            if mask.any():
                mask = mask & cases.factual.usable(name, mechanism.parent_kinds)
            own, parents = self.state.supports.get(name), self._support_of_parents(mechanism)
            values = cases.factual.values
            self._add(self._observed_values[name], scenario, cases, mask, {name: values[name]}, own)
            given = {parent: values[parent] for parent in mechanism.parent_kinds}
            self._add(self._observed_parents[name], scenario, cases, mask, given, parents)

    def note_reached(
        self, scenario: Hashable, cases: Individuals, world: World, is_used: Mapping[str, Tensor]
    ) -> None:
        """The entries whose mechanism `is_used` on the parents that `world` gives it."""
        for name, mechanism in cases.equations.items():
            parents = {parent: world.values[parent] for parent in mechanism.parent_kinds}
            support = self._support_of_parents(mechanism)
            self._add(self._new_parents[name], scenario, cases, is_used[name], parents, support)

    def warn(self) -> None:
        out_of_range: set[str] = set()
        for name, owner in self._ranges:
            if name not in out_of_range and self._warn_of_settings(name, owner):
                out_of_range.add(name)
        for name in self.state.kinds:
            self._warn_of_unseen_levels(name)
            self._warn_of_far_rows(name)

    def _support_of_parents(self, mechanism: Mechanism) -> Support | None:
        return self.state.fitted[Family(mechanism.name, tuple(mechanism.parent_kinds))].support

    def _add(
        self,
        tallies: dict[Hashable, _Tally],
        scenario: Hashable,
        cases: Individuals,
        mask: Tensor,
        values: Parents,
        support: Support | None,
    ) -> None:
        if scenario not in tallies:
            tallies[scenario] = _Tally(len(self.index))
        tally, is_looked_at = tallies[scenario], cases.draws < _DRAWS_LOOKED_AT
        tally.entries += int(is_looked_at.sum())
        if support is not None and (entries := (mask & is_looked_at).nonzero()[:, 0]).numel():
            scalars = {name: value[entries] for name, value in values.items() if value.ndim == 1}
            tally.add(cases.rows[entries], scalars, support)

    def _note_setting(
        self, scenario: Hashable, name: str, cases: Individuals, world: World
    ) -> None:
        values, support = world.values[name], self.state.supports.get(name)
        everywhere = torch.ones_like(values, dtype=torch.bool)
        self._add(self._settings[name], scenario, cases, everywhere, {name: values}, support)
        ranges: dict[str, Sequence[float]] = {name: self.state.ranges[name]}
        # A child that was recorded in only some rows knows a narrower range.
        for child, mechanism in cases.equations.items():
            if name in mechanism.parent_kinds and world.is_recomputed[child].any():
                scalars = [one for one, kind in mechanism.parent_kinds.items() if not kind.is_array]
                support = self._support_of_parents(mechanism)
                if support and (known := support.range_of(scalars.index(name))):
                    ranges[child] = known
        for owner, (low, high) in ranges.items():
            settings = self._ranges[name, owner].setdefault(scenario, _Settings(low, high))
            settings.add(values[cases.draws < _DRAWS_LOOKED_AT])

    def _warn_of_settings(self, name: str, owner: str) -> bool:
        """A shift of every row takes the outermost few just out of range, which is no news."""

        def is_unusual(scenario: Hashable) -> bool:
            is_known, tally = name in self.state.supports, self._settings[name][scenario]
            return owner == name and (not is_known or bool(tally.rows_outside().any()))

        found = [
            settings
            for scenario, settings in self._ranges[name, owner].items()
            if settings.beyond and (settings.is_largely_beyond or is_unusual(scenario))
        ]
        if found:
            shown = ", ".join(dict.fromkeys(f"{settings.farthest:g}" for settings in found))
            rows = "" if owner == name else f" in the rows that {owner!r} was fitted on"
            message = (
                f"do sets {name!r} to {shown}, outside its training range [{found[0].low:g}, "
                f"{found[0].high:g}]{rows}. The answer is an extrapolation. Stay within that "
                "range, or fit on rows that reach further."
            )
            warn(OutOfRangeWarning(message, dict.fromkeys([name, owner])))
        return bool(found)

    def _warn_of_unseen_levels(self, name: str) -> None:
        tallies = [
            tally
            for group in (self._observed_values, self._observed_parents, self._new_parents)
            for tally in group[name].values()
            if tally.unseen_levels and tally.rows_unseen().any()
        ]
        if not tallies:
            return
        levels = {
            f"{variable} = {self.state.kinds[variable].labels[int(code)]!r}": variable
            for tally in tallies
            for variable, codes in tally.unseen_levels.items()
            for code in sorted(codes)
        }
        shown = ", ".join(list(levels)[:5]) + (" and others" if len(levels) > 5 else "")
        rows = self.index[self._any(tally.rows_unseen() for tally in tallies)]
        message = (
            f"No training row shows {name!r} with {shown}, so its answer in {row_listing(rows)} "
            "is an extrapolation from other levels. Fit on rows that do, or leave that level out."
        )
        warn(ExtrapolationWarning(message, dict.fromkeys([name, *levels.values()]), rows))

    def _warn_of_far_rows(self, name: str) -> None:
        look = "Check those rows for errors, or fit on rows like them."
        ask_less = "Ask about a smaller change or other cases, or fit on rows that reach further."
        causes = [
            (self._observed_parents, f"The observed parents of {name!r} are", look),
            (self._observed_values, f"The observed value of {name!r} is", look),
            (self._new_parents, f"The query takes the parents of {name!r}", ask_less),
        ]
        is_named = np.zeros(len(self.index), bool)
        for tallies, cause, remedy in causes:
            is_far = self._any(one.rows_outside() for one in tallies[name].values() if one.counts)
            if (is_far & ~is_named).any():
                rows = self.index[is_far & ~is_named]
                message = (
                    f"{cause} far from any training row, in {row_listing(rows)}. Its answer there "
                    f"is an extrapolation. {remedy}"
                )
                warn(ExtrapolationWarning(message, [name], rows))
            is_named |= is_far

    def _any(self, masks: Iterable[np.ndarray]) -> np.ndarray:
        return np.logical_or.reduce([np.zeros(len(self.index), bool), *masks])


def _most_affected(shares: np.ndarray) -> np.ndarray:
    return shares > shares.max() / 2


def _predicted_from_given(cases: Individuals, world: World) -> dict[str, Tensor]:
    """With nothing set, only a given parent can be out of place: the rest are the model's own."""
    masks = {}
    for name, mechanism in cases.equations.items():
        has_given = torch.zeros_like(world.is_recomputed[name])
        if world.is_recomputed[name].any():
            for parent in mechanism.parent_kinds:
                has_given |= ~is_missing(cases.factual.values[parent])
        masks[name] = world.is_recomputed[name] & has_given
    return masks
