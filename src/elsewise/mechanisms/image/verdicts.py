"""What a fit found out about its edits."""

import math
from typing import NamedTuple

from elsewise.mechanisms.base import Mechanism

# Ghosts and smears of digits and faces achieved up to 0.6, and edits that looked right over 0.7.
MIN_ACHIEVED = 2 / 3
_PAIR_ERRORS = ("edit", "unchanged", "mean difference", "ratio image")


class Verdict(NamedTuple):
    """What happens to held-out cases when one parent is set to another case's value.

    Attributes:
        achieved: The share of the change that is made: one is right. It is NaN if the parent
            cannot be read off real cases, so that nothing can be verified.
        kept: The share of edits that can still be told, among all the cases, to be of their own.
        pair_edit: The mean error against the same case really seen with that value, if any was.
        pair_unchanged: The same for the case left as it is. Two simple edits follow.
    """

    achieved: float
    kept: float = math.nan
    pair_edit: float = math.nan
    pair_unchanged: float = math.nan
    pair_mean_difference: float = math.nan
    pair_ratio_image: float = math.nan

    @property
    def errors_on_pairs(self) -> dict[str, float]:
        errors = zip(_PAIR_ERRORS, self[2:], strict=True)
        return {name: float(f"{error:.3g}") for name, error in errors if not math.isnan(error)}

    @property
    def doubt(self) -> str | None:
        """Why these edits should not be trusted, if there is a reason."""
        if math.isnan(self.achieved):
            return "it cannot be read off real held-out cases, so its edits could not be verified"
        if self.achieved < MIN_ACHIEVED:
            return f"on held-out cases, its edits achieved {self.achieved:.0%} of the real change"
        if self.pair_edit > 1.1 * self.pair_unchanged:
            return (
                f"its edits miss the same cases' real images by {self.pair_edit:.3g}, and no edit "
                f"at all by {self.pair_unchanged:.3g}"
            )
        return None


def verdicts_of(mechanism: Mechanism) -> dict[str, Verdict]:
    """For each parent whose edits its fit has judged."""
    return getattr(mechanism, "verdicts", dict)()
