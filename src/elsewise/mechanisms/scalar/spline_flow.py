"""The default mechanism for real, positive and bounded values."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.diagnostics import TimeLimitWarning, warn
from elsewise.errors import InputError
from elsewise.mechanisms.registry import register
from elsewise.mechanisms.scalar.corrected import MAX_ROWS_AT_ONCE, CorrectedMechanism
from elsewise.mechanisms.scalar.location_scale import LocationScale, Targets
from elsewise.networks import transforms
from elsewise.networks.least_squares import least_squares, with_intercept
from elsewise.training.budget import Budget


@register("SplineFlow")
class SplineFlow(CorrectedMechanism):
    """A conditional monotone flow from a value to standard normal noise.

        noise = spline(sinh_arcsinh((link(value) − location) / scale; skew, tail))

    Location, scale, skew and tail may depend on the parents; the spline may not, because a free
    conditional spline fits the density and is still noisy in its counterfactuals.

    A bound on which training values pile up is treated as censoring: the flow runs past it and
    is clipped, so zeros stay possible, and the noise of a value on that bound is a draw.

    >>> scm = ew.SCM("age -> dose").fit(patients)
    >>> type(scm.mechanisms["dose"]).__name__
    'SplineFlow'
    """

    kinds = ("real", "positive", "bounded")
    correction_size = 4
    moments: Tensor
    censored: Tensor

    def __init__(self) -> None:
        super().__init__()

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        self.link = transforms.Link()
        self.location_scale = LocationScale(self.features.plain_size)
        self.spline = transforms.NormalisingSpline()
        self.register_buffer("moments", torch.tensor([0.0, 1.0], dtype=torch.float64))
        self.register_buffer("censored", torch.zeros(2, dtype=torch.bool))

    @property
    def form(self) -> str:
        parts = ["curve" if self.location_scale.location.is_bent else "line"]
        if self.location_scale.log_scale.is_bent:
            parts.append("changing spread")
        if self.is_corrected:
            parts.append("network")
        return " + ".join(parts) if self.parent_kinds else ""

    def check_rows(self, rows: Rows) -> None:
        value = rows.at_most(MAX_ROWS_AT_ONCE).value
        if value.min() == value.max():
            raise InputError(
                f"{self.name!r} is {value[0]:g} in every row. Leave it out of the graph."
            )

    def start(self, train: Rows, held_out: Rows, deadline: float) -> None:
        train, held_out = train.at_most(MAX_ROWS_AT_ONCE), held_out.at_most(MAX_ROWS_AT_ONCE)
        everything = train + held_out
        self.features.start(everything)
        self._choose_link(everything.value, self.features.of(everything), train.generator)
        free = self.link(everything.value)
        centre = free.median()
        # An outlier or two must not shrink all other values to nothing.
        reach = 5 * (free - centre).abs().quantile(0.9)
        spread = (free - centre).clamp(-reach, reach).std() if reach > 0 else free.std()
        self.moments = torch.stack([centre, spread])
        targets = self._targets(train), self._targets(held_out)
        if not self.location_scale.fit(*targets, train.generator, Budget.until(deadline)):
            message = (
                f"time_limit cut short the fit of {self.name!r}, which may miss a curve. Allow "
                "more time."
            )
            warn(TimeLimitWarning(message, [self.name]))
        if not self.features.embedded:
            self.refit(everything)

    def finish(self, train: Rows, held_out: Rows, deadline: float) -> None:
        # A network that reads images fits its training rows too well to show the noise's shape.
        if self.features.embedded and len(held_out) > 10:
            self._fit_spline(held_out.at_most(1000))

    def refit(self, rows: Rows) -> None:
        rows = rows.at_most(MAX_ROWS_AT_ONCE)
        self.location_scale.descend(self._targets(rows), 6)
        self._fit_spline(rows)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        location, log_scale, shape = self._conditioner(parents, len(noise))
        residual = self.spline.inverse(noise)
        if shape is not None:
            residual = transforms.inverse_sinh_arcsinh(residual, *shape)
        free = self.moments[0] + self.moments[1] * (location + log_scale.exp() * residual)
        return self.link.inverse(free).clamp(self.kind.low, self.kind.high)

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        residual, _ = self._residual(value, parents)
        noise, _ = self.spline(residual)
        return self._drawn_past_bounds(noise, value, generator)

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        return self._side(value) != 0

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        residual, log_slope = self._residual(value, parents)
        noise, spline_log_slope = self.spline(residual)
        log_slope = (
            log_slope + spline_log_slope + self.link.log_slope(value) - self.moments[1].log()
        )
        density = transforms.normal_log_density(noise) + log_slope
        if not self.censored.any():
            return density
        side = self._side(value)
        return torch.where(side == 0, density, torch.special.log_ndtr(-side * noise))

    def _conditioner(
        self, parents: Parents, count: int
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
        location, log_scale = self.location_scale(self.features.plain(parents, count))
        if (correction := self.correction(parents, count)) is None:
            return location, log_scale, None
        shift, stretch, skew, tail = correction.T
        shape = 2 * (skew / 4).tanh(), (tail / 4).tanh().exp()
        return location + log_scale.exp() * shift, log_scale + 6 * (stretch / 6).tanh(), shape

    def _standardised(self, value: Tensor) -> Tensor:
        return (self.link(value) - self.moments[0]) / self.moments[1]

    def _residual(self, value: Tensor, parents: Parents) -> tuple[Tensor, Tensor]:
        location, log_scale, shape = self._conditioner(parents, len(value))
        residual = (self._standardised(value) - location) / log_scale.exp()
        if shape is None:
            return residual, -log_scale
        residual, log_slope = transforms.sinh_arcsinh(residual, *shape)
        return residual, log_slope - log_scale

    def _side(self, value: Tensor) -> Tensor:
        at_low, at_high = value <= self.kind.low, value >= self.kind.high
        return (at_high & self.censored[1]).double() - (at_low & self.censored[0]).double()

    def _drawn_past_bounds(
        self, noise: Tensor, value: Tensor, generator: Generator | None
    ) -> Tensor:
        if not self.censored.any():
            return noise
        side = self._side(value)
        beyond = transforms.truncated_normal(
            side * noise, torch.full_like(noise, math.inf), generator
        )
        return torch.where(side == 0, noise, side * beyond)

    def _targets(self, rows: Rows) -> Targets:
        return Targets(
            self.features.of(rows), self._standardised(rows.value), self._side(rows.value)
        )

    def _fit_spline(self, rows: Rows) -> None:
        residual, _ = self._residual(rows.value, rows.parents)
        self.spline.fit(self._drawn_past_bounds(residual, rows.value, rows.generator))

    def _choose_link(self, value: Tensor, x: Tensor, generator: Generator | None) -> None:
        """Additive or multiplicative: whichever leaves the more Gaussian residuals."""
        spread = value.std()
        for end, (bound, outward) in enumerate([(self.kind.low, -1), (self.kind.high, 1)]):
            gaps = (value - bound).abs()
            self.censored[end] = (gaps == 0).sum() >= max(3, len(value) / 100)
            if math.isfinite(bound) and not self.censored[end]:
                # The link's own end lies just outside, so that the bound has finite noise.
                margin = (gaps[gaps > 0].min() / 10).clamp(max=spread / 100)
                self.link.ends[end] = bound + outward * margin.clamp(min=1e-12 * abs(bound))
        if not self.link.ends.isfinite().any():
            return
        # Random smooth features stand in for the curve that the location may later take.
        count = min(30, len(x) // 20)
        slopes = torch.randn(x.shape[1], count, dtype=x.dtype, generator=generator)
        offsets = torch.randn(count, dtype=torch.float32, generator=generator)
        bends = (x.asinh() @ slopes / max(1, x.shape[1]) ** 0.5 + offsets).tanh()
        basis = with_intercept(torch.cat([x.clamp(-30, 30), bends], 1))
        reach = (value - self.link.ends[self.link.ends.isfinite()][0]).abs().max()
        knees, scores = [spread / 20, spread, 4 * reach], []
        for preference, knee in zip([2.0, 0.0, 0.0], knees, strict=True):
            self.link.knee = knee
            free = self.link(value)[:, None]
            residual = free - basis @ least_squares(basis, free)
            scores.append(
                self.link.log_slope(value).sum() - len(x) * residual.std().log() + preference
            )
        self.link.knee = knees[int(torch.stack(scores).argmax())]
