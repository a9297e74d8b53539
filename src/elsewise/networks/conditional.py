"""Networks that map a vector or an image to another, steered by an embedding."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from elsewise.networks.encoders import checked_module, zeroed
from elsewise.networks.grids import channels_last, convolution, patches_to_pixels

EMBEDDING_SIZE = 96
USUAL_WIDTH = 32
_COARSEST_SIDE = 8

NetworkMaker = Callable[[int, int], nn.Module]
"""From the numbers of input and output channels to a `module(x, embedding)`."""


class Modulation(nn.Module):
    """A scale and a shift for each channel, from the embedding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(EMBEDDING_SIZE, 2 * channels)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.linear(embedding)[(..., *[None] * (hidden.ndim - 2))].chunk(2, 1)
        return functional.silu(torch.addcmul(shift, hidden, 1 + scale))


class Block(nn.Module):
    """A residual block of convolutions over `axes` spatial axes, or of dense layers if none."""

    def __init__(self, channels: int, axes: int) -> None:
        super().__init__()
        self.first, self.second = (
            convolution(axes, channels, channels, 3, padding=1)
            if axes
            else nn.Linear(channels, channels)
            for _ in range(2)
        )
        zeroed(self.second)
        self.modulation = Modulation(channels)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        return hidden + self.second(self.modulation(self.first(functional.silu(hidden)), embedding))


class DenseNetwork(nn.Module):
    """(n, inputs) to (n, outputs). With no inputs it draws from the embedding alone."""

    def __init__(self, size: int, inputs: int, outputs: int, width: int = USUAL_WIDTH) -> None:
        super().__init__()
        width = min(8 * width, max(2 * width, 2 * size))
        self.stem = nn.Linear(inputs, width) if inputs else None
        self.layout = nn.Linear(EMBEDDING_SIZE, width)
        self.blocks = nn.ModuleList(Block(width, axes=0) for _ in range(2))
        self.last_modulation = Modulation(width)
        self.head = zeroed(nn.Linear(width, outputs))

    def forward(self, x: Tensor | None, embedding: Tensor) -> Tensor:
        hidden = self.layout(embedding) + (0 if self.stem is None else self.stem(x))
        for block in self.blocks:
            hidden = block(hidden, embedding)
        return self.head(self.last_modulation(hidden, embedding)).float()


class UNet(nn.Module):
    """(n, inputs, *sides) to (n, outputs, *sides), working on patches, as deep as the size needs.

    With no inputs it draws from the embedding alone. `depth` counts the blocks at the coarsest
    level. There is no normalisation: it costs a CPU more than it gains in so small a network.
    """

    def __init__(
        self,
        sides: Sequence[int],
        inputs: int,
        outputs: int,
        width: int = USUAL_WIDTH,
        depth: int = 2,
        patch: int | None = None,
    ) -> None:
        super().__init__()
        self.sides, axes = list(sides), len(sides)
        small, medium = (48, 160) if axes == 2 else (24, 80)
        self.patch = patch or (2 if max(sides) <= small else 4 if max(sides) <= medium else 8)
        halvings = max(1, math.ceil(math.log2(max(sides) / self.patch / _COARSEST_SIDE)))
        self.grid = [math.ceil(side / (self.patch * 2**halvings)) for side in sides]
        self.padded = [cells * self.patch * 2**halvings for cells in self.grid]
        widths = [width, *[2 * width] * halvings]
        self.first_width, steps = width, list(pairwise(widths))
        self.stem = None
        if inputs:
            self.stem = convolution(
                axes, inputs, width, 2 * self.patch, self.patch, self.patch // 2
            )
            self.down_blocks = nn.ModuleList(Block(fine, axes) for fine, _ in steps)
            self.downs = nn.ModuleList(
                convolution(axes, fine, coarse, 2, 2) for fine, coarse in steps
            )
        self.layout = nn.Linear(EMBEDDING_SIZE, 16 * math.prod(self.grid))
        self.layout_channels = convolution(axes, 16, widths[-1], 1)
        self.middle = nn.ModuleList(Block(widths[-1], axes) for _ in range(depth))
        self.ups = nn.ModuleList(
            convolution(axes, coarse, 2**axes * fine, 1) for fine, coarse in steps[::-1]
        )
        self.up_blocks = nn.ModuleList(Block(fine, axes) for fine, _ in steps[::-1])
        self.last_modulation = Modulation(width)
        # A volume's patches are so large that a wide head would cost more than all the rest.
        reach = 1 if axes == 2 else 0
        self.head = zeroed(
            convolution(axes, width, outputs * self.patch**axes, 1 + 2 * reach, padding=reach)
        )
        self.to(memory_format=channels_last(axes))  # type: ignore[call-overload]

    def forward(self, x: Tensor | None, embedding: Tensor, hints: Tensor | None = None) -> Tensor:
        """`hints` are added to the patches of the input."""
        layout = self.layout(embedding).view(len(embedding), *self.grid, 16).movedim(-1, 1)
        hidden, skips = self.layout_channels(layout), []
        if self.stem is not None and x is not None:
            if self.padded != self.sides:
                margins = [
                    (0, padded - side) for padded, side in zip(self.padded, self.sides, strict=True)
                ]
                x = functional.pad(x, [width for margin in margins[::-1] for width in margin])
            fine = self.stem(x).contiguous(memory_format=channels_last(len(self.sides)))
            if hints is not None:
                fine = fine + hints
            for block, down in zip(self.down_blocks, self.downs, strict=True):
                skips.append(block(fine, embedding))
                fine = down(skips[-1])
            hidden = hidden + fine
        for block in self.middle:
            hidden = block(hidden, embedding)
        for up, block in zip(self.ups, self.up_blocks, strict=True):
            hidden = patches_to_pixels(up(hidden), 2)
            hidden = block(skips.pop() + hidden if skips else hidden, embedding)
        pixels = patches_to_pixels(self.head(self.last_modulation(hidden, embedding)), self.patch)
        for axis, side in enumerate(self.sides, 2):
            pixels = pixels.narrow(axis, 0, side)
        return pixels.float()


def network_maker(
    shape: tuple[int, ...],
    width: int | None = None,
    users: Callable[..., nn.Module] | None = None,
    depth: int = 2,
    patch: int | None = None,
) -> NetworkMaker:
    """For arrays of this channels-first shape: the user's own network, or else a built-in one."""
    size, *sides = shape

    def make(inputs: int, outputs: int) -> nn.Module:
        if users is not None:
            network = users(inputs, outputs, tuple(sides), EMBEDDING_SIZE)
            examples = torch.zeros(2, inputs, *sides), torch.zeros(2, EMBEDDING_SIZE)
            return checked_module(network, "network", examples, (2, outputs, *sides))
        if sides:
            return UNet(sides, inputs, outputs, width or USUAL_WIDTH, depth, patch)
        return DenseNetwork(size, inputs, outputs, width or USUAL_WIDTH)

    return make


def embedder(inputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, EMBEDDING_SIZE),
        nn.SiLU(),
        nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
        nn.SiLU(),
    )
