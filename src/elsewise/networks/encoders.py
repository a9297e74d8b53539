"""Networks that read a few numbers off a vector or an image."""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.errors import InputError
from elsewise.networks.grids import (
    averaged,
    channels_last,
    convolution,
    enlarged,
    per_row,
    working_sides,
)

VALUES_A_CHUNK = 2**17


def rows_per_chunk(kind: Kind) -> int:
    """How many entries to push through a network at once, to bound memory."""
    return min(4096, max(1, VALUES_A_CHUNK // kind.size))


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
    """The weights between wide layers, as opposed to biases and any `stem` or `head` layer."""
    return [
        layer.weight
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)
        and min(layer.weight.shape[:2]) >= 16
        and path.rpartition(".")[2] not in ("stem", "head")
        and layer not in without
    ]


@torch.no_grad()
def checked_module(
    module: object, option: str, examples: tuple[Tensor, ...], shape: tuple[int, ...]
) -> nn.Module:
    """A user's network, once it has turned `examples` into an output of the right `shape`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"{option} must make a torch.nn.Module, not {type(module).__name__}.")
    if (given := tuple(module.eval()(*examples).shape)) != shape:
        raise InputError(
            f"The module from {option} turns an input of shape {tuple(examples[0].shape)} into "
            f"{given}. It must give {shape}."
        )
    return module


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
        return values.reshape(len(values), *self.shape[1:], self.shape[0]).movedim(-1, 1)

    def users_layout(self, values: Tensor) -> Tensor:
        return values.movedim(1, -1).reshape(len(values), *self.kind.shape)

    def forward(self, values: Tensor) -> Tensor:
        centre, spread = self._moments()
        return ((self.channels_first(values) - centre) / spread).float()

    def inverse(self, scaled: Tensor) -> Tensor:
        centre, spread = self._moments()
        return self.users_layout(scaled * spread + centre)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Float32 is much faster, and is exact enough for pixels of up to 16 bits."""
        if np.dtype(self.kind.dtype).itemsize <= 2:
            return self.centre.float(), self.spread.float()
        return self.centre, self.spread

    def scaled_number(self, value: float) -> Tensor:
        return ((value - self.centre) / self.spread).float()

    def scaled_range(self) -> tuple[Tensor, Tensor]:
        return self.scaled_number(self.kind.low), self.scaled_number(self.kind.high)

    def log_determinant(self) -> Tensor:
        """Of `forward`, for one row."""
        return -self.spread.log().mean() * self.kind.size


class _ImageSummary(nn.Module):
    """What is where, from a coarse grid; how much of it, from averages; and how bright."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, *sides = shape
        self.size, self.levels, self.axes = 1, nn.ModuleList(), len(sides)
        while not self.levels or max(sides) > 4:
            width, kernel = (64, 3) if len(self.levels) > 1 else (32, 3) if self.levels else (16, 5)
            layers = [convolution(self.axes, channels, width, kernel, 2, kernel // 2), nn.SiLU()]
            sides = [math.ceil(side / 2) for side in sides]
            if 4 < max(sides) <= 16:
                layers += [convolution(self.axes, width, width, 3, padding=1), nn.SiLU()]
            self.levels.append(nn.Sequential(*layers))
            channels, self.size = width, self.size + width
        self.squeeze = convolution(self.axes, channels, 16, 1)
        self.size += 16 * math.prod(sides)
        self.to(memory_format=channels_last(self.axes))  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        power = images.square().flatten(1)
        brightness = (power.square().mean(1, True) / (power.mean(1, True) + 1e-4) + 1e-2).sqrt()
        hidden, parts = 2 * images / per_row(brightness, images), [3 * (brightness - 2)]
        for level in self.levels:
            hidden = level(hidden).contiguous(memory_format=channels_last(self.axes))
            parts.append(4 * hidden.flatten(2).mean(2))
        return torch.cat([*parts, self.squeeze(hidden).flatten(1)], 1)


class ArrayEncoder(nn.Module):
    """An MLP beside a linear map, on a vector itself or on a CNN's summary of an image.

    At the working size, a large image is as quick to learn from as a small one. Further channels
    then tell how much detail each of its cells had.
    """

    def __init__(
        self, kind: Kind, outputs: int, width: int = 128, *, at_working_size: bool = False
    ) -> None:
        super().__init__()
        self.scaling, self.chunk = ArrayScaling(kind), rows_per_chunk(kind)
        channels, *sides = self.scaling.shape
        self.sides = working_sides(sides) if at_working_size else sides
        shape = (channels if self.sides == sides else 2 * channels, *self.sides)
        self.body = _ImageSummary(shape) if sides else nn.Identity()
        size = getattr(self.body, "size", kind.shape[0])
        self.head = perceptron(size, width, outputs)
        self.shortcut = zeroed(nn.Linear(size, outputs))

    def summary(self, values: Tensor) -> Tensor:
        inputs = torch.cat([self._reduced(self.scaling(part)) for part in values.split(self.chunk)])
        chunk = max(self.chunk, VALUES_A_CHUNK // math.prod(inputs.shape[1:]))
        return torch.cat([self.body(part) for part in inputs.split(chunk)])

    def forward(self, values: Tensor) -> Tensor:
        summary = self.summary(values)
        return (self.head(summary) + self.shortcut(summary)).float()

    def _reduced(self, images: Tensor) -> Tensor:
        if (small := averaged(images, self.sides)) is images:
            return images
        detail = (images - enlarged(small, images.shape[2:])).abs()
        return torch.cat([small, 4 * averaged(detail, self.sides)], 1)


class UsersEncoder(nn.Module):
    """The user's own network, in the place of an `ArrayEncoder`."""

    def __init__(self, kind: Kind, outputs: int, make: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.scaling, self.chunk = ArrayScaling(kind), rows_per_chunk(kind)
        channels, *sides = self.scaling.shape
        network, example = make(channels, tuple(sides), outputs), torch.zeros(2, channels, *sides)
        self.network = checked_module(network, "encoder", (example,), (2, outputs))

    def forward(self, values: Tensor) -> Tensor:
        chunks = values.split(self.chunk)
        return torch.cat([self.network(self.scaling(chunk)) for chunk in chunks]).float()

    summary = forward
