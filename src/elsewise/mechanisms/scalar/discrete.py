"""Mechanisms for categories, ordered levels and counts.

Many noises give the same discrete value, so abduction draws one. How the worlds are coupled
(Gumbel-max, or a shared quantile) is an assumption that no data can test.
"""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.mechanisms.base import drawing_from
from elsewise.mechanisms.registry import register
from elsewise.mechanisms.scalar.corrected import MAX_ROWS_AT_ONCE, CorrectedMechanism
from elsewise.networks.transforms import normal_log_mass, truncated_normal

_FAR = 1e6
_MAX_INTERACTING = 8


class _Discrete(CorrectedMechanism):
    """A generalised linear model by L-BFGS, with a weak Gaussian prior that tames separation."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        size = self.correction_size
        inputs = self.features.plain_size
        interacting = inputs if inputs <= _MAX_INTERACTING else 0
        self.pairs = torch.triu_indices(interacting, interacting)
        self.slopes = nn.Parameter(
            torch.zeros(inputs + self.pairs.shape[1], size, dtype=torch.float64)
        )
        self.levels = nn.Parameter(torch.zeros(len(kind.labels) or 4, dtype=torch.float64))

    @property
    def form(self) -> str:
        parts = ["quadratic" if self.pairs.numel() else "line"]
        if self.is_corrected:
            parts.append("network")
        return " + ".join(parts) if self.parent_kinds else ""

    def start(self, train: Rows, held_out: Rows, deadline: float) -> None:
        everything = train + held_out
        self.features.start(everything)
        self._start_levels(everything.value)
        self.refit(everything)

    def refit(self, rows: Rows) -> None:
        rows = rows.at_most(MAX_ROWS_AT_ONCE)
        x = self._terms(self.features.of(rows))
        correction = None if self.features.embedded else self.correction(rows.parents, len(rows))
        offset = 0.0 if correction is None else correction.detach()
        anchor = self.levels.detach().clone()
        optimiser = torch.optim.LBFGS(
            [parameter for parameter in (self.slopes, self.levels) if parameter.numel()],
            max_iter=60,
            history_size=10,
            tolerance_change=1e-3 / len(rows),
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimiser.zero_grad()
            prior = self._slope_penalty() + (self.levels - anchor).square().sum() / 50
            loss = (prior - self._log_mass(rows.value, x @ self.slopes + offset).sum()) / len(rows)
            loss.backward()
            return loss.detach()

        optimiser.step(objective)

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        return torch.ones(len(value), dtype=torch.bool)

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        return self._log_mass(value, self._predictors(parents, len(value)))

    def _predictors(self, parents: Parents, count: int) -> Tensor:
        linear = self._terms(self.features.plain(parents, count)) @ self.slopes
        correction = self.correction(parents, count)
        return linear if correction is None else linear + correction

    def _terms(self, x: Tensor) -> Tensor:
        """The features, and their squares and products where they are few."""
        inside = x.clamp(-3, 3)
        return torch.cat(
            [x.clamp(-1e4, 1e4), inside[:, self.pairs[0]] * inside[:, self.pairs[1]]], 1
        )

    def _shares(self, value: Tensor) -> Tensor:
        counts = value.long().bincount(minlength=len(self.levels)).double() + 0.5
        return counts / counts.sum()

    def _slope_penalty(self) -> Tensor:
        lines, products = self.slopes.tensor_split([self.features.plain_size])
        # Heavy tails: a weak product stays near zero, and a strong one is hardly shrunk.
        return lines.square().sum() / 50 + 2 * torch.log1p(products**2 / 0.02).sum()

    def _start_levels(self, value: Tensor) -> None:
        raise NotImplementedError

    def _log_mass(self, value: Tensor, predictors: Tensor) -> Tensor:
        raise NotImplementedError


@register("GumbelMax")
class GumbelMax(_Discrete):
    """value = argmax(logits(parents) + Gumbel noise), after Oberst and Sontag (2019).

    >>> scm = ew.SCM("age -> group").fit(patients.assign(group=list("ab") * 1000))
    >>> type(scm.mechanisms["group"]).__name__
    'GumbelMax'
    """

    kinds = ("categorical", "ordinal")

    @property
    def correction_size(self) -> int:
        return len(self.kind.labels)

    def sample_noise(self, count: int, generator: Generator | None = None) -> Tensor:
        noise = torch.empty(count, len(self.levels), dtype=torch.float64)
        return -noise.exponential_(generator=generator).log()

    def noise_log_prob(self, noise: Tensor) -> Tensor:
        return -(noise + (-noise).exp()).sum(1)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        return (self._predictors(parents, len(noise)) + self.levels + noise).argmax(1).double()

    def quantile(
        self, normal: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        cumulative = (self._predictors(parents, len(normal)) + self.levels).softmax(1).cumsum(1)
        return (cumulative[:, :-1] < torch.special.ndtr(normal)[:, None]).sum(1).double()

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        # The winner's score is a standard Gumbel; the others are Gumbels truncated below it.
        logits = (self._predictors(parents, len(value)) + self.levels).log_softmax(1)
        gumbels, winner = (
            drawing_from(generator, self.sample_noise, len(value)),
            value.long()[:, None],
        )
        top = gumbels.gather(1, winner)
        scores = torch.minimum(-torch.logaddexp(-top, -(logits + gumbels)), top - 1e-5)
        return scores.scatter(1, winner, top) - logits

    def _start_levels(self, value: Tensor) -> None:
        self.levels.copy_(self._shares(value).log())

    def _log_mass(self, value: Tensor, predictors: Tensor) -> Tensor:
        return (predictors + self.levels).log_softmax(1).gather(1, value.long()[:, None])[:, 0]


class _Stepped(_Discrete):
    """The step on which location + scale·noise falls: an inverse CDF with normal noise."""

    correction_size = 2

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        location, scale = self._location_scale(self._predictors(parents, len(noise)))
        return self._step(location + scale * noise)

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        return truncated_normal(
            *self._noise_range(value, self._predictors(parents, len(value))), generator
        )

    def _log_mass(self, value: Tensor, predictors: Tensor) -> Tensor:
        return normal_log_mass(*self._noise_range(value, predictors))

    def _noise_range(self, value: Tensor, predictors: Tensor) -> tuple[Tensor, Tensor]:
        location, scale = self._location_scale(predictors)
        low, high = self._edges(value)
        # Open ends are far but finite, which keeps gradients finite.
        return (
            torch.where(
                low > -_FAR, (low - location) / scale, ((high - location) / scale).clamp(max=0) - 40
            ),
            torch.where(
                high < _FAR, (high - location) / scale, ((low - location) / scale).clamp(min=0) + 40
            ),
        )

    def _location_scale(self, predictors: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _edges(self, value: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _step(self, position: Tensor) -> Tensor:
        raise NotImplementedError


@register("OrderedSteps")
class OrderedSteps(_Stepped):
    """An ordered probit with free thresholds, whose location is any function of the parents.

    >>> scm = ew.SCM("age -> treated").fit(patients)
    >>> type(scm.mechanisms["treated"]).__name__
    'OrderedSteps'
    """

    kinds = ("ordinal",)
    correction_size = 1

    def _thresholds(self) -> Tensor:
        gaps = torch.cat([self.levels[:1], self.levels[1:-1].exp()])
        return gaps.cumsum(0)[: len(self.levels) - 1]

    def _start_levels(self, value: Tensor) -> None:
        thresholds = torch.special.ndtri(self._shares(value).cumsum(0)[:-1])
        self.levels[:-1] = torch.cat([thresholds[:1], thresholds.diff().log()])

    def _location_scale(self, predictors: Tensor) -> tuple[Tensor, Tensor]:
        return predictors[:, 0], predictors.new_ones(())

    def _edges(self, value: Tensor) -> tuple[Tensor, Tensor]:
        far = value.new_tensor([_FAR])
        edges = torch.cat([-far, self._thresholds(), far])
        return edges[value.long()], edges[value.long() + 1]

    def _step(self, position: Tensor) -> Tensor:
        return torch.searchsorted(self._thresholds(), position.contiguous()).double()


@register("CountSteps")
class CountSteps(_Stepped):
    """Steps at a Box-Cox power of k + ½, so counts may vary more or less than Poisson ones.

    `levels` holds the location, the log scale, the power's logit, and how far the edge of zero
    moves, which lets zeros be rarer or commoner than the rest suggests.

    >>> scm = ew.SCM("age -> treated").fit(ew.Dataset(patients, kinds={"treated": "count"}))
    >>> type(scm.mechanisms["treated"]).__name__
    'CountSteps'
    """

    kinds = ("count",)
    typical: Tensor

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        self.register_buffer("typical", torch.ones(2, dtype=torch.float64))

    def _start_levels(self, value: Tensor) -> None:
        centre = value.median() + 0.5
        self.typical = torch.stack([centre, ((value + 0.5) / centre).log().std().clamp(min=1e-4)])

    def _slope_penalty(self) -> Tensor:
        return super()._slope_penalty() + 20 * self.slopes[:, 1].square().sum()

    def _warp(self, count: Tensor) -> Tensor:
        power = self._power()
        return torch.expm1(power * (count / self.typical[0]).log()) / power / self.typical[1]

    def _power(self) -> Tensor:
        return 0.02 + 0.98 * self.levels[2].sigmoid()

    def _zero_edge(self) -> Tensor:
        half, next_half = self._warp(self.levels.new_tensor([0.5, 1.5]))
        return next_half - (next_half - half) * self.levels[3].exp()

    def _location_scale(self, predictors: Tensor) -> tuple[Tensor, Tensor]:
        location, log_scale = (predictors + self.levels[:2]).T
        return location, (6 * (log_scale / 6).tanh()).exp()

    def _edges(self, value: Tensor) -> tuple[Tensor, Tensor]:
        low = torch.where(value > 1, self._warp(value.clamp(min=1) - 0.5), self._zero_edge())
        high = torch.where(value > 0, self._warp(value + 0.5), self._zero_edge())
        return torch.where(value > 0, low, -_FAR), high

    def _step(self, position: Tensor) -> Tensor:
        power = self._power()
        base = (1 + power * self.typical[1] * position).clamp(min=0)
        count = (self.typical[0] * base ** (1 / power)).round().clamp(1, math.ldexp(1, 53))
        return torch.where(position > self._zero_edge(), count, 0.0)
