"""The one budget of a fit. Nothing else in a fit decides anything by the clock."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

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


@dataclass
class Budget:
    """The time for one piece of a fit. All pieces write to one record of the steps taken.

    Args:
        end: The moment on `time.monotonic` at which that time ends.
        name: The piece's path, under which its steps are recorded.
        record: The steps taken in this fit.
        repeated: The record of an earlier fit to repeat. The time then never ends, and clocks
            tick at the steps where the earlier ones did.

    >>> ew.mechanisms.Budget().clock().has_run_out()
    False
    """

    end: float = math.inf
    name: str = ""
    record: StepsTaken = field(default_factory=StepsTaken)
    repeated: StepsTaken | None = None

    def __post_init__(self) -> None:
        self.record.is_timed |= math.isfinite(self.end)

    @classmethod
    def starting_now(
        cls, time_limit: float | None = None, steps: int | StepsTaken | None = None
    ) -> "Budget":
        """For a whole fit that was given `time_limit` and `steps`."""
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

    @property
    def is_timed(self) -> bool:
        """Whether the fit has a time limit, or repeats one that had."""
        return self.record.is_timed

    def part(self, name: str = "", share: float = 1.0, reserve: float = 0.0) -> "Budget":
        """For the piece `name`: the first `share` of the time left, less `reserve` seconds."""
        now = time.monotonic()
        seconds = (self.end - now) * share
        seconds -= min(reserve, _MAX_RESERVED_SHARE * max(seconds, 0))
        path = "/".join(filter(None, (self.name, name)))
        return Budget(now + seconds, path, self.record, self.repeated)

    def parts(self, shares: Mapping[str, float]) -> Iterator["Budget"]:
        """One for each name in `shares`. Time that one leaves unused goes to the later ones."""
        left = sum(shares.values())
        for name, share in shares.items():
            yield self.part(name, share / max(left, share))
            left -= share

    def time_limit_left(self) -> float | None:
        """For work that is put off, and starts a budget of its own."""
        return max(self.end - time.monotonic(), 1e-3) if math.isfinite(self.end) else None

    def after_spending(self, seconds: float) -> "Budget":
        """What is left for a resumed fit, whose earlier runs took `seconds`."""
        return replace(self, end=self.end - seconds)

    def network_steps(self, usual: int, usual_left: int, steps_left: int | None) -> int:
        """The most steps for a network that takes `usual` steps by default.

        With those after it, which together take `usual_left`, it shares `steps_left` of `steps=`.
        """
        if steps_left is not None:
            return max(1, round(usual * steps_left / usual_left))
        return usual * _STEP_FACTOR_WITH_TIME_LIMIT if self.is_timed else usual

    def clock(self, ticks: int = 1) -> "Clock":
        """For one loop, with its time in so many `ticks`. Each loop needs a part of its own."""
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
        if math.isinf(budget.end):
            return 0.0
        now = time.monotonic()
        spent = 1.0 if now >= budget.end else (now - self._started) / (budget.end - self._started)
        due = agreed(self._earlier_ticks + int(spent * (self._ticks - self._earlier_ticks)))
        if due:
            fallen = budget.record.ticks.setdefault(budget.name, [])
            fallen += [step] * (due - len(fallen))
        return due / self._ticks

    def has_run_out(self, step: int = 0) -> bool:
        return self.share_spent(step) >= 1
