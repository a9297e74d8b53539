"""The result of one check."""

from typing import NamedTuple

FIT, INDEPENDENCE, INVARIANCE = "fit", "independence", "invariance"
COMPOSITION, REVERSIBILITY, EFFECTIVENESS = "composition", "reversibility", "effectiveness"
PASSED, FLAGGED, UNTESTED = "passed", "flagged", "untested"


class Finding(NamedTuple):
    """`figure` is flagged above `limit`, unless chance could explain that."""

    check: str
    subject: str
    verdict: str
    figure: float
    limit: float
    message: str
