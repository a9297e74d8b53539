"""One way to ask for any local score, which remembers its answers."""

from typing import NamedTuple

import numpy as np

from elsewise.discovery.compiling import call_at, callback, compiled
from elsewise.discovery.scores import changes, regression, tables
from elsewise.discovery.scores.local import ADDITIVE, MULTINOMIAL, Score

_MAX_SLOTS = 1 << 20


class Scorer(NamedTuple):
    """A score with its compiled function, and a cache that threads share.

    Attributes:
        codes: (d, d) random numbers. A family's key is the XOR of its members' (Zobrist 1970).
        slots: (2ᵏ, 2) the bits of a value, and those XOR its key. A slot that two threads tore
            then matches no key (Hyatt and Mann 2002), so no lock is needed.
    """

    score: Score
    address: int
    codes: np.ndarray
    slots: np.ndarray

    @classmethod
    def of(cls, score: Score) -> "Scorer":
        module = changes if score.has_conditions else regression
        function = module.linear_score
        if score.likelihood == ADDITIVE:
            function = module.additive_score
        elif score.likelihood == MULTINOMIAL:
            function = tables.multinomial_score
        variables = len(score.widths)
        address = callback(function, score, 0, np.zeros(0, np.int64)).address
        codes = np.random.default_rng(0).integers(1, 2**63, (variables, variables))
        slots = np.zeros((min(16 << variables, _MAX_SLOTS), 2), np.int64)
        return cls(score, address, codes, slots)


@compiled
def local_score(scorer: Scorer, child: int, parents: np.ndarray) -> float:
    """`parents` is an int64 array in rising order, so that rounding cannot depend on the caller."""
    key = scorer.codes[child, child]
    for parent in parents:
        key ^= scorer.codes[child, parent]
    slot = key & (len(scorer.slots) - 1)
    bits = scorer.slots[slot, 0]
    if bits ^ scorer.slots[slot, 1] == key:
        return np.int64(bits).view(np.float64)
    value = call_at(scorer.address, scorer.score, child, parents)
    value += len(parents) * scorer.score.log_odds
    bits = np.float64(value).view(np.int64)
    scorer.slots[slot, 0], scorer.slots[slot, 1] = bits, bits ^ key
    return value


@compiled
def score_table(
    scorer: Scorer, child: int, candidates: np.ndarray, barred: int, required: int, reach: float
) -> np.ndarray:
    """The score of every subset of `candidates`, which are in rising order, by bit mask.

    A set is hopeless if one of its subsets outscores it by `reach`. A set that is one larger than
    only hopeless sets is left at −∞ unscored.
    """
    sets = 1 << len(candidates)
    table, best_within = np.empty(sets), np.empty(sets)
    parents = np.empty(len(candidates), np.int64)
    for mask in range(sets):
        table[mask] = best_within[mask] = -np.inf
        if mask & barred or mask & required != required:
            continue
        count, has_hope = 0, mask == required
        for bit in range(len(candidates)):
            if mask >> bit & 1:
                parents[count] = candidates[bit]
                count += 1
                smaller = mask ^ 1 << bit
                has_hope |= table[smaller] > best_within[smaller] - reach
                if best_within[smaller] > best_within[mask]:
                    best_within[mask] = best_within[smaller]
        if has_hope:
            table[mask] = local_score(scorer, child, parents[:count])
            if table[mask] > best_within[mask]:
                best_within[mask] = table[mask]
    return table
