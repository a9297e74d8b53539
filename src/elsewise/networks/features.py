"""Parents of any kind, as inputs to a network."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from elsewise.data.kinds import Categorical, Image, Kind, OrderedLabels
from elsewise.mechanisms.base import Parents, Rows
from elsewise.networks.encoders import ArrayEncoder

_LONGEST_PLAIN_VECTOR = 32
_EMBEDDING_SIZE = 16
_ROWS_FOR_STATISTICS = 50_000


def _plain_size(kind: Kind) -> int:
    if isinstance(kind, Categorical):
        return len(kind.labels) if len(kind.labels) > 2 else 1
    return math.prod(kind.shape)


def _as_columns(kind: Kind, codes: Tensor) -> Tensor:
    if isinstance(kind, Categorical) and len(kind.labels) > 2:
        return nn.functional.one_hot(codes.long(), len(kind.labels)).double()
    if isinstance(kind, OrderedLabels) and kind.is_numeric:
        codes = codes.new_tensor(kind.labels)[codes.long()]
    return codes.reshape(len(codes), _plain_size(kind)).double()


class ParentFeatures(nn.Module):
    """Standardised columns for scalars and short vectors; learned ones for other arrays."""

    centre: Tensor
    spread: Tensor

    def __init__(self, parents: Mapping[str, Kind]) -> None:
        super().__init__()
        self.embedded = [
            name
            for name, kind in parents.items()
            if isinstance(kind, Image) or math.prod(kind.shape) > _LONGEST_PLAIN_VECTOR
        ]
        self.plain_kinds = {
            name: kind for name, kind in parents.items() if name not in self.embedded
        }
        self.encoders = nn.ModuleList(
            ArrayEncoder(parents[name], _EMBEDDING_SIZE) for name in self.embedded
        )
        self.plain_size = sum(map(_plain_size, self.plain_kinds.values()))
        self.size = self.plain_size + _EMBEDDING_SIZE * len(self.embedded)
        self.register_buffer("centre", torch.zeros(self.plain_size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(self.plain_size, dtype=torch.float64))

    def start(self, rows: Rows) -> None:
        sample = rows.at_most(_ROWS_FOR_STATISTICS)
        blocks = [
            (kind, _as_columns(kind, sample.parent(name)))
            for name, kind in self.plain_kinds.items()
        ]
        if blocks:
            self.centre = torch.cat([block.mean(0) for _, block in blocks])
            # Dividing a rare category by its spread would let a handful of rows dominate.
            spread = torch.cat(
                [
                    block.std(0).clamp(min=0.5 * (isinstance(kind, Categorical)))
                    for kind, block in blocks
                ]
            )
            self.spread = torch.where(spread > 0, spread, 1.0)
        for name, encoder in zip(self.embedded, self.encoders, strict=True):
            encoder.scaling.start(rows.at_most(256).parent(name))  # type: ignore[union-attr, operator]

    def plain(self, parents: Parents, count: int) -> Tensor:
        """Float64 of shape (count, plain_size)."""
        blocks = [_as_columns(kind, parents[name]) for name, kind in self.plain_kinds.items()]
        columns = torch.cat(blocks, 1) if blocks else self.centre.new_zeros(count, 0)
        return (columns - self.centre) / self.spread

    def of(self, rows: Rows) -> Tensor:
        """`plain`, without loading any image."""
        return self.plain({name: rows.parent(name) for name in self.plain_kinds}, len(rows))

    def forward(self, parents: Parents, count: int) -> Tensor:
        """Float32 of shape (count, size)."""
        learned = [
            encode(parents[name]) for name, encode in zip(self.embedded, self.encoders, strict=True)
        ]
        return torch.cat([self.plain(parents, count).clamp(-30, 30).float(), *learned], 1)
