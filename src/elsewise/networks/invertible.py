"""Invertible layers. Each maps data towards noise and gives its log determinant."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from elsewise.networks.encoders import perceptron, zeroed

_CHANNELS = 16


def _both_elus(x: Tensor) -> Tensor:
    return functional.elu(torch.cat([x, -x], 1))


class _GatedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(2 * _CHANNELS, _CHANNELS, 3, padding=1)
        self.gated = nn.Conv2d(2 * _CHANNELS, 2 * _CHANNELS, 1)
        self.norm = nn.LayerNorm(_CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        x = x + functional.glu(self.gated(_both_elus(self.spatial(_both_elus(x)))), 1)
        return self.norm(x.movedim(1, -1)).movedim(-1, 1)


class _GatedConvolutions(nn.Module):
    """A context, if there is one, scales and shifts the channels after each block."""

    def __init__(self, channels: int, context: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, _CHANNELS, 3, padding=1)
        self.blocks = nn.ModuleList(_GatedBlock() for _ in range(3))
        self.last = zeroed(nn.Conv2d(2 * _CHANNELS, 2 * channels, 3, padding=1))
        self.modulations = nn.ModuleList(
            zeroed(nn.Linear(context, 2 * _CHANNELS)) for _ in self.blocks if context
        )

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        hidden = self.first(x).contiguous(memory_format=torch.channels_last)
        for position, block in enumerate(self.blocks):
            hidden = block(hidden)
            if self.modulations:
                scale, shift = self.modulations[position](context)[..., None, None].chunk(2, 1)
                hidden = torch.addcmul(shift, hidden, 1 + scale)
        return self.last(_both_elus(hidden))


class Coupling(nn.Module):
    """Scales and shifts one colour of a checkerboard, given the other and any context."""

    kept: Tensor

    def __init__(self, shape: tuple[int, ...], parity: int, context: int = 0) -> None:
        super().__init__()
        self.context = context
        if len(shape) == 1:
            squares = torch.arange(shape[0])
            self.network: nn.Module = perceptron(shape[0] + context, 64, 2 * shape[0], zero=True)
        else:
            squares = torch.arange(shape[1])[:, None] + torch.arange(shape[2])
            self.network = _GatedConvolutions(shape[0], context)
        self.register_buffer("kept", (squares % 2 == parity).float(), persistent=False)
        self.log_bound = nn.Parameter(torch.zeros(()))

    def _affine(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        inputs = x * self.kept, context[:, : self.context]
        outputs = self.network(torch.cat(inputs, 1)) if x.ndim == 2 else self.network(*inputs)
        log_scale, shift = (output * (1 - self.kept) for output in outputs.float().chunk(2, 1))
        bound = self.log_bound.exp()
        return bound * (log_scale / bound).tanh(), shift

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        log_scale, shift = self._affine(x, context)
        return (x + shift) * log_scale.exp(), log_scale.flatten(1).sum(1)

    def inverse(self, z: Tensor, context: Tensor) -> Tensor:
        log_scale, shift = self._affine(z, context)
        return z / log_scale.exp() - shift


class _MaskedLinear(nn.Linear):
    """Output i sees input j only where `mask[i, j]` is true."""

    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__(mask.shape[1], mask.shape[0])
        self.register_buffer("mask", mask)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight * self.mask, self.bias)


class Autoregressive(nn.Module):
    """Scales and shifts each value given the ones before it and a context.

    Two hidden layers hold two units for each value, in order, so the inverse can fill them in
    as it goes and costs one pass's arithmetic.
    """

    def __init__(self, size: int, context: int) -> None:
        super().__init__()
        self.size, self.context = size, context
        unit = torch.arange(2 * size) // 2
        source = torch.cat([torch.full((context,), -1), torch.arange(size)])
        self.first = _MaskedLinear(unit[:, None] > source)
        self.second = _MaskedLinear(unit[:, None] >= unit)
        self.last = _MaskedLinear(unit[:, None] >= unit)
        self.skip = _MaskedLinear(unit[:, None] > source)
        zeroed(self.last)
        zeroed(self.skip)

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([context, x], 1)
        hidden = functional.elu(self.second(functional.elu(self.first(inputs))))
        shift, log_scale = self._bounded(self.last(hidden) + self.skip(inputs))
        return (x - shift) / log_scale.exp(), -log_scale.sum(1)

    def inverse(self, z: Tensor, context: Tensor) -> Tensor:
        inputs = torch.cat([context, torch.zeros_like(z)], 1)
        first, second = (z.new_zeros(len(z), 2 * self.size) for _ in range(2))
        for position in range(self.size):
            units, known = slice(2 * position, 2 * position + 2), self.context + position

            def part(layer: nn.Linear, source: Tensor, units: slice = units) -> Tensor:
                return functional.linear(
                    source, layer.weight[units, : source.shape[1]], layer.bias[units]
                )

            first[:, units] = functional.elu(part(self.first, inputs[:, :known]))
            second[:, units] = functional.elu(part(self.second, first[:, : units.stop]))
            shift, log_scale = self._bounded(
                part(self.last, second[:, : units.stop]) + part(self.skip, inputs[:, :known])
            )
            inputs[:, known] = (z[:, position, None] * log_scale.exp() + shift)[:, 0]
        return inputs[:, self.context :]

    @staticmethod
    def _bounded(outputs: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale = outputs.float().unflatten(1, (-1, 2)).unbind(2)
        bound = math.log(100)
        return shift, bound * (log_scale / bound).tanh()
