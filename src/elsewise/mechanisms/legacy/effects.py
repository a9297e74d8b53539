"""What the parents do to every image, in version 2 of the image mechanisms."""

import torch
from torch import Tensor

from elsewise.mechanisms.image.deformation import Deformation
from elsewise.mechanisms.image.effects import Effects
from elsewise.mechanisms.legacy.fields import GainField, MeanImage
from elsewise.networks.encoders import ArrayScaling
from elsewise.networks.features import ParentFeatures
from elsewise.networks.grids import per_row, white_noise


class MeanAndGain(Effects):
    """A deformation; or else a mean image, which stays in the standard form, and a gain."""

    is_determined: Tensor

    def __init__(self, scaling: ArrayScaling, features: ParentFeatures, may_deform: bool) -> None:
        super().__init__(scaling, features)
        shape, size = scaling.shape, features.plain_size
        self.mean_image, self.gain = MeanImage(shape, size), GainField(shape, size)
        can_deform = may_deform and Deformation.can_hold(shape, size)
        self.deformation = Deformation(shape, size) if can_deform else None
        self.register_buffer("is_determined", torch.tensor(False))
        self.register_buffer("mean_falls_short", torch.tensor(False))

    @property
    def deforms(self) -> bool:
        return self.deformation is not None and bool(self.deformation.is_used)

    def describe(self) -> list[str]:
        if self.deforms:
            return ["deformation"]
        mean = "moving mean" if self.mean_image.moves else "mean"
        return [mean, "gain"] if self.gain.strengths.any() else [mean]

    def remove(self, scaled: Tensor, features: Tensor) -> Tensor:
        if self.deforms:
            return self.edit(scaled, features, torch.zeros_like(features))
        return self._with_gain(scaled, features, -1)

    def restore(self, standard: Tensor, features: Tensor) -> Tensor:
        if self.deforms:
            return self.edit(standard, torch.zeros_like(features), features)
        return self._with_gain(standard, features, 1)

    def log_determinant(self, scaled: Tensor, features: Tensor) -> Tensor:
        return -self.gain.chosen(self._plain(features)).expand_as(scaled).flatten(1).sum(1)

    def mean(self, features: Tensor) -> Tensor:
        return self._with_gain(self.mean_image(self._plain(features)), features, -1)

    def edit(self, scaled: Tensor, old: Tensor, new: Tensor) -> Tensor:
        if self.deformation is not None and self.deforms:
            return self.deformation(scaled, self._plain(old), self._plain(new))
        before, after = self.mean(old), self.mean(new)
        leftover = self.remove(scaled, old) - before
        if self.is_determined:
            noise = white_noise(leftover)
            moved, error = (
                part.square().flatten(1).mean(1) for part in (after - before, leftover - noise)
            )
            leftover = noise.lerp(leftover, per_row((-moved / (error + 1e-12)).exp(), leftover))
        return self.restore(after + leftover, new)

    def bounds(self, features: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self._inputs[0].scaled_range()
        return self._with_gain(low, features, -1), self._with_gain(high, features, -1)

    def _with_gain(self, images: Tensor, features: Tensor, power: int) -> Tensor:
        if not self.gain.strengths.any():
            return images
        black, log_gain = self._inputs[0].scaled_number(0), self.gain.chosen(self._plain(features))
        return torch.addcmul(black, images - black, (power * log_gain).exp())
