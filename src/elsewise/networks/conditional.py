"""Networks that map a vector or an image to another, steered by an embedding."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from elsewise.networks.encoders import zeroed

EMBEDDING_SIZE = 96
_COARSEST_SIDE = 8


class Modulation(nn.Module):
    """A scale and a shift for each channel, from the embedding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(EMBEDDING_SIZE, 2 * channels)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.linear(embedding)[(..., *[None] * (hidden.ndim - 2))].chunk(2, 1)
        return functional.silu(torch.addcmul(shift, hidden, 1 + scale))


class Block(nn.Module):
    """A residual block of convolutions, or of dense layers."""

    def __init__(self, channels: int, *, dense: bool = False) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Linear(channels, channels) if dense else nn.Conv2d(channels, channels, 3, padding=1)
            for _ in range(2)
        )
        zeroed(self.second)
        self.modulation = Modulation(channels)

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        return hidden + self.second(self.modulation(self.first(functional.silu(hidden)), embedding))


class DenseNetwork(nn.Module):
    """(n, D) to (n, outputs·D). With `reads_input` off it draws from the embedding alone."""

    def __init__(self, size: int, outputs: int, *, reads_input: bool = True) -> None:
        super().__init__()
        width = min(256, max(64, 2 * size))
        self.stem = nn.Linear(size, width) if reads_input else None
        self.layout = nn.Linear(EMBEDDING_SIZE, width)
        self.blocks = nn.ModuleList(Block(width, dense=True) for _ in range(2))
        self.last_modulation = Modulation(width)
        self.head = zeroed(nn.Linear(width, outputs * size))

    def forward(self, x: Tensor | None, embedding: Tensor) -> Tensor:
        hidden = self.layout(embedding) + (0 if self.stem is None else self.stem(x))
        for block in self.blocks:
            hidden = block(hidden, embedding)
        return self.head(self.last_modulation(hidden, embedding)).float()


class UNet(nn.Module):
    """(n, C, H, W) to (n, outputs·C, H, W), working on patches, as deep as the size needs.

    There is no normalisation: it costs a CPU more than it gains at this depth.
    """

    def __init__(self, shape: tuple[int, ...], outputs: int, *, reads_input: bool = True) -> None:
        super().__init__()
        channels, *self.sides = shape
        self.patch = 2 if max(self.sides) <= 48 else 4 if max(self.sides) <= 160 else 8
        halvings = max(1, math.ceil(math.log2(max(self.sides) / self.patch / _COARSEST_SIDE)))
        self.grid = [math.ceil(side / (self.patch * 2**halvings)) for side in self.sides]
        self.padded = [cells * self.patch * 2**halvings for cells in self.grid]
        widths = [32, *[64] * halvings]
        self.first_width, steps = widths[0], list(pairwise(widths))
        self.stem = None
        if reads_input:
            self.stem = nn.Conv2d(channels, widths[0], 2 * self.patch, self.patch, self.patch // 2)
            self.down_blocks = nn.ModuleList(Block(fine) for fine, _ in steps)
            self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in steps)
        self.layout = nn.Linear(EMBEDDING_SIZE, 16 * math.prod(self.grid))
        self.layout_channels = nn.Conv2d(16, widths[-1], 1)
        self.middle = nn.ModuleList(Block(widths[-1]) for _ in range(2))
        self.ups = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in steps[::-1])
        self.up_blocks = nn.ModuleList(Block(fine) for fine, _ in steps[::-1])
        self.last_modulation = Modulation(widths[0])
        self.head = zeroed(nn.Conv2d(widths[0], outputs * channels * self.patch**2, 3, padding=1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor | None, embedding: Tensor, hints: Tensor | float = 0.0) -> Tensor:
        """`hints` are added to the patches of the input."""
        height, width = self.sides
        layout = self.layout(embedding).view(len(embedding), *self.grid, 16).permute(0, 3, 1, 2)
        hidden, skips = self.layout_channels(layout), []
        if self.stem is not None and x is not None:
            x = functional.pad(x, (0, self.padded[1] - width, 0, self.padded[0] - height))
            fine = self.stem(x).contiguous(memory_format=torch.channels_last) + hints
            for block, down in zip(self.down_blocks, self.downs, strict=True):
                skips.append(block(fine, embedding))
                fine = down(skips[-1])
            hidden = hidden + fine
        for block in self.middle:
            hidden = block(hidden, embedding)
        for up, block in zip(self.ups, self.up_blocks, strict=True):
            hidden = functional.pixel_shuffle(up(hidden), 2)
            hidden = block(hidden + skips.pop() if skips else hidden, embedding)
        patches = self.head(self.last_modulation(hidden, embedding))
        return functional.pixel_shuffle(patches, self.patch)[..., :height, :width].float()


def conditional_network(
    shape: tuple[int, ...], outputs: int, *, reads_input: bool = True
) -> nn.Module:
    if len(shape) == 1:
        return DenseNetwork(shape[0], outputs, reads_input=reads_input)
    return UNet(shape, outputs, reads_input=reads_input)


def embedder(inputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, EMBEDDING_SIZE),
        nn.SiLU(),
        nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
        nn.SiLU(),
    )
