"""The default mechanism for real, positive and bounded values."""

from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError
from elsewise.mechanisms.registry import register
from elsewise.mechanisms.scalar.corrected import MAX_ROWS_AT_ONCE, CorrectedMechanism
from elsewise.mechanisms.scalar.flow import ScalarFlow, Shape
from elsewise.mechanisms.scalar.location_scale import LocationScale
from elsewise.mechanisms.scalar.mean import Mean
from elsewise.mechanisms.scalar.spline_fit import SplineFit
from elsewise.mechanisms.variants import Assessment, Numbers, as_variants
from elsewise.stats import transforms
from elsewise.training.budget import Budget
from elsewise.training.stage import Stage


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
    def _flow(self) -> ScalarFlow:
        maps = self.link, self.location_scale, self.mean, self.spline
        return ScalarFlow(self.kind, *maps, self.moments, self.censored, self.gain)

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
        self._fit(rows).start(held_out, budget)

    def stages(self, rows: int) -> list[Stage]:
        is_needless = self.features.size < 3 or self.censored.any()
        return [] if is_needless and not self.features.embedded else super().stages(rows)

    def loss(self, rows: Rows) -> Tensor:
        if self.features.embedded:
            return super().loss(rows)
        # The likelihood would move a skewed value's centre off its mean.
        x, correction = self.features.of(rows), self.correction(rows.parents, len(rows))
        mean = self._flow.location(x, self.pooled_codes(rows.parents))
        residual = (self._flow.standardised(rows.value, x) - mean) / self._flow.log_spread(x).exp()
        return (residual - (0 if correction is None else correction[:, 0])) ** 2 / 2

    def finish(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        # A network that reads images fits its training rows too well to show the noise's shape.
        if self.features.embedded and len(held_out) > 10:
            rows = held_out.at_most(1000)
            residual, _ = self._residual(rows.value, rows.parents)
            self.spline.fit(self._flow.drawn_past_bounds(residual, rows.value, rows.generator))
        elif self.is_corrected and not self.features.embedded:
            self.refit((train + held_out).in_order())

    def refit(self, rows: Rows) -> None:
        self._fit(rows.at_most(MAX_ROWS_AT_ONCE)).solve()

    def assess(self, rows: Rows, multipliers: Tensor) -> Assessment | None:
        if self.features.embedded:
            return None
        changes, held_out_fit = self._fit(rows).vary(multipliers)
        return Assessment(as_variants(self, changes), held_out_fit)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        x = self.features.plain(parents, len(noise))
        location, log_scale, shape = self._conditioner(x, parents)
        return self._flow.values(
            self.spline.inverse(noise), location, log_scale, self._flow.log_gain(x), shape
        )

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        residual, _ = self._residual(value, parents)
        noise, _ = self.spline(residual)
        return self._flow.drawn_past_bounds(noise, value, generator)

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        return self._flow.side(value) != 0

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        residual, log_slope = self._residual(value, parents)
        noise, spline_log_slope = self.spline(residual)
        density = transforms.normal_log_density(noise) + log_slope + spline_log_slope
        if not self.censored.any():
            return density
        side = self._flow.side(value)
        return torch.where(side == 0, density, torch.special.log_ndtr(-side * noise))

    def expectation(self, parents: Parents, count: int, numbers: Numbers | None) -> Tensor:
        x = self.features.plain(parents, count)
        location, log_scale, shape = self._conditioner(x, parents)
        return self._flow.value_moments(
            location, log_scale, self._flow.log_gain(x), shape, numbers
        )[0]

    def _fit(self, rows: Rows) -> SplineFit:
        correction = self.correction(rows.parents, len(rows)) if self.is_corrected else None
        return SplineFit(
            self._flow,
            self.name,
            rows,
            self.features.of(rows),
            self.pooled,
            shift=torch.zeros_like(rows.value) if correction is None else correction[:, 0],
            has_array_parents=bool(self.features.embedded),
        )

    def _conditioner(self, x: Tensor, parents: Parents) -> tuple[Tensor, Tensor, Shape]:
        location = self._flow.location(x, self.pooled_codes(parents))
        log_scale = self._flow.log_spread(x)
        if (correction := self.correction(parents, len(x))) is None:
            return location, log_scale, None
        shift, stretch, skew, tail = correction.T
        location = location + log_scale.exp() * shift
        if not (self.training or correction[:, 1:].any()):
            return location, log_scale, None
        shape = 2 * (skew / 4).tanh(), (tail / 4).tanh().exp()
        return location, log_scale + 6 * (stretch / 6).tanh(), shape

    def _residual(self, value: Tensor, parents: Parents) -> tuple[Tensor, Tensor]:
        """What the spline takes, and the log of its slope by the value."""
        x = self.features.plain(parents, len(value))
        location, log_scale, shape = self._conditioner(x, parents)
        residual = (self._flow.standardised(value, x) - location) / log_scale.exp()
        log_slope = self.link.log_slope(value) - self.moments[1].log() - log_scale
        # A gain goes only with a straight link.
        if (log_gain := self._flow.log_gain(x)) is not None:
            log_slope = log_slope - log_gain
        if shape is None:
            return residual, log_slope
        residual, shape_log_slope = transforms.sinh_arcsinh(residual, *shape)
        return residual, log_slope + shape_log_slope
