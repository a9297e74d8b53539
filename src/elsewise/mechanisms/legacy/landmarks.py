"""Tell each patch of an image where it lies from points that the parents place."""

import torch
from torch import Tensor, nn

from elsewise.networks.conditional import Modulation, UNet

_POINTS = 4


class Landmarks(nn.Module):
    """A convolution cannot tell where it is, so it learns slowly what a position or size means."""

    grid: Tensor

    def __init__(self, features: int, network: UNet) -> None:
        super().__init__()
        axes = (torch.linspace(-1, 1, side // network.patch) for side in network.padded)
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"))
        self.register_buffer("grid", grid, persistent=False)
        self.weights = nn.Parameter(
            0.1 * torch.randn(features, 2 * _POINTS) / (features + 1) ** 0.5
        )
        self.centres = nn.Parameter(0.1 * torch.randn(2 * _POINTS))
        self.log_scales = nn.Parameter(torch.zeros(_POINTS, 1, 1, 1))
        width = network.first_width
        self.first, self.second = nn.Conv2d(6 * _POINTS, width, 1), nn.Conv2d(width, width, 1)
        self.modulation, self.last = Modulation(width), nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        # Half precision would round the positions by a visible part of a pixel.
        with torch.autocast(features.device.type, enabled=False):
            points = (features @ self.weights + self.centres).view(-1, _POINTS, 2, 1, 1)
            offsets = (self.grid - points) * self.log_scales.exp()
            squared = offsets.square().sum(2, keepdim=True)
            # Far tails would be denormal numbers, which are slow.
            broad, narrow = ((-rate * squared).clamp(min=-12).exp() for rate in (2, 10))
            maps = torch.cat([broad, 3 * broad * offsets, 2 * narrow, 10 * narrow * offsets], 2)
        hidden = self.first(maps.flatten(1, 2).contiguous(memory_format=torch.channels_last))
        return self.last(self.modulation(self.second(nn.functional.silu(hidden)), embedding))
