"""How a `ScalarFlow` is fitted: robustly for its shapes, and then by least squares for its mean."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from elsewise.data.rows import Rows
from elsewise.diagnostics import DataWarning, TimeLimitWarning, warn
from elsewise.errors import listing
from elsewise.mechanisms.scalar.calibration import Calibration
from elsewise.mechanisms.scalar.flow import ScalarFlow
from elsewise.mechanisms.scalar.link_choice import censored_ends, choose_link
from elsewise.mechanisms.scalar.location_scale import Targets, Tick
from elsewise.mechanisms.scalar.mean import Blend, WeightedProblem
from elsewise.stats.least_squares import with_intercept
from elsewise.stats.ridge import Levels
from elsewise.training.budget import Budget

_MIN_ROWS_TO_BEND = 30
# Beyond this the network has too few units, and the other forms do better in less time.
_MAX_NETWORK_INPUTS = 12
_MAX_GROUPS_WITH_EFFECTS = 1000
_MAX_WILD_ROWS, _WILD = 10, 9.0
_NUDGE = 0.05


@dataclass
class SplineFit:
    """A flow, and the rows of the variable `name` that it is fitted to.

    Attributes:
        x: The parents as columns, apart from those that are pooled or are arrays.
        pooled: The number of levels of each pooled parent.
        shift: What is added to each row's mean from outside the flow, in spreads.
        has_array_parents: If so, a network will add to the mean, and only its start is fitted.
    """

    flow: ScalarFlow
    name: str
    rows: Rows
    x: Tensor
    pooled: Mapping[str, int]
    shift: Tensor
    has_array_parents: bool

    def start(self, held_out: Rows, budget: Budget) -> None:
        flow, clock, steps = self.flow, budget.clock(), itertools.count()
        self._standardise()

        def tick() -> None:
            if clock.has_run_out(next(steps)):
                raise TimeoutError

        levels = self._rough_level_effects()
        targets = self._targets().less(levels)
        flow.location_scale.fit_straight(targets)
        may_bend = self.x.shape[1] > 0 and len(self.x) >= _MIN_ROWS_TO_BEND
        is_narrow = self.x.shape[1] <= _MAX_NETWORK_INPUTS
        try:
            if may_bend and is_narrow:
                is_held_out = torch.tensor(np.isin(self.rows.positions, held_out.positions))
                parts = targets[~is_held_out], targets[is_held_out]
                flow.location_scale.try_bending(*parts, self.rows.generator, tick)
            if may_bend and not self.has_array_parents:
                self._search(levels, is_narrow, tick)
        except TimeoutError:
            message = (
                f"time_limit cut short the fit of {self.name!r}, which may miss a curve. Allow "
                "more time."
            )
            warn(TimeLimitWarning(message, [self.name]))
        if not self.has_array_parents:
            self.solve(self._location() + (0 if flow.mean.line.any() else levels))

    def solve(self, location: Tensor | None = None) -> None:
        """Fit all coefficients and the noise, given the shapes and a first guess at the mean."""
        flow, location = self.flow, self._location() if location is None else location
        kept = self._without_wild_rows(location, warns=True)
        location = location[kept]
        flow.gain.zero_()
        flow.mean.cover(self.x)
        # One solve is exact, unless some values are only bounds.
        for _ in range(3 if flow.censored.any() else 1):
            errors = self._errors(self._blend(location))
            flow.location_scale.descend(errors, 6, is_centred=True)
            location = self._location()
        residual = errors.y / flow.log_spread(self.x).exp()
        flow.spline.fit(flow.drawn_past_bounds(residual, self.rows.value, self.rows.generator))
        if not flow.censored.any():
            flow.spline.centre()
        log_scale = flow.log_spread(self.x)
        if not flow.is_straight_at(location, log_scale):
            flow.mean.shift(self._location_calibration(location, log_scale).solve())
        if self._has_gain:
            flow.gain.copy_(self._gain_calibration(self._location(), log_scale).solve())

    def vary(self, multipliers: Tensor) -> tuple[dict[Tensor, Tensor], float]:
        """The flow's tensors under each column of `multipliers`, and the R² of left-out rows."""
        flow, location = self.flow, self._location()
        kept = self._without_wild_rows(location)
        location, multipliers = location[kept], multipliers[kept].double()
        log_scale = flow.log_spread(self.x)
        blend = Blend(flow.mean, flow.location_scale.location, self._regression(location))
        changes, means = blend.vary(multipliers, self.rows.generator)
        errors = self._targets().less(location)
        changes[flow.location_scale.log_scale.coefficients], log_scales = (
            flow.location_scale.vary_spread(errors, multipliers, self.rows.generator)
        )
        means = means - means.mean(1, keepdim=True)
        if not flow.is_straight_at(location, log_scale):
            moved = self._moved(location, log_scale, means, log_scales, self._calibrated_moments)
            shift = self._location_calibration(location, log_scale).vary(multipliers, moved)
            changes[flow.mean.line][: len(shift)] += shift
            changes[flow.mean.far_slopes] += shift[1:]
            means += with_intercept(self.x) @ shift
        if self._has_gain:
            moved = self._moved(location, log_scale, means, log_scales, self._value_moments)
            changes[flow.gain] = self._gain_calibration(location, log_scale).vary(
                multipliers, moved
            )
        value = self.rows.value
        missed = (value - self._value_moments(location, log_scale)[0]) * blend.optimism()
        return changes, float(1 - (missed**2).mean() / value.var())

    def _standardise(self) -> None:
        flow, value = self.flow, self.rows.value
        flow.censored.copy_(censored_ends(flow.kind, value))
        choose_link(flow.link, flow.kind, value, self.x)
        free = flow.link(value)
        centre = free.median()
        # An outlier or two must not shrink all other values to nothing.
        reach = 5 * (free - centre).abs().quantile(0.9)
        spread = (free - centre).clamp(-reach, reach).std() if reach > 0 else free.std()
        flow.moments.copy_(torch.stack([centre, spread]))

    def _rough_level_effects(self) -> Tensor:
        y = self._targets().y.clamp(-6, 6)
        if not self.pooled:
            return torch.zeros_like(y)
        problem = WeightedProblem(self.x, self._pooled(), y, root_weight=torch.ones_like(y))
        return problem.level_effects(problem.line())

    def _search(self, levels: Tensor, is_narrow: bool, tick: Tick) -> None:
        tame = replace(self)
        location = self._location() + levels
        location = location[tame._without_wild_rows(location)]
        self.flow.mean.search(tame._regression(location), tick)
        if not is_narrow:
            self.flow.location_scale.try_bending_spread(
                tame._errors(tame._blend(location)), self.rows.generator, tick
            )

    def _without_wild_rows(self, location: Tensor, warns: bool = False) -> Tensor:
        """Drop the few rows, if any, of which each alone outweighs all the rest several times."""
        errors = self._targets().less(location)
        squares = (errors.y / self.flow.log_spread(self.x).exp()) ** 2
        squares = squares.where(errors.side == 0, squares.median())
        ordered, order = squares.sort()
        most = min(_MAX_WILD_ROWS, max(1, len(ordered) // 200))
        is_gap = ordered[1:] > _WILD * ordered.cumsum(0)[:-1].clamp(min=len(ordered))
        # Where there is next to no noise, a row that the curve misses slightly is not wild.
        is_gap = (is_gap & (errors.y[order[1:]].abs() > 1))[-most:]
        count = most - int(is_gap.long().argmax()) if is_gap.any() else 0
        kept = order[: len(order) - count].sort().values
        if count and warns:
            values = [f"{value:g}" for value in self.rows.value[order[-count:]].tolist()]
            message = (
                f"{self.name!r} is {listing(values, 3)} in {count} of its rows, so far from "
                "the rest that they would decide its mean alone. They are left out of its fit. "
                "Correct them, or make them NaN."
            )
            warn(DataWarning(message, [self.name]))
        if count:
            self.rows, self.x, self.shift = self.rows[kept.numpy()], self.x[kept], self.shift[kept]
        return kept

    def _targets(self) -> Targets:
        value = self.rows.value
        return Targets(self.x, self.flow.standardised(value, self.x), self.flow.side(value))

    def _location(self) -> Tensor:
        if self.has_array_parents:
            return self.flow.location_scale.location(self.x)
        codes = [levels.codes for levels in self._pooled()]
        return self.flow.location(self.x, codes) + self._correction()

    def _correction(self) -> Tensor:
        return self.flow.log_spread(self.x).exp() * self.shift

    def _pooled(self) -> list[Levels]:
        return [Levels(self.rows.parent(name).long(), count) for name, count in self.pooled.items()]

    def _groups(self) -> Levels | None:
        if self.rows.groups is None:
            return None
        labels, codes = torch.tensor(self.rows.groups[self.rows.positions]).unique(
            return_inverse=True
        )
        is_usable = len(labels) <= min(_MAX_GROUPS_WITH_EFFECTS, len(codes) - 1)
        return Levels(codes, len(labels)) if is_usable else None

    def _regression(self, location: Tensor) -> WeightedProblem:
        """Newton's step for a Gaussian likelihood, in which a censored value is only a bound."""
        log_scale = self.flow.log_spread(self.x)
        slope, weight, _ = self._targets().derivatives(location, log_scale, is_robust=False)
        y = location - slope / weight - self._correction()
        return WeightedProblem(
            self.x, self._pooled(), y, (weight / weight.mean()).sqrt(), self._groups()
        )

    def _blend(self, location: Tensor) -> Blend:
        blend = Blend(self.flow.mean, self.flow.location_scale.location, self._regression(location))
        blend.apply()
        return blend

    def _errors(self, blend: Blend) -> Targets:
        """Each value less its mean, as that would be without the row."""
        errors = self._targets().less(self._location())
        return Targets(errors.x, errors.y * blend.optimism(), errors.side)

    @property
    def _has_gain(self) -> bool:
        return bool(self.flow.censored[0]) and math.isinf(self.flow.kind.high)

    def _value_moments(self, location: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
        return self.flow.value_moments(location, log_scale, self.flow.log_gain(self.x))

    def _calibrated_moments(self, location: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Where a gain will set the mean, the location need only get the pile's size right."""
        if not self._has_gain:
            return self._value_moments(location, log_scale)
        bound = self.flow.standardised(torch.full_like(location, self.flow.kind.low), self.x)
        share = torch.special.ndtr(-self.flow.spline((bound - location) / log_scale.exp())[0])
        return share, share * (1 - share)

    def _location_calibration(self, location: Tensor, log_scale: Tensor) -> Calibration:
        value = self.rows.value
        return Calibration(
            self.x,
            (value > self.flow.kind.low).double() if self._has_gain else value,
            lambda offset: self._calibrated_moments(location + offset, log_scale),
            log_scale.exp(),
        )

    def _gain_calibration(self, location: Tensor, log_scale: Tensor) -> Calibration:
        """With Poisson's weights, so that the totals come out right in every subgroup."""
        low = self.flow.kind.low
        excess = self.rows.value - low
        expected = (self._value_moments(location, log_scale)[0] - low).clamp(min=0)
        dispersion = ((excess - expected) ** 2).sum() / excess.sum()

        def moments(offset: Tensor) -> tuple[Tensor, Tensor]:
            return expected * offset.exp(), dispersion * expected * offset.exp()

        return Calibration(self.x, excess, moments, torch.full_like(excess, 0.5))

    @staticmethod
    def _moved(
        location: Tensor,
        log_scale: Tensor,
        locations: Tensor,
        log_scales: Tensor,
        moments: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        """How far changes in each row's location and log scale move its expectation."""
        expected, nudge = moments(location, log_scale)[0], _NUDGE * log_scale.exp()
        by_location = (moments(location + nudge, log_scale)[0] - expected) / nudge
        by_scale = (moments(location, log_scale + _NUDGE)[0] - expected) / _NUDGE
        return by_location[:, None] * locations + by_scale[:, None] * log_scales
