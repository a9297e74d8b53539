"""The default mechanism for real, positive and bounded values."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError
from elsewise.mechanisms.registry import register
from elsewise.mechanisms.scalar.corrected import MAX_ROWS_AT_ONCE, CorrectedMechanism
from elsewise.mechanisms.scalar.location_scale import LocationScale
from elsewise.mechanisms.scalar.mean import Mean
from elsewise.mechanisms.scalar.spline_fit import SplineFit
from elsewise.mechanisms.variants import Assessment, Numbers
from elsewise.stats import transforms
from elsewise.stats.least_squares import with_intercept
from elsewise.training.budget import Budget
from elsewise.training.stage import Stage

Shape = tuple[Tensor, Tensor] | None

# An event's probability is a step in the noise, and needs the finer grid.
_NODES_FOR_A_MEAN, _NODES_FOR_AN_EVENT = 91, 401
_VALUES_AT_ONCE = 2**18


@register("SplineFlow", version=2)
class SplineFlow(CorrectedMechanism):
    """A conditional monotone flow from a value to standard normal noise.

        noise = spline((link(value) − mean(parents)) / spread(parents))

    The mean is a line, with whichever of a small network, products of steps and kinks, and a
    Gaussian process predict left-out rows better. The spline does not depend on the parents: a
    free conditional one fits the density, and is still noisy in its counterfactuals and its means.
    Only where a parent is an image does a network also set the noise's skew and tails.

    A bound on which training values pile up is treated as censoring: the flow runs past it and
    is clipped, so zeros stay possible, and the noise of a value on that bound is a draw.

    >>> scm = ew.SCM("age -> dose").fit(patients)
    >>> type(scm.mechanisms["dose"]).__name__
    'SplineFlow'
    """

    kinds = ("real", "positive", "bounded")
    correction_size = 4
    # With fewer rows, the other forms leave a network nothing to find.
    min_rows_to_correct = 5000
    added_in_version_2 = (
        "mean.",
        "gain",
        "location_scale.location.coefficients",
        "location_scale.log_scale.coefficients",
    )
    moments: Tensor
    censored: Tensor
    gain: Tensor
    """A line for the log of the factor by which the parents scale the values above a pile."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        inputs = self.features.plain_size
        self.link = transforms.Link()
        self.location_scale = LocationScale(inputs)
        self.mean = Mean(inputs, list(self.pooled.values()))
        self.spline = transforms.NormalisingSpline()
        self.register_buffer("moments", torch.tensor([0.0, 1.0], dtype=torch.float64))
        self.register_buffer("censored", torch.zeros(2, dtype=torch.bool))
        self.register_buffer("gain", torch.zeros(1 + inputs, dtype=torch.float64))

    @property
    def form(self) -> str:
        forms = self.mean.forms(self.location_scale.location)
        curves = [form.name for form in forms if form.is_found and form.coefficients.any()]
        extras = {
            "pooled levels": self.pooled,
            "correction": self.is_corrected,
            "changing spread": self.location_scale.log_scale.is_bent,
        }
        parts = ["line", *curves, *(name for name, is_used in extras.items() if is_used)]
        return " + ".join(parts) if self.parent_kinds else ""

    def check_rows(self, rows: Rows) -> None:
        value = rows.at_most(MAX_ROWS_AT_ONCE).value
        if value.min() == value.max():
            raise InputError(
                f"{self.name!r} is {value[0]:g} in every row. Leave it out of the graph."
            )

    def start(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        rows = (train + held_out).in_order().at_most(MAX_ROWS_AT_ONCE)
        self.features.start(rows)
        SplineFit(self, rows).start(held_out, budget)

    def stages(self, rows: int) -> list[Stage]:
        is_needless = self.features.size < 3 or self.censored.any()
        return [] if is_needless and not self.features.embedded else super().stages(rows)

    def loss(self, rows: Rows) -> Tensor:
        if self.features.embedded:
            return super().loss(rows)
        # The likelihood would move a skewed value's centre off its mean.
        x, correction = self.features.of(rows), self.correction(rows.parents, len(rows))
        mean = self.mean(x, self.pooled_codes(rows.parents), self.location_scale.location)
        residual = (self.standardised(rows.value, x) - mean) / self.log_spread(x).exp()
        return (residual - (0 if correction is None else correction[:, 0])) ** 2 / 2

    def finish(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        # A network that reads images fits its training rows too well to show the noise's shape.
        if self.features.embedded and len(held_out) > 10:
            rows = held_out.at_most(1000)
            self.fit_spline(self._residual(rows.value, rows.parents)[0], rows)
        elif self.is_corrected and not self.features.embedded:
            self.refit((train + held_out).in_order())

    def refit(self, rows: Rows) -> None:
        SplineFit(self, rows.at_most(MAX_ROWS_AT_ONCE)).solve()

    def assess(self, rows: Rows, multipliers: Tensor) -> Assessment | None:
        return None if self.features.embedded else SplineFit(self, rows).assess(multipliers)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        x = self.features.plain(parents, len(noise))
        location, log_scale, shape = self.conditioner(x, parents)
        return self._values(
            self.spline.inverse(noise), location, log_scale, self.log_gain(x), shape
        )

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        residual, _ = self._residual(value, parents)
        noise, _ = self.spline(residual)
        return self._drawn_past_bounds(noise, value, generator)

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        return self.side(value) != 0

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        residual, log_slope = self._residual(value, parents)
        noise, spline_log_slope = self.spline(residual)
        density = transforms.normal_log_density(noise) + log_slope + spline_log_slope
        if not self.censored.any():
            return density
        side = self.side(value)
        return torch.where(side == 0, density, torch.special.log_ndtr(-side * noise))

    def expectation(self, parents: Parents, count: int, numbers: Numbers | None) -> Tensor:
        x = self.features.plain(parents, count)
        location, log_scale, shape = self.conditioner(x, parents)
        return self.value_moments(location, log_scale, self.log_gain(x), shape, numbers)[0]

    # The parts of the flow, for its fit.

    def conditioner(self, x: Tensor, parents: Parents) -> tuple[Tensor, Tensor, Shape]:
        location = self.mean(x, self.pooled_codes(parents), self.location_scale.location)
        log_scale = self.log_spread(x)
        if (correction := self.correction(parents, len(x))) is None:
            return location, log_scale, None
        shift, stretch, skew, tail = correction.T
        location = location + log_scale.exp() * shift
        if not (self.training or correction[:, 1:].any()):
            return location, log_scale, None
        shape = 2 * (skew / 4).tanh(), (tail / 4).tanh().exp()
        return location, log_scale + 6 * (stretch / 6).tanh(), shape

    def log_spread(self, x: Tensor) -> Tensor:
        return self.location_scale.log_spread(x)

    def log_gain(self, x: Tensor) -> Tensor | None:
        if not self.gain.any():
            return None
        return with_intercept(self.location_scale.within_limits(x)) @ self.gain

    def standardised(self, value: Tensor, x: Tensor) -> Tensor:
        if (log_gain := self.log_gain(x)) is not None:
            value = self.kind.low + (value - self.kind.low) / log_gain.exp()
        return (self.link(value) - self.moments[0]) / self.moments[1]

    def side(self, value: Tensor) -> Tensor:
        at_low, at_high = value <= self.kind.low, value >= self.kind.high
        return (at_high & self.censored[1]).double() - (at_low & self.censored[0]).double()

    def fit_spline(self, residual: Tensor, rows: Rows) -> None:
        self.spline.fit(self._drawn_past_bounds(residual, rows.value, rows.generator))

    def value_moments(
        self,
        location: Tensor,
        log_scale: Tensor,
        log_gain: Tensor | None = None,
        shape: Shape = None,
        numbers: Numbers | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The mean and variance in each row, of the value or of its `numbers`, by quadrature."""
        noise, weights = transforms.normal_nodes(
            _NODES_FOR_AN_EVENT if numbers else _NODES_FOR_A_MEAN
        )
        residual = self.spline.inverse(noise)
        if numbers is None and shape is None and self.is_straight_at(location, log_scale):
            # The two-point rule is then exact.
            mean = residual @ weights
            spread = ((residual - mean) ** 2 @ weights).sqrt()
            residual, weights = (
                torch.stack([mean - spread, mean + spread]),
                mean.new_full((2,), 0.5),
            )
        means, variances = [], []
        for rows in torch.arange(len(location)).split(_VALUES_AT_ONCE // len(weights)):
            values = self._values(
                residual,
                location[rows, None],
                log_scale[rows, None],
                None if log_gain is None else log_gain[rows, None],
                shape and (shape[0][rows, None], shape[1][rows, None]),
            )
            values = values if numbers is None else numbers(values.flatten()).view_as(values)
            means.append(values @ weights)
            variances.append((values - means[-1][:, None]) ** 2 @ weights)
        return torch.cat(means), torch.cat(variances)

    def is_straight_at(self, location: Tensor, log_scale: Tensor) -> bool:
        """Whether the values in these rows all but never feel a bound."""
        if self.censored.any():
            return False
        ends = self.spline.inverse(location.new_tensor([-3.0, 3.0]))
        values = self._values(ends, location[:, None], log_scale[:, None], None, None)
        gaps = values.min() - self.link.ends[0], self.link.ends[1] - values.max()
        return bool(min(gaps) > 4 * self.link.knee)

    def _values(
        self,
        residual: Tensor,
        location: Tensor,
        log_scale: Tensor,
        log_gain: Tensor | None,
        shape: Shape,
    ) -> Tensor:
        if shape is not None:
            residual = transforms.inverse_sinh_arcsinh(residual, *shape)
        free = self.moments[0] + self.moments[1] * (location + log_scale.exp() * residual)
        value = self.link.inverse(free).clamp(self.kind.low, self.kind.high)
        if log_gain is None:
            return value
        return self.kind.low + (value - self.kind.low) * log_gain.exp()

    def _residual(self, value: Tensor, parents: Parents) -> tuple[Tensor, Tensor]:
        """What the spline takes, and the log of its slope by the value."""
        x = self.features.plain(parents, len(value))
        location, log_scale, shape = self.conditioner(x, parents)
        residual = (self.standardised(value, x) - location) / log_scale.exp()
        log_slope = self.link.log_slope(value) - self.moments[1].log() - log_scale
        # A gain goes only with a straight link.
        if (log_gain := self.log_gain(x)) is not None:
            log_slope = log_slope - log_gain
        if shape is None:
            return residual, log_slope
        residual, shape_log_slope = transforms.sinh_arcsinh(residual, *shape)
        return residual, log_slope + shape_log_slope

    def _drawn_past_bounds(
        self, noise: Tensor, value: Tensor, generator: Generator | None
    ) -> Tensor:
        if not self.censored.any():
            return noise
        side = self.side(value)
        beyond = transforms.truncated_normal(
            side * noise, torch.full_like(noise, math.inf), generator
        )
        return torch.where(side == 0, noise, side * beyond)
