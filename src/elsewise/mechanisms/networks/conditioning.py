"""What the parents explain of an array in closed form, taken out before any network sees it."""

import math

import torch
from torch import Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.mechanisms.networks.encoders import ArrayScaling

_EXPLAINED_BRIGHTNESS = 0.8


def _with_intercept(x: Tensor) -> Tensor:
    return torch.cat([x.new_ones(len(x), 1), x], 1)


def _least_squares(x: Tensor, y: Tensor) -> Tensor:
    design = _with_intercept(x)
    return torch.linalg.pinv(design.T @ design, hermitian=True, rtol=1e-10) @ design.T @ y.double()


class ConditionalScaling(nn.Module):
    """(array − offset(parents)) / gain(parents), with both linear in the parents' features.

    A vector loses its linear trend. An image is divided by the brightness of its foreground,
    if the parents explain that well. Either way an effect that is linear comes out exact,
    and the network spends itself on the rest.
    """

    weights: Tensor
    limits: Tensor
    leftover: Tensor

    def __init__(self, kind: Kind, features: int) -> None:
        super().__init__()
        self.scaling = ArrayScaling(kind)
        self.is_vector = kind.name == "vector"
        outputs = kind.shape[0] if self.is_vector else 1
        self.register_buffer("weights", torch.zeros(1 + features, outputs, dtype=torch.float64))
        self.register_buffer("limits", torch.ones(2, dtype=torch.float64))
        self.register_buffer("leftover", torch.ones(outputs, dtype=torch.float64))

    def start(self, values: Tensor, x: Tensor) -> None:
        self.scaling.start(values)
        scaled = self.scaling(values)
        if len(x) < 5 * len(self.weights):
            return
        if self.is_vector:
            self.weights = _least_squares(x, scaled)
            self.leftover = (scaled - _with_intercept(x) @ self.weights).std(0).clamp(min=1e-5)
            return
        size = scaled.abs().flatten(1)
        foreground = size.where(size >= size.amax(1, keepdim=True) / 10, math.nan)
        brightness = torch.cat(
            [chunk.nanquantile(0.85, 1, keepdim=True) for chunk in foreground.split(16)]
        )
        weights = _least_squares(x, brightness / brightness.mean())
        unexplained = (brightness - brightness.mean() * _with_intercept(x) @ weights).var()
        if unexplained < (1 - _EXPLAINED_BRIGHTNESS) * brightness.var():
            self.weights = weights
            self.limits = self.limits.new_tensor([0.1, 10.0])

    def forward(self, values: Tensor, x: Tensor) -> Tensor:
        offset, gain = self._affine(x)
        return ((self.scaling(values) - offset) / gain).float()

    def inverse(self, standard: Tensor, x: Tensor) -> Tensor:
        offset, gain = self._affine(x)
        return self.scaling.inverse(standard * gain + offset)

    def log_determinant(self, x: Tensor) -> Tensor:
        """Of `forward`, for each row."""
        log_spread = (self._affine(x)[1] * self.scaling.spread).log()
        return -log_spread.expand(len(x), *self.scaling.shape).flatten(1).sum(1)

    def _affine(self, x: Tensor) -> tuple[Tensor | float, Tensor]:
        trend = _with_intercept(x) @ self.weights
        if self.is_vector:
            return trend, self.leftover
        return 0.0, trend.clamp(self.limits[0], self.limits[1])[..., None, None]
