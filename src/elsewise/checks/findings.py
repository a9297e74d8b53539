"""The result of one check."""

from typing import NamedTuple

FIT, INDEPENDENCE, INVARIANCE = "fit", "independence", "invariance"
COMPOSITION, REVERSIBILITY, EFFECTIVENESS = "composition", "reversibility", "effectiveness"
HIDDEN_CAUSE = "hidden cause"
PASSED, FLAGGED, UNTESTED = "passed", "flagged", "untested"

FALSE_ALARMS = 0.01
"""How often a right model may be flagged by one family of tests, however many it holds."""


class Finding(NamedTuple):
    """`figure` is flagged above `limit`, unless chance could explain that.

    `subject` names the variables. Unless it passed, `message` ends with what to do next.
    """

    check: str
    subject: str
    verdict: str
    figure: float
    limit: float
    message: str


def too_few_rows(check: str, subject: str, limit: float, rows: int, needed: int) -> Finding:
    message = (
        f"It needs {needed} usable rows, and has {rows}. Give more rows in which its variables "
        "are present and no experiment set it."
    )
    return Finding(check, subject, UNTESTED, float("nan"), limit, message)
