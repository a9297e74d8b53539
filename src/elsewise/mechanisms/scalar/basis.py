"""Columns for quick regressions on variables of any scalar kind."""

from collections.abc import Mapping

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents
from elsewise.networks.features import plain_columns
from elsewise.stats.splines import curves_and_products

_CURVES, _ROWS_A_COLUMN = 7, 10


def plain_basis(kinds: Mapping[str, Kind], codes: Parents, count: int) -> Tensor:
    """Standardised values, and indicators for a category."""
    blocks = [plain_columns(kind, codes[name]) for name, kind in kinds.items()]
    x = torch.cat([torch.empty(count, 0, dtype=torch.float64), *blocks], 1)
    centred = x - x.mean(0)
    return centred / centred.square().mean(0).sqrt().clamp(min=1e-12)


def smooth_basis(kinds: Mapping[str, Kind], codes: Parents, count: int) -> Tensor:
    """With products and cubic splines too, as far as the rows can afford them."""
    x = plain_basis(kinds, codes, count)
    bends = torch.tensor(curves_and_products(x.numpy(), _CURVES))
    return torch.cat([x, bends], 1) if _ROWS_A_COLUMN * bends.shape[1] <= count - x.shape[1] else x
