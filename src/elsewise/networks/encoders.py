"""Networks that read a few numbers off a vector or an image."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from elsewise.data.kinds import Kind, Vector

_CHUNK_VALUES = 2**18


def rows_per_chunk(kind: Kind) -> int:
    """How many entries to push through a network at once, to bound memory."""
    return min(4096, max(1, _CHUNK_VALUES // kind.size))


def perceptron(inputs: int, width: int, outputs: int, *, zero: bool = False) -> nn.Sequential:
    last = nn.Linear(width, outputs)
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.SiLU(),
        zeroed(last) if zero else last,
    )


def zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def hidden_matrices(module: nn.Module, without: Collection[object] = ()) -> list[Tensor]:
    """The weights between wide layers, as opposed to inputs, outputs and biases."""
    return [
        layer.weight
        for layer in module.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and min(layer.weight.shape[:2]) >= 16
        and layer not in without
    ]


class ArrayScaling(nn.Module):
    """Between the user's layout and range, and channels-first float32 of about unit spread."""

    centre: Tensor
    spread: Tensor

    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.kind, self.shape = kind, kind.channels_first_shape
        size = self.shape[:1] + (1,) * (len(self.shape) - 1)
        self.register_buffer("centre", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))

    def start(self, values: Tensor) -> None:
        by_channel = self.channels_first(values).double().transpose(0, 1).flatten(1)
        # The median, so that a flat background sits at zero.
        self.centre = by_channel.median(1).values.view_as(self.centre)
        spread = by_channel.std(1).view_as(self.spread)
        self.spread = torch.where(spread > 0, spread, 1.0)

    def channels_first(self, values: Tensor) -> Tensor:
        if isinstance(self.kind, Vector):
            return values
        return values.reshape(len(values), *self.shape[1:], self.shape[0]).permute(0, 3, 1, 2)

    def users_layout(self, values: Tensor) -> Tensor:
        return values.movedim(1, -1).reshape(len(values), *self.kind.shape)

    def forward(self, values: Tensor) -> Tensor:
        return ((self.channels_first(values) - self.centre) / self.spread).float()

    def inverse(self, scaled: Tensor) -> Tensor:
        return self.users_layout(scaled * self.spread + self.centre)


class _ImageSummary(nn.Module):
    """What is where, from a coarse grid; how much of it, from averages; and how bright."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, *sides = shape
        self.size, self.levels = 1, nn.ModuleList()
        while not self.levels or max(sides) > 4:
            width, kernel = (64, 3) if len(self.levels) > 1 else (32, 3) if self.levels else (16, 5)
            layers = [nn.Conv2d(channels, width, kernel, 2, kernel // 2), nn.SiLU()]
            sides = [math.ceil(side / 2) for side in sides]
            if 4 < max(sides) <= 16:
                layers += [nn.Conv2d(width, width, 3, padding=1), nn.SiLU()]
            self.levels.append(nn.Sequential(*layers))
            channels, self.size = width, self.size + width
        self.squeeze = nn.Conv2d(channels, 16, 1)
        self.size += 16 * math.prod(sides)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        power = images.square().flatten(1)
        brightness = (power.square().mean(1, True) / (power.mean(1, True) + 1e-4) + 1e-2).sqrt()
        hidden, parts = 2 * images / brightness[..., None, None], [3 * (brightness - 2)]
        for level in self.levels:
            hidden = level(hidden).contiguous(memory_format=torch.channels_last)
            parts.append(4 * hidden.mean((2, 3)))
        return torch.cat([*parts, self.squeeze(hidden).flatten(1)], 1)


class ArrayEncoder(nn.Module):
    """An MLP beside a linear map, on a vector itself or on a CNN's summary of an image."""

    def __init__(self, kind: Kind, outputs: int, width: int = 128) -> None:
        super().__init__()
        self.scaling = ArrayScaling(kind)
        self.chunk = rows_per_chunk(kind)
        self.body = nn.Identity() if isinstance(kind, Vector) else _ImageSummary(self.scaling.shape)
        size = getattr(self.body, "size", kind.shape[0])
        self.head = perceptron(size, width, outputs)
        self.shortcut = zeroed(nn.Linear(size, outputs))

    def forward(self, values: Tensor) -> Tensor:
        summaries = (self.body(self.scaling(chunk)) for chunk in values.split(self.chunk))
        return torch.cat(
            [self.head(summary) + self.shortcut(summary) for summary in summaries]
        ).float()
