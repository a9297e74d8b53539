"""The linear Gaussian mechanism."""

from collections.abc import Mapping

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.errors import InputError, listing
from elsewise.mechanisms.base import Mechanism, Parents, Rows
from elsewise.mechanisms.networks.features import ParentFeatures
from elsewise.mechanisms.transforms import normal_log_density


class LinearGaussian(Mechanism):
    """value = intercept + weights·parents + scale·noise, by least squares."""

    kinds = ("real",)
    is_heavy = False
    weights: Tensor
    intercept: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        self.features = ParentFeatures(parents)
        if self.features.embedded:
            raise InputError(
                f"LinearGaussian cannot read {listing(self.features.embedded)}, an image or long "
                f"vector. Leave {name!r} to the default mechanism."
            )
        self.register_buffer("weights", torch.zeros(self.features.size, dtype=torch.float64))
        self.register_buffer("intercept", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def start(self, train: Rows, held_out: Rows, deadline: float) -> None:
        self.features.start(train + held_out)
        self.refit(train + held_out)

    def refit(self, rows: Rows) -> None:
        x, y = self.features.of(rows), rows.value
        centred = x - x.mean(0)
        # One-hot columns are collinear, so take the smallest solution.
        self.weights = torch.linalg.pinv(centred.T @ centred, hermitian=True, rtol=1e-12) @ (
            centred.T @ y
        )
        self.intercept = (y - x @ self.weights).mean()
        squares = (y - self.intercept - x @ self.weights).square().sum()
        floor = 1e-9 * (float(y.std()) or 1.0)
        self.scale = (squares / max(1, len(y) - x.shape[1] - 1)).sqrt().clamp(min=floor)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        return self._mean(parents, len(noise)) + self.scale * noise

    def abduct(self, value: Tensor, parents: Parents) -> Tensor:
        return (value - self._mean(parents, len(value))) / self.scale

    def log_prob(self, value: Tensor, parents: Parents) -> Tensor:
        return normal_log_density(self.abduct(value, parents)) - self.scale.log()

    def _mean(self, parents: Parents, count: int) -> Tensor:
        return self.intercept + self.features.plain(parents, count) @ self.weights
