"""Networks from the parents to a whole image: its mean, and its gain."""

import math

import torch
from torch import Tensor, nn

from elsewise.networks.encoders import perceptron, zeroed
from elsewise.networks.grids import averaged, coarser, enlarged

_MAX_MEAN_VALUES, _MAX_HEAD_WEIGHTS = 2**14, 2**21
_FREQUENCIES = (1.0, 2.0, 4.0, 8.0, 16.0)
_GAIN_CELLS = {2: 12, 3: 5}
_MAX_LOG_GAIN = math.log(10)


class MeanImage(nn.Module):
    """An MLP to the pixels, at a lower resolution if there are many."""

    average: Tensor
    detail: Tensor

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.shape, (channels, *sides) = shape, shape
        excess = max(1, math.prod(shape) / _MAX_MEAN_VALUES)
        self.grid = (channels, *coarser(sides, excess ** (1 / len(sides))))
        outputs = math.prod(self.grid)
        width = 32 * max(2, min(outputs // 3, _MAX_HEAD_WEIGHTS // outputs, 512) // 32)
        inputs = 1 + features * (1 + 2 * len(_FREQUENCIES))
        self.body = nn.Sequential(perceptron(inputs, width, width), nn.SiLU())
        self.head = zeroed(nn.Linear(width, outputs))
        self.register_buffer("average", torch.zeros(1, *shape))
        self.register_buffer("detail", torch.zeros(()))

    def start(self, average: Tensor, is_detailed: bool) -> None:
        """With `is_detailed` it sees sines of the features, and so can change quickly with them."""
        self.average = average.contiguous()
        self.detail.fill_(is_detailed)

    def forward(self, features: Tensor) -> Tensor:
        frequencies = features.new_tensor(_FREQUENCIES)
        angles = features[..., None] * frequencies
        waves = torch.cat([angles.sin(), angles.cos()], 2) * (self.detail / frequencies.sqrt()).repeat(2)
        inputs = torch.cat([features.new_ones(len(features), 1), features, waves.flatten(1)], 1)
        pixels = self.head(self.body(inputs)).float().view(len(features), *self.grid)
        return self.average + enlarged(pixels, self.shape[1:])


class GainField(nn.Module):
    """The log of the factor by which the parents scale an image: overall, and smoothly in space.

    The gain g estimates √(E x⁴ / E x²), the size of the values where there are any. Unlike a mean,
    that does not grow when something merely covers more of the image.

    Attributes:
        strengths: One or zero for the overall gain, and for its variation in space.
    """

    strengths: Tensor
    centre: Tensor

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.sides = shape[1:]
        self.cells = coarser(self.sides, max(4, max(self.sides) / _GAIN_CELLS[len(self.sides)]))
        self.network = perceptron(1 + features, 64, 1 + math.prod(self.cells), zero=True)
        self.register_buffer("strengths", torch.zeros(2))
        self.register_buffer("centre", torch.zeros(1 + math.prod(self.cells)))

    def loss(self, images: Tensor, features: Tensor) -> Tensor:
        """The Gaussian loss x²/g² + 2 log g, with each value weighted by x². Black is zero."""
        power = images.square().mean(1, keepdim=True)
        second, fourth = (averaged(moment, self.cells).flatten(1) for moment in (power, power**2))
        overall, local = self._outputs(features).tensor_split([1], 1)
        total = 1e-3 * local.square()
        for log_gain in (overall, overall.detach() + local):
            total = total + fourth * (-2 * log_gain).exp() + 2 * second * log_gain
        # Dark images count as much as bright ones.
        return (total * (-2 * overall.detach()).exp()).mean(1)

    def centre_on(self, features: Tensor) -> None:
        """Make the gain one on average, so that standard images keep their scale."""
        self.centre = self._outputs(features).mean(0)

    def chosen(self, features: Tensor) -> Tensor:
        """Of shape (n, 1, *sides), or (n, 1, 1, ...) where it does not vary in space."""
        overall, local = (self._outputs(features) - self.centre).tensor_split([1], 1)
        log_gain = (self.strengths[0] * overall).view(-1, 1, *[1] * len(self.sides))
        if self.strengths[1]:
            log_gain = enlarged(log_gain + local.view(-1, 1, *self.cells), self.sides)
        return log_gain.clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)

    def _outputs(self, features: Tensor) -> Tensor:
        # Half precision would round a gain by a visible part of a grey level.
        with torch.autocast(features.device.type, enabled=False):
            return self.network(torch.cat([features.new_ones(len(features), 1), features], 1))
