"""What the parents explain of an array in closed form, taken out before any network sees it."""

import math

import torch
from torch import Tensor, nn

from elsewise.data.kinds import Kind, Vector
from elsewise.networks.encoders import ArrayScaling
from elsewise.stats.least_squares import with_intercept


def _centred_axis(images: Tensor, axis: int) -> Tensor:
    size = images.shape[axis]
    return torch.arange(size, dtype=torch.float32, device=images.device) - (size - 1) / 2


def _shifted(images: Tensor, distance: Tensor, axis: int) -> Tensor:
    """Sinc interpolation round a circle, which loses nothing: the opposite shift undoes it."""
    frequencies = torch.fft.rfftfreq(images.shape[axis], dtype=torch.float32, device=images.device)
    frequencies = frequencies.where(frequencies < 0.5, 0).view(-1, *[1] * (3 - axis))
    turn = torch.exp(-2j * math.pi * frequencies * distance.float())
    return torch.fft.irfft(
        torch.fft.rfft(images.float(), dim=axis) * turn, images.shape[axis], axis
    )


class ConditionalScaling(nn.Module):
    """Takes out the effects of the parents that are linear in their features.

    A vector loses its trend. An image is divided by the brightness of its foreground and, on an
    empty background, moved and sheared to a standard pose.
    """

    weights: Tensor
    limits: Tensor
    leftover: Tensor
    pose: Tensor

    def __init__(self, kind: Kind, features: int) -> None:
        super().__init__()
        self.scaling = ArrayScaling(kind)
        self.is_vector = isinstance(kind, Vector)
        outputs = kind.shape[0] if self.is_vector else 1
        self.register_buffer("weights", torch.zeros(1 + features, outputs, dtype=torch.float64))
        self.register_buffer("limits", torch.ones(2, dtype=torch.float64))
        self.register_buffer("leftover", torch.ones(outputs, dtype=torch.float64))
        self.register_buffer("pose", torch.zeros(1 + features, 3, dtype=torch.float64))

    def forward(self, values: Tensor, x: Tensor) -> Tensor:
        offset, gain = self._affine(x)
        standard = ((self.scaling(values) - offset) / gain).float()
        if not self.pose.any():
            return standard
        down, across = self._displacements(standard, x)
        return _shifted(_shifted(standard, -down, 2), -across, 3)

    def inverse(self, standard: Tensor, x: Tensor) -> Tensor:
        if self.pose.any():
            down, across = self._displacements(standard, x)
            standard = _shifted(_shifted(standard, across, 3), down, 2)
        offset, gain = self._affine(x)
        return self.scaling.inverse(standard * gain + offset)

    def log_determinant(self, x: Tensor) -> Tensor:
        """Of `forward`, for each row."""
        log_spread = (self._affine(x)[1] * self.scaling.spread).log()
        return -log_spread.expand(len(x), *self.scaling.shape).flatten(1).sum(1)

    def _affine(self, x: Tensor) -> tuple[Tensor | float, Tensor]:
        trend = with_intercept(x) @ self.weights
        if self.is_vector:
            return trend, self.leftover
        return 0.0, trend.clamp(self.limits[0], self.limits[1])[..., None, None]

    def _displacements(self, images: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of each image downwards, and of each of its rows to the right."""
        down, right, lean = (with_intercept(x) @ self.pose).T[..., None, None, None]
        return down, right + lean * _centred_axis(images, 2)[:, None]
