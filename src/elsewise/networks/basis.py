"""Columns for quick regressions on variables of any scalar kind."""

from collections.abc import Mapping

import torch
from sklearn.preprocessing import SplineTransformer
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents
from elsewise.networks.features import plain_columns

_KNOTS, _ROWS_A_COLUMN = 6, 10
_MAX_INTERACTING = 8


def plain_basis(kinds: Mapping[str, Kind], codes: Parents, count: int) -> Tensor:
    """Standardised values, and indicators for a category."""
    blocks = [plain_columns(kind, codes[name]) for name, kind in kinds.items()]
    x = torch.cat([torch.empty(count, 0, dtype=torch.float64), *blocks], 1)
    centred = x - x.mean(0)
    return centred / centred.square().mean(0).sqrt().clamp(min=1e-12)


def smooth_basis(kinds: Mapping[str, Kind], codes: Parents, count: int) -> Tensor:
    """With products and cubic splines too, as far as the rows can afford them."""
    x = plain_basis(kinds, codes, count)
    columns = [x]
    if 1 < x.shape[1] <= _MAX_INTERACTING:
        first, second = torch.triu_indices(x.shape[1], x.shape[1], 1)
        columns.append(x[:, first] * x[:, second])
    for column in x.T:
        if (knots := column.quantile(torch.linspace(0, 1, _KNOTS).to(x)).unique()).numel() > 2:
            splines = SplineTransformer(knots=knots[:, None].numpy(), include_bias=False)
            columns.append(torch.tensor(splines.fit_transform(column[:, None].numpy())))
    smooth = torch.cat(columns, 1)
    return smooth if _ROWS_A_COLUMN * (smooth.shape[1] - x.shape[1]) <= count - x.shape[1] else x
