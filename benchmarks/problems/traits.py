"""Named traits of random problems, and how a seed chooses among them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

CLEAN = "clean"
Traits = frozenset[str]


@dataclass(frozen=True)
class Menu:
    """What the problems of one family can be like. A trait of weight 0 comes only on request.

    Attributes:
        aspects: Every problem has one trait of each, drawn by weight.
        troubles: A problem has at most one of each. Their weights are probabilities.
        needs: The traits that a trait brings with it.
    """

    aspects: Sequence[Mapping[str, float]]
    troubles: Sequence[Mapping[str, float]]
    needs: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*(name for group in (*self.aspects, *self.troubles) for name in group), CLEAN]

    def draw(self, seed: int, wanted: Iterable[str] = ()) -> Traits:
        """The wanted traits, and random others. Wanting CLEAN keeps all other troubles out."""
        generator, wanted = np.random.default_rng([seed, 0]), list(wanted)
        if unknown := sorted(set(wanted) - set(self.names)):
            raise ValueError(f"No trait is called {unknown[0]!r}. There are: {self.names}.")
        traits = {own for trait in wanted for own in self._with_needs(trait)} - {CLEAN}
        if not self._is_possible(traits):
            raise ValueError(f"No problem has all of {sorted(traits)}.")
        groups = [{**group, "": 1 - sum(group.values())} for group in self.troubles]
        troubles = [_choose(group, generator) for group in groups]
        aspects = [_choose(group, generator) for group in self.aspects]
        for trait in filter(None, aspects if CLEAN in wanted else troubles + aspects):
            if self._is_possible(more := traits | self._with_needs(trait)):
                traits = more
        traits |= {next(iter(group)) for group in self.aspects if traits.isdisjoint(group)}
        is_clean = all(traits.isdisjoint(group) for group in self.troubles)
        return frozenset(traits | {CLEAN} if is_clean else traits)

    def _with_needs(self, trait: str) -> set[str]:
        return {trait}.union(*map(self._with_needs, self.needs.get(trait, ())))

    def _is_possible(self, traits: set[str]) -> bool:
        return all(len(traits & set(group)) < 2 for group in (*self.aspects, *self.troubles))


def _choose(weights: Mapping[str, float], generator: np.random.Generator) -> str:
    shares = np.array(list(weights.values()), float)
    return str(generator.choice(list(weights), p=shares / shares.sum()))


def which(names: Iterable[str], traits: Traits) -> str:
    """The one of `names` that is among the traits, or "" if none is."""
    return next((name for name in names if name in traits), "")


def size(
    ranges: Mapping[str, tuple[int, int]], traits: Traits, generator: np.random.Generator
) -> int:
    """A whole number in the range of the trait that the problem has, uniform in its logarithm."""
    low, high = ranges[which(ranges, traits)]
    return int(np.exp(generator.uniform(np.log(low + 1e-6), np.log(high + 1))))
