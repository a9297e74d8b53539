"""The one budget of a fit. Nothing else in a fit decides anything by the clock."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from elsewise.errors import InputError, check_count

# With time to spare, networks go on to this multiple of their usual steps.
_STEP_FACTOR_WITH_TIME_LIMIT = 4
_MAX_RESERVED_SHARE = 0.1
_MAX_STEPS = 10**8


@dataclass(repr=False)
class StepsTaken:
    """The work that a fit did. Pass it to another fit as `steps=` to do exactly the same.

    Attributes:
        by_stage: The steps of gradient descent in each stage of each mechanism.
        ticks: For each loop that a time limit paced, the step at which each tick of its time fell.
        steps: The number that the fit was given as `steps=`, if any.
        is_timed: Whether it had a time limit.
        is_repeatable: False for a timed fit that was resumed or ran in several processes.
    """

    by_stage: dict[str, int] = field(default_factory=dict)
    ticks: dict[str, list[int]] = field(default_factory=dict)
    steps: int | None = None
    is_timed: bool = False
    is_repeatable: bool = True

    def __repr__(self) -> str:
        return f"StepsTaken({self.by_stage})"


class Budget(float):
    """The time for one piece of a fit. All pieces write to one record of the steps taken.

    As a number it is the moment on `time.monotonic` at which that time ends, which is how users'
    mechanisms read it. A budget that repeats an earlier fit never ends, and its clocks tick at the
    steps where the earlier ones did.
    """

    name: str
    record: StepsTaken
    repeated: StepsTaken | None

    def __new__(
        cls,
        end: float = math.inf,
        name: str = "",
        record: StepsTaken | None = None,
        repeated: StepsTaken | None = None,
    ) -> "Budget":
        budget = super().__new__(cls, end)
        budget.name, budget.repeated = name, repeated
        budget.record = record or StepsTaken(is_timed=math.isfinite(end))
        return budget

    @classmethod
    def starting_now(
        cls, time_limit: float | None = None, steps: int | StepsTaken | None = None
    ) -> "Budget":
        if isinstance(steps, StepsTaken):
            if time_limit is not None:
                raise InputError("steps= repeats an earlier fit here, so leave time_limit out.")
            if not steps.is_repeatable:
                raise InputError(
                    "That fit cannot be repeated: it had a time limit, and was resumed or ran in "
                    "several processes. Give steps= a number instead."
                )
            record = StepsTaken(ticks=steps.ticks, steps=steps.steps, is_timed=steps.is_timed)
            return cls(record=record, repeated=steps)
        is_number = isinstance(time_limit, int | float | np.number)
        if time_limit is not None and not (is_number and time_limit > 0):
            raise InputError(
                f"time_limit must be a positive number of seconds, not {time_limit!r}."
            )
        budget = cls(time.monotonic() + (time_limit or math.inf))
        if steps is not None:
            check_count(steps, "steps", maximum=_MAX_STEPS)
            budget.record.steps = int(steps)
        return budget

    @classmethod
    def until(cls, end: float) -> "Budget":
        """A user's mechanism may hand a plain number on to the class that it extends."""
        return end if isinstance(end, Budget) else cls(end)

    @property
    def is_timed(self) -> bool:
        return self.record.is_timed

    def part(self, name: str = "", share: float = 1.0, reserve: float = 0.0) -> "Budget":
        """The first `share` of the time left, less up to `reserve` seconds for what follows."""
        now = time.monotonic()
        seconds = (self - now) * share
        seconds -= min(reserve, _MAX_RESERVED_SHARE * max(seconds, 0))
        path = "/".join(filter(None, (self.name, name)))
        return Budget(now + seconds, path, self.record, self.repeated)

    def parts(self, shares: Mapping[str, float]) -> Iterator["Budget"]:
        """One after another. Time that one leaves unused goes to the later ones."""
        left = sum(shares.values())
        for name, share in shares.items():
            yield self.part(name, share / max(left, share))
            left -= share

    def time_limit_left(self) -> float | None:
        """For work that is put off, and starts a budget of its own."""
        return max(self - time.monotonic(), 1e-3) if math.isfinite(self) else None

    def after_spending(self, seconds: float) -> "Budget":
        return Budget(self - seconds, self.name, self.record, self.repeated)

    def network_steps(self, usual: int, usual_left: int, steps_left: int | None) -> int:
        """The most steps for one network. With those after it, it shares the rest of `steps=`."""
        if steps_left is not None:
            return max(1, round(usual * steps_left / usual_left))
        return usual * _STEP_FACTOR_WITH_TIME_LIMIT if self.is_timed else usual

    def clock(self, ticks: int = 1) -> "Clock":
        """For one loop. Each loop needs a part with a name of its own."""
        return Clock(self, ticks)


class Clock:
    """Tells a loop how much of its time is spent, in whole ticks, which are quick to record."""

    def __init__(self, budget: Budget, ticks: int) -> None:
        self._budget, self._ticks = budget, ticks
        self._started, self._earlier_ticks = time.monotonic(), 0

    def resume(self, share_spent: float) -> None:
        self._earlier_ticks = int(share_spent * self._ticks)

    def share_spent(self, step: int, agreed: Callable[[int], int] = int) -> float:
        """Ask once before each step. `agreed` gives several processes the same count of ticks."""
        budget = self._budget
        if budget.repeated is not None:
            return bisect_right(budget.repeated.ticks.get(budget.name, []), step) / self._ticks
        if math.isinf(budget):
            return 0.0
        now = time.monotonic()
        spent = 1.0 if now >= budget else (now - self._started) / (budget - self._started)
        due = agreed(self._earlier_ticks + int(spent * (self._ticks - self._earlier_ticks)))
        if due:
            fallen = budget.record.ticks.setdefault(budget.name, [])
            fallen += [step] * (due - len(fallen))
        return due / self._ticks

    def has_run_out(self, step: int = 0) -> bool:
        return self.share_spent(step) >= 1
