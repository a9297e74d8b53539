"""Mechanisms for categories, ordered levels and counts.

Many noises give the same discrete value, so abduction draws one. How the worlds are coupled
(Gumbel-max, or a shared quantile) is an assumption that no data can test.
"""

import itertools
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Generator, Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.mechanisms.base import drawing_from
from elsewise.mechanisms.registry import register
from elsewise.mechanisms.scalar.corrected import MAX_ROWS_AT_ONCE, CorrectedMechanism
from elsewise.mechanisms.scalar.discrete_fit import DiscreteFit
from elsewise.mechanisms.variants import Assessment, Numbers, as_variants
from elsewise.stats.transforms import normal_log_mass, normal_nodes, truncated_normal
from elsewise.training.budget import Budget

_FAR, _NUDGE = 1e6, 1e-6
_MAX_INTERACTING = 8


class Discrete(CorrectedMechanism):
    """A generalised linear model by L-BFGS, with a weak Gaussian prior that tames separation."""

    added_in_version_2 = ("level_effects", "level_precisions")
    level_precisions: Tensor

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
        self.level_effects = nn.Parameter(self.slopes.new_zeros(sum(self.pooled.values()), size))
        self.register_buffer("level_precisions", self.slopes.new_ones(len(self.level_effects)))

    @property
    def form(self) -> str:
        parts = ["quadratic" if self.pairs.numel() else "line"]
        if self.pooled:
            parts.append("pooled levels")
        if self.is_corrected:
            parts.append("correction")
        return " + ".join(parts) if self.parent_kinds else ""

    def start(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        everything = (train + held_out).in_order()
        self.features.start(everything)
        self._start_levels(everything.value)
        # Without parents, the labels' shares are the whole fit.
        if self.parent_kinds or not self.kind.has_labels:
            self.refit(everything)

    def refit(self, rows: Rows) -> None:
        self._fit(rows.at_most(MAX_ROWS_AT_ONCE)).solve()

    def assess(self, rows: Rows, multipliers: Tensor) -> Assessment | None:
        if self.features.embedded:
            return None
        fit, layers = self._fit(rows), dict[Tensor, Tensor]()
        if self.network is not None and self.is_corrected:
            inputs = self.network[:-1](self.features(rows.parents, len(rows)))
            layers[self.network.get_parameter(f"{len(self.network) - 1}.weight")] = inputs
        scores = self._level_scores(rows.value, fit.predictors())
        if (found := fit.vary(layers, scores, multipliers, rows.generator)) is None:
            return None
        changes, loss = found
        counts = rows.value.unique(return_counts=True)[1].double()
        without_parents = -float(counts @ (counts / len(rows)).log())
        held_out_fit = 1 - loss / without_parents if without_parents else math.nan
        return Assessment(as_variants(self, changes), held_out_fit)

    def expectation(self, parents: Parents, count: int, numbers: Numbers | None) -> Tensor:
        codes = torch.arange(len(self.kind.labels), dtype=torch.float64)
        values = codes if numbers is None else numbers(codes)
        return self._probabilities(self._predictors(parents, count)) @ values

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        return torch.ones(len(value), dtype=torch.bool)

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        return self._log_mass(value, self._predictors(parents, len(value)))

    def _predictors(self, parents: Parents, count: int) -> Tensor:
        linear = self._terms(self.features.plain(parents, count)) @ self.slopes
        for places in self._level_places(parents):
            linear = linear + self.level_effects[places]
        correction = self.correction(parents, count)
        return linear if correction is None else linear + correction

    def _level_places(self, parents: Parents) -> list[Tensor]:
        """For each pooled parent, each row's place in `level_effects`."""
        starts = itertools.accumulate(self.pooled.values(), initial=0)
        return [codes + next(starts) for codes in self.pooled_codes(parents)]

    def _terms(self, x: Tensor) -> Tensor:
        """The features, and their squares and products where they are few."""
        inside = x.clamp(-3, 3)
        return torch.cat(
            [x.clamp(-1e4, 1e4), inside[:, self.pairs[0]] * inside[:, self.pairs[1]]], 1
        )

    def _fit(self, rows: Rows) -> DiscreteFit:
        correction = None if self.features.embedded else self.correction(rows.parents, len(rows))
        return DiscreteFit(
            x=self._terms(self.features.of(rows)),
            places=self._level_places({name: rows.parent(name) for name in self.pooled}),
            level_counts=list(self.pooled.values()),
            offset=0.0 if correction is None else correction.detach(),
            slopes=self.slopes,
            levels=self.levels,
            level_effects=self.level_effects,
            level_precisions=self.level_precisions,
            log_mass=partial(self._log_mass, rows.value),
            slope_penalty=self._slope_penalty,
        )

    def _shares(self, value: Tensor) -> Tensor:
        counts = value.long().bincount(minlength=len(self.levels)).double() + 0.5
        return counts / counts.sum()

    def _slope_penalty(self, slopes: Tensor) -> Tensor:
        lines, products = slopes.tensor_split([self.features.plain_size])
        # Heavy tails: a weak product stays near zero, and a strong one is hardly shrunk.
        return lines.square().sum() / 50 + 2 * torch.log1p(products**2 / 0.02).sum()

    def _start_levels(self, value: Tensor) -> None:
        raise NotImplementedError

    def _probabilities(self, predictors: Tensor) -> Tensor:
        """Of each label, in each row."""
        raise NotImplementedError

    def _log_mass(self, value: Tensor, predictors: Tensor) -> Tensor:
        raise NotImplementedError

    def _level_scores(self, value: Tensor, predictors: Tensor) -> Tensor:
        """The slope of each row's log mass by each of `levels`."""
        before, slopes = self._log_mass(value, predictors), []
        for position, level in enumerate(self.levels.tolist()):
            self.levels[position] += _NUDGE
            slopes.append((self._log_mass(value, predictors) - before) / _NUDGE)
            self.levels[position] = level
        return torch.stack(slopes, 1)


@register("GumbelMax", version=2)
class GumbelMax(Discrete):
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
        cumulative = self._probabilities(self._predictors(parents, len(normal))).cumsum(1)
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

    def _probabilities(self, predictors: Tensor) -> Tensor:
        return (predictors + self.levels).softmax(1)

    def _level_scores(self, value: Tensor, predictors: Tensor) -> Tensor:
        return nn.functional.one_hot(value.long(), len(self.levels)) - self._probabilities(
            predictors
        )

    def _log_mass(self, value: Tensor, predictors: Tensor) -> Tensor:
        return (predictors + self.levels).log_softmax(1).gather(1, value.long()[:, None])[:, 0]


class _Stepped(Discrete):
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


@register("OrderedSteps", version=2)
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

    def _probabilities(self, predictors: Tensor) -> Tensor:
        below = torch.special.ndtr(self._thresholds() - predictors)
        return below.diff(prepend=torch.zeros_like(predictors), append=torch.ones_like(predictors))

    def _edges(self, value: Tensor) -> tuple[Tensor, Tensor]:
        far = value.new_tensor([_FAR])
        edges = torch.cat([-far, self._thresholds(), far])
        return edges[value.long()], edges[value.long() + 1]

    def _step(self, position: Tensor) -> Tensor:
        return torch.searchsorted(self._thresholds(), position.contiguous()).double()


@register("CountSteps", version=2)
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

    def expectation(self, parents: Parents, count: int, numbers: Numbers | None) -> Tensor:
        (noise, weights), means = normal_nodes(401), []
        for predictors in self._predictors(parents, count).split(1000):
            location, scale = self._location_scale(predictors)
            counts = self._step(location[:, None] + scale[:, None] * noise)
            values = counts if numbers is None else numbers(counts.flatten()).view_as(counts)
            means.append(values @ weights)
        return torch.cat(means)

    def _start_levels(self, value: Tensor) -> None:
        centre = value.median() + 0.5
        self.typical = torch.stack([centre, ((value + 0.5) / centre).log().std().clamp(min=1e-4)])

    def _slope_penalty(self, slopes: Tensor) -> Tensor:
        return super()._slope_penalty(slopes) + 20 * slopes[:, 1].square().sum()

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
