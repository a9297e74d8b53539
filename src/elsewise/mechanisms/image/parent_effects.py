"""What the parents do to every case, learned directly and taken out before a network sees it."""

import math
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from elsewise.data.kinds import Kind
from elsewise.data.rows import Rows
from elsewise.mechanisms.image.deformation import Deformation
from elsewise.mechanisms.image.predictor import training_steps
from elsewise.mechanisms.image.variogram import variogram
from elsewise.networks.encoders import ArrayScaling
from elsewise.networks.features import ParentFeatures
from elsewise.networks.fields import GainField, MeanImage
from elsewise.networks.grids import per_row, white_noise
from elsewise.stats.least_squares import least_squares, with_intercept
from elsewise.training.budget import Budget
from elsewise.training.stage import Stage, clearly_lower

_VALUES_FOR_STATISTICS, _VALUES_TO_REGISTER = 2**23, 2**25
_MAX_CASES_TO_REGISTER = 600
_PATTERN_PIXELS = 512
_MAX_NUGGET = 0.25
# A finished mean leaves about the nugget, which is itself known only to a quarter or so.
_MAX_LEFT_OVER_NUGGET = 1.5
# What no gain, an overall one and a field must each earn, in nats a pixel.
_GAIN_PRICES = (0.0, 0.01, 0.035)


class Effects(nn.Module):
    """Between scaled arrays and their *standard* form, from which the parents' effect is gone.

    Args:
        scaling: The mechanism's own, like `features`. They are used here, and saved there.
    """

    def __init__(self, scaling: ArrayScaling, features: ParentFeatures) -> None:
        super().__init__()
        self._inputs = scaling, features

    @property
    def deforms(self) -> bool:
        return False

    def describe(self) -> list[str]:
        """The parts in use."""
        return ["linear trend"]

    def start(self, train: Rows, budget: Budget) -> None:
        raise NotImplementedError

    def stages(self, rows: int) -> list[Stage]:
        return []

    def remove(self, scaled: Tensor, features: Tensor) -> Tensor:
        raise NotImplementedError

    def restore(self, standard: Tensor, features: Tensor) -> Tensor:
        raise NotImplementedError

    def expected(self, features: Tensor) -> Tensor:
        """The mean of the scaled arrays with these features."""
        raise NotImplementedError

    def log_determinant(self, features: Tensor) -> Tensor:
        """Of `remove`, for each row."""
        raise NotImplementedError

    def _plain(self, features: Tensor) -> Tensor:
        return features[:, : self._inputs[1].plain_size]

    def _scaled_and_plain(self, rows: Rows) -> tuple[Tensor, Tensor]:
        scaling, features = self._inputs
        return scaling(rows.value), features.of(rows).clamp(-30, 30).float()

    def _sample(self, rows: Rows, values: int = _VALUES_FOR_STATISTICS) -> Rows:
        return rows.at_most(max(64, values // self._inputs[0].kind.size))


class LinearTrend(Effects):
    """For vectors: each entry loses its regression on the parents, and gets unit spread."""

    weights: Tensor
    spread: Tensor

    def __init__(self, scaling: ArrayScaling, features: ParentFeatures) -> None:
        super().__init__(scaling, features)
        self.register_buffer("weights", torch.zeros(1 + features.plain_size, scaling.kind.size))
        self.register_buffer("spread", torch.ones(scaling.kind.size))

    def start(self, train: Rows, budget: Budget) -> None:
        scaled, plain = self._scaled_and_plain(self._sample(train))
        if len(plain) >= 5 * len(self.weights):
            self.weights = least_squares(with_intercept(plain.double()), scaled).float()
            self.spread = (scaled - self._trend(plain)).std(0).clamp(min=1e-5)

    def remove(self, scaled: Tensor, features: Tensor) -> Tensor:
        return (scaled - self._trend(features)) / self.spread

    def restore(self, standard: Tensor, features: Tensor) -> Tensor:
        return standard * self.spread + self._trend(features)

    def log_determinant(self, features: Tensor) -> Tensor:
        return -self.spread.log().sum().expand(len(features))

    def expected(self, features: Tensor) -> Tensor:
        return self._trend(features)

    def _trend(self, features: Tensor) -> Tensor:
        return with_intercept(self._plain(features)) @ self.weights


class ImageEffects(Effects):
    """For images and volumes: a deformation; or else a mean image and a gain.

    Each is used only where the rows bear it out. The mean stays in the standard form, and networks
    get it beside the image: taking it out would leave its negative on an empty background.

    Attributes:
        parts: Those that may be used. The ablation benchmark leaves out one at a time.
        is_determined: Whether the parents all but fix the image.
        mean_falls_short: Whether the mean's first training left much that the parents explain.
    """

    parts: ClassVar[frozenset[str]] = frozenset({"mean", "pattern", "gain", "deformation"})
    is_determined: Tensor
    mean_falls_short: Tensor

    def __init__(self, scaling: ArrayScaling, features: ParentFeatures, may_deform: bool) -> None:
        super().__init__(scaling, features)
        shape, size = scaling.shape, features.plain_size
        self.mean_image, self.gain = MeanImage(shape, size), GainField(shape, size)
        can_deform = may_deform and Deformation.can_hold(shape, size)
        self.deformation = Deformation(shape, size) if can_deform else None
        self.register_buffer("is_determined", torch.tensor(False))
        self.register_buffer("mean_falls_short", torch.tensor(False))
        self._nugget = math.inf

    @property
    def deforms(self) -> bool:
        return self.deformation is not None and bool(self.deformation.is_used)

    def describe(self) -> list[str]:
        if self.deforms:
            return ["deformation"]
        mean = "moving mean" if self.mean_image.moves else "mean"
        return [mean, "gain"] if self.gain.strengths.any() else [mean]

    def start(self, train: Rows, budget: Budget) -> None:
        if not self._inputs[1].plain_size:
            return
        if "mean" in self.parts and not self._inputs[1].embedded:
            self._nugget, between_neighbours = variogram(train, *self._inputs)
            self.is_determined.fill_(self._nugget < _MAX_NUGGET * between_neighbours)
        if "deformation" in self.parts and self.deformation is not None and not self.is_determined:
            rows = self._sample(train, _VALUES_TO_REGISTER).at_most(_MAX_CASES_TO_REGISTER)
            self.deformation.fit(*self._scaled_and_plain(rows), budget.part("registration", 0.4))
        if "mean" in self.parts:
            scaled, _ = self._scaled_and_plain(self._sample(train))
            self.mean_image.average.copy_(scaled.mean(0, keepdim=True))
            self.mean_image.dense.detail.fill_(self.is_determined)
        if "gain" in self.parts and not self.deforms:
            (scaled, plain), features = self._scaled_and_plain(self._sample(train)), self._inputs[1]
            zeros = (-features.centre / features.spread).float()
            self.gain.start(scaled - self._black(), plain, zeros)

    def stages(self, rows: int) -> list[Stage]:
        if self.deforms or not self._inputs[1].plain_size:
            return []
        stages = []
        if "mean" in self.parts:
            stages += self._mean_stages(rows)
        if "gain" in self.parts and not self.is_determined:
            stages.append(
                Stage(
                    self._gain_loss,
                    self.gain,
                    training_steps(rows, 6),
                    64,
                    5e-3,
                    share=0.03,
                    heavy=True,
                    conclude=self._choose_gain,
                    name="gain",
                )
            )
        return stages

    def remove(self, scaled: Tensor, features: Tensor) -> Tensor:
        plain = self._plain(features)
        if self.deformation is not None and self.deforms:
            return self.deformation(scaled, plain, torch.zeros_like(plain))
        return self._with_gain(scaled, plain, -1)

    def restore(self, standard: Tensor, features: Tensor) -> Tensor:
        plain = self._plain(features)
        if self.deformation is not None and self.deforms:
            return self.deformation(standard, torch.zeros_like(plain), plain)
        return self._with_gain(standard, plain, 1)

    def log_determinant(self, features: Tensor) -> Tensor:
        """A deformation's change of volume is left out."""
        log_gain = self.gain.chosen(self._plain(features))
        return -log_gain.expand(-1, *self._inputs[0].shape).flatten(1).sum(1)

    def expected(self, features: Tensor) -> Tensor:
        return self.restore(self.mean(features), features)

    def mean(self, features: Tensor) -> Tensor:
        """Of the standard form."""
        plain = self._plain(features)
        return self._with_gain(self.mean_image(plain), plain, -1)

    def edit(self, scaled: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """The counterfactual if what is left of a case does not depend on the parents."""
        if self.deformation is not None and self.deforms:
            return self.deformation(scaled, self._plain(old), self._plain(new))
        before, after = self.mean(old), self.mean(new)
        leftover = self.remove(scaled, old) - before
        if self.is_determined:
            # The leftover is then the mean's own error, which would be a ghost anywhere else.
            noise = white_noise(leftover)
            moved, error = (
                part.square().flatten(1).mean(1) for part in (after - before, leftover - noise)
            )
            leftover = noise.lerp(leftover, per_row((-moved / (error + 1e-12)).exp(), leftover))
        return self.restore(after + leftover, new)

    def bounds(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest standard values that the kind allows."""
        scaling, plain = self._inputs[0], self._plain(features)
        low, high = (scaling.scaled_number(end) for end in (scaling.kind.low, scaling.kind.high))
        return self._with_gain(low, plain, -1), self._with_gain(high, plain, -1)

    def _black(self) -> Tensor:
        return self._inputs[0].scaled_number(0.0)

    def _with_gain(self, images: Tensor, plain: Tensor, power: int) -> Tensor:
        if not self.gain.strengths.any():
            return images
        black = self._black()
        return torch.addcmul(black, images - black, (power * self.gain.chosen(plain)).exp())

    def _mean_stages(self, rows: int) -> list[Stage]:
        """Both networks get a short trial. The better goes on if it has more to learn."""
        epochs, share = (150, 4.0) if self.is_determined else (8, 0.05)
        mean, steps = self.mean_image, training_steps(rows, epochs)
        dense = Stage(
            self._mean_loss, mean.dense, steps, 64, 3e-3, share=share, heavy=True, name="mean"
        )
        pattern = Stage(
            self._pattern_loss,
            mean.pattern,
            training_steps(rows, 6),
            32,
            1e-2,
            share=0.025,
            heavy=True,
            name="pattern",
        )
        trials = [dense, pattern] if "pattern" in self.parts else [dense]
        longer = [
            replace(
                trial,
                steps=training_steps(rows, 20 if trial is pattern else 80),
                share=0.12,
                name=f"{trial.name}, longer",
                only_if=partial(self._goes_on, trial is pattern),
            )
            for trial in trials
        ]
        trials[-1].conclude = self._choose_mean
        return [*trials, *longer]

    def _goes_on(self, moves: bool) -> bool:
        return bool(self.mean_image.moves) == moves and (moves or bool(self.mean_falls_short))

    def _pattern_loss(self, rows: Rows) -> Tensor:
        """On a few pixels of each image, since every pixel teaches the same weights."""
        scaled, plain = self._scaled_and_plain(rows)
        scaled, behind = scaled.flatten(2), self.mean_image.average.flatten(2)
        count = min(scaled.shape[2], _PATTERN_PIXELS)
        pixels = torch.randint(scaled.shape[2], (count,), generator=rows.generator).to(plain.device)
        drawn = self.mean_image.pattern(plain, behind[..., pixels], pixels)
        return (drawn - scaled[..., pixels]).square().flatten(1).mean(1)

    def _choose_mean(self, held_out: Rows, budget: Budget) -> None:
        scaled, plain = self._scaled_and_plain(self._sample(held_out, 2**20).at_most(500))
        errors = []
        for moves in (False, True):
            self.mean_image.moves.fill_(moves)
            errors.append((self.mean_image(plain) - scaled).square().flatten(1).mean(1))
        # The pattern is slower to draw, so it must be clearly better.
        self.mean_image.moves.fill_(
            "pattern" in self.parts and clearly_lower(errors[1], 0.98 * errors[0])
        )
        falls_short = errors[0].mean() > _MAX_LEFT_OVER_NUGGET * self._nugget
        if falls_short and not self.is_determined:
            self.mean_falls_short.fill_(True)
            self.mean_image.dense.allow_detail()

    def _mean_loss(self, rows: Rows) -> Tensor:
        scaled, plain = self._scaled_and_plain(rows)
        # Absolute error keeps edges sharp, but only the squared error gives a mean.
        bend = 0.1 if self.is_determined else 10.0
        misses = functional.huber_loss(self.mean_image(plain), scaled, "none", bend) / min(1, bend)
        return misses.flatten(1).mean(1)

    def _gain_loss(self, rows: Rows) -> Tensor:
        scaled, plain = self._scaled_and_plain(rows)
        return self.gain.loss(scaled - self._black(), plain)

    def _choose_gain(self, held_out: Rows, budget: Budget) -> None:
        """Keep a gain if cases stray from the mean in proportion to it, by their likelihood."""
        scaled, plain = self._scaled_and_plain(self._sample(held_out))
        leftover, costs = scaled - self.mean_image(plain), []
        self.gain.centre_on(plain)
        choices = plain.new_tensor([[0, 0], [1, 0], [1, 1]])
        for strengths, price in zip(choices, _GAIN_PRICES, strict=True):
            self.gain.strengths.copy_(strengths)
            variance = (leftover / self.gain.chosen(plain).exp()).square().mean(0)
            costs.append(float((variance + 1e-3).log().mean() / 2) + price)
        self.gain.strengths.copy_(choices[costs.index(min(costs))])


def effects_for(
    kind: Kind, scaling: ArrayScaling, features: ParentFeatures, may_deform: bool
) -> Effects:
    if kind.spatial_axes:
        return ImageEffects(scaling, features, may_deform)
    return LinearTrend(scaling, features)
