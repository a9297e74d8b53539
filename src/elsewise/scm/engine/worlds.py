"""Abduct, act, predict: the same individuals in any number of worlds."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.base import Parents, take
from elsewise.randomness import seeded
from elsewise.scm.engine.interventions import Interventions

Equations = Mapping[str, Mechanism]
"""One concrete model: a mechanism for each variable, causes first."""


@dataclass
class World:
    """Codes for each variable. NaN stands for a value that nothing has pinned down."""

    values: dict[str, Tensor] = field(default_factory=dict)
    is_set: dict[str, Tensor] = field(default_factory=dict)
    is_recomputed: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor) -> "World":
        return World(take(self.values, rows), take(self.is_set, rows))

    def usable(self, name: str, parents: Iterable[str]) -> Tensor:
        """The rows that tell of a mechanism: all of its values are there, and nothing set it."""
        gaps = [is_missing(self.values[own]) for own in (name, *parents)]
        return ~torch.stack([self.is_set[name], *gaps]).any(0)


def is_missing(value: Tensor) -> Tensor:
    return value.isnan() if value.ndim == 1 else is_missing(value[:, 0])


def differs(first: Tensor, second: Tensor) -> Tensor:
    unequal = first != second
    return unequal if unequal.ndim == 1 else unequal.flatten(1).any(1)


def at(mask: Tensor) -> Tensor | slice:
    """An index for the rows in `mask` that copies nothing when they are all of them."""
    return slice(None) if mask.all() else mask


@dataclass
class Individuals:
    """Cases under one set of equations. Each variable's noise is recovered once, when needed.

    Attributes:
        factual: Complete, except for values with no evidence at or below them.
        rows: The input row of each entry.
        block: How many entries make one draw of all input rows.
    """

    equations: Equations
    factual: World
    rows: Tensor
    block: int
    seed: int
    _noises: dict[str, Tensor] = field(default_factory=dict)

    def noise(self, name: str) -> Tensor:
        """Recovered where the value tells of it, and from the prior elsewhere."""
        if name not in self._noises:
            mechanism, told = self.equations[name], self._tells_of_noise(name)
            with seeded(self.seed, "noise", name):
                if told.all():
                    noise = mechanism.abduct(*self._evidence(name, told))
                else:
                    noise = mechanism.sample_noise(len(told))
                    if told.any():
                        noise[told] = mechanism.abduct(*self._evidence(name, told)).to(noise)
            self._noises[name] = noise
        return self._noises[name]

    def leading_to(self, *names: str) -> "Individuals":
        """Only these variables and their causes, so that nothing else is computed."""
        kept = set(names)
        for name in reversed(list(self.equations)):
            if name in kept:
                kept.update(self.equations[name].parent_kinds)
        return replace(
            self, equations={name: own for name, own in self.equations.items() if name in kept}
        )

    def with_noises(self, entries: Tensor, noises: dict[str, Tensor]) -> "Individuals":
        """Others under the same experiments as `entries`, with these noises or new ones."""
        blank = World()
        for name in self.equations:
            blank.is_set[name] = self.factual.is_set[name][entries]
            blank.values[name] = self.factual.values[name][entries]
            blank.values[name][~blank.is_set[name]] = torch.nan
        return replace(self, factual=blank, rows=self.rows[entries], _noises=noises)

    def under(
        self,
        do: Interventions,
        reference: World | None = None,
        held: Collection[tuple[str, str]] = (),
    ) -> World:
        """The world under `do`. A `held` (parent, child) edge takes its value from `reference`."""
        world = World()
        for name, mechanism in self.equations.items():
            value = self.factual.values[name]
            is_set = self.factual.is_set[name]
            action = do.get(name)
            stale = torch.zeros_like(is_set)
            if action is None or action.function is not None:
                parents = {parent: world.values[parent] for parent in mechanism.parent_kinds}
                if reference is not None:
                    pinned = [parent for parent in parents if (parent, name) in held]
                    parents |= {parent: reference.values[parent] for parent in pinned}
                stale = is_missing(value)
                for parent, new in parents.items():
                    if new is not self.factual.values[parent]:
                        stale = stale | differs(new, self.factual.values[parent])
                if name in do and action is None:
                    stale, is_set = stale | is_set, torch.zeros_like(is_set)
                stale = stale & ~is_set
                if stale.any():
                    fresh = self._recomputed(name, stale, take(parents, at(stale)))
                    value = fresh if stale.all() else value.index_put((stale,), fresh.to(value))
            if action is not None:
                with seeded(self.seed, "do", name):
                    value = action.apply(self.rows, value, self.block)
                    is_set = torch.ones_like(is_set)
            world.values[name], world.is_set[name], world.is_recomputed[name] = value, is_set, stale
        return world

    def draws_noise(self, name: str, among: Tensor) -> bool:
        """Whether the noise of any of these entries is a draw, and not the only possible one."""
        if not among.any():
            return False
        if not self._tells_of_noise(name)[among].all():
            return True
        return bool(self.equations[name].is_ambiguous(*self._evidence(name, among)).any())

    def _recomputed(self, name: str, mask: Tensor, parents: Parents) -> Tensor:
        mechanism, told = self.equations[name], self._tells_of_noise(name)
        if not (mechanism.can_carry and told[mask].any()):
            return mechanism.generate(self.noise(name)[at(mask)], parents)
        seen = told[mask]
        carried = mechanism.carry(*self._evidence(name, mask & told), take(parents, at(seen)))
        if seen.all():
            return carried
        # A row's answer must not depend on which other rows are complete.
        fresh = carried.new_empty(len(seen), *carried.shape[1:])
        fresh[seen] = carried
        fresh[~seen] = self._recomputed(name, mask & ~told, take(parents, ~seen))
        return fresh

    def _tells_of_noise(self, name: str) -> Tensor:
        return ~(is_missing(self.factual.values[name]) | self.factual.is_set[name])

    def _evidence(self, name: str, mask: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        rows, values = at(mask), self.factual.values
        return values[name][rows], {
            parent: values[parent][rows] for parent in self.equations[name].parent_kinds
        }
