"""Where a mechanism's training parents lay, summarised without keeping any row."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.mechanisms.base import Parents, Rows

_ROWS = 4000
_MAX_CLUSTERS = 8
_LEEWAY = 1.3


@dataclass
class Support:
    """A few ellipsoids that cover the scalar parents. `maps` takes [1, x] into each one's ball."""

    origin: Tensor
    maps: Tensor

    @classmethod
    def of(cls, rows: Rows, parents: Mapping[str, Kind]) -> "Support | None":
        names = [name for name, kind in parents.items() if not kind.is_array]
        if not names:
            return None
        sample = rows.at_most(_ROWS)
        x = torch.stack([sample.parent(name) for name in names], 1)
        origin, spread = x.mean(0), x.std(0).clamp(min=1e-9)
        x = (x - origin) / spread
        count = max(1, min(_MAX_CLUSTERS, len(x) // (50 * len(names)))) if len(names) > 1 else 1
        centres = x[torch.randperm(len(x))[:count]]
        for _ in range(10):
            nearest = torch.cdist(x, centres).argmin(1)
            members = torch.nn.functional.one_hot(nearest.unique(return_inverse=True)[1]).double()
            centres = members.T @ x / members.sum(0)[:, None]
        maps = []
        for centre, inside in zip(centres, members.T.bool(), strict=True):
            offsets = x[inside] - centre
            covariance = offsets.T @ offsets / len(offsets) + 0.002 * torch.eye(len(names))
            whiten = torch.linalg.cholesky(covariance).inverse().T
            radius = (
                (offsets @ whiten).norm(dim=1).quantile(0.999).clamp(min=3 + len(names) ** 0.5 / 2)
            )
            maps.append(
                torch.cat([-centre[None] @ whiten, whiten / spread[:, None]]) / (_LEEWAY * radius)
            )
        return cls(origin, torch.stack(maps))

    def excludes(self, parents: Parents) -> Tensor:
        x = torch.stack([value for value in parents.values() if value.ndim == 1], 1) - self.origin
        shift = self.maps[:, 0].flatten().float()
        linear = self.maps[:, 1:].transpose(0, 1).flatten(1).float()
        distances = (
            torch.addmm(shift, chunk.float(), linear)
            .square_()
            .unflatten(1, (len(self.maps), -1))
            .sum(2)
            .amin(1)
            for chunk in x.split(16_384)
        )
        return torch.cat(list(distances)) > 1
