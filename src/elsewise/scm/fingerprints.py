"""Short hashes of training rows, by which `check` knows them again."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats

from elsewise.data.cases import Cases

_KEPT = 4096
# A hash has this many bits more than it takes to number the rows, so one stranger in 1,000 matches.
_SPARE_BITS = 10
# A hash must be shared by 2⁶ possible rows, or trying them all would give its row away.
_HIDING_BITS = 6
_FALSE_ALARMS = 1e-4
_WHOLE_HASH = 64


@dataclass
class Fingerprints:
    """The smallest hashes, which are a random sample that any other table's can be compared with.

    Attributes:
        bits: Of each hash. Earlier files hold whole hashes, which leave out columns of labels.
        chance: How often a new row matches one. Earlier files do not say.
    """

    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    bits: int = _WHOLE_HASH
    chance: float | None = None

    @classmethod
    def of(cls, cases: Cases) -> "Fingerprints":
        codes, numbering = _codes(cases, with_labels=True), len(cases).bit_length()
        variety = sum(_bits_to_write(codes[name].to_numpy()) for name in codes)
        bits = min(numbering + _SPARE_BITS, int(variety) - _HIDING_BITS)
        if bits < numbering:
            # Nearly any row would match.
            return cls()
        hashes = _hashes(codes, bits)
        return cls(np.unique(hashes)[:_KEPT], bits, _chance_of_repeating(hashes))

    def share_in(self, cases: Cases, trained_on: int) -> float:
        """About what share of `cases` are training rows. Zero if ties could explain the matches."""
        codes = _codes(cases, with_labels=self.bits < _WHOLE_HASH)
        if not self.hashes.size or codes.empty:
            return 0.0
        hashes, chance = _hashes(codes, self.bits), self.chance
        if chance is None:
            chance = _chance_of_repeating(hashes) * max(1, trained_on / len(hashes))
            chance, bound = 0.0, min(_upper_bound(chance, len(hashes)), 0.5)
        else:
            bound = _upper_bound(chance, max(trained_on, len(self.hashes)))
        comparable = hashes[hashes <= self.hashes.max()]
        # Copies of one row are one piece of evidence.
        is_known = np.isin(np.unique(comparable), self.hashes)
        if stats.binom.sf(is_known.sum() - 1, len(is_known), bound) > _FALSE_ALARMS:
            return 0.0
        return max(0.0, float(np.isin(comparable, self.hashes).mean() - chance) / (1 - chance))


def _codes(cases: Cases, with_labels: bool) -> pd.DataFrame:
    codes = {
        name: cases.codes[name]
        for name, kind in sorted(cases.kinds.items())
        if name in cases and not kind.is_array and (with_labels or not kind.has_labels)
    }
    with np.errstate(over="ignore"):
        return pd.DataFrame(codes, dtype=np.float32)


def _bits_to_write(column: np.ndarray) -> float:
    """To number the values across its range, at the finest step that it shows."""
    values = np.unique(column[np.isfinite(column)]).astype(float)
    return math.log2(1 + np.ptp(values) / np.diff(values).min()) if len(values) > 1 else 0.0


def _hashes(codes: pd.DataFrame, bits: int) -> np.ndarray:
    whole = pd.util.hash_pandas_object(codes, index=False).to_numpy()
    return whole >> np.uint64(_WHOLE_HASH - bits)


def _chance_of_repeating(hashes: np.ndarray) -> float:
    """A new row matches about as often as an old one matches another (Good 1953)."""
    return float(pd.Series(hashes).duplicated(keep=False).mean())


def _upper_bound(chance: float, rows: int) -> float:
    """Three standard deviations above. Repeats come in pairs, which doubles their variance."""
    return min(1.0, chance + (3 * math.sqrt(2 * chance * rows) + 3) / rows)
