"""Where a mechanism's training parents lay, summarised without keeping any row."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.randomness import derived_seed

_ROWS = 4000
_MAX_CLUSTERS = 8
_LEEWAY = 1.3


@dataclass
class Support:
    """A few ellipsoids that cover the scalar parents. `maps` takes [1, x] into each one's ball."""

    origin: Tensor
    maps: Tensor

    @classmethod
    def of(cls, rows: Rows, kinds: Mapping[str, Kind], seed: int) -> "Support | None":
        names = [name for name in rows.parent_columns if not kinds[name].is_array]
        if not names:
            return None
        sample = rows.at_most(_ROWS)
        x = torch.stack([sample.parent(name) for name in names], 1)
        origin, spread = x.mean(0), x.std(0).clamp(min=1e-9)
        x = (x - origin) / spread
        maps = []
        for cluster in _clusters(x, seed):
            centre = cluster.mean(0)
            offsets = cluster - centre
            covariance = offsets.T @ offsets / len(offsets) + 0.002 * torch.eye(
                len(names), dtype=x.dtype
            )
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


def _clusters(x: Tensor, seed: int) -> list[Tensor]:
    """One ellipsoid suits a single parent. Several follow a curved cloud of more."""
    rows, parents = x.shape
    count = min(_MAX_CLUSTERS, rows // (50 * parents), len(x.unique(dim=0))) if parents > 1 else 1
    if count <= 1:
        return [x]
    from sklearn.cluster import KMeans

    clustering = KMeans(count, n_init=1, max_iter=10, random_state=derived_seed(seed, "support"))
    labels = torch.tensor(clustering.fit_predict(x.numpy()))
    return [x[labels == label] for label in labels.unique()]
