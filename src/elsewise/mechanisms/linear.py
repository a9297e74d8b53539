"""The linear Gaussian mechanism."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.errors import InputError, listing
from elsewise.mechanisms.base import Mechanism, Parents, Rows
from elsewise.mechanisms.scalar.transforms import normal_log_density
from elsewise.networks.features import ParentFeatures


class LinearGaussian(Mechanism):
    """value = intercept + weights·parents + scale·noise, by least squares, for each entry."""

    kinds = ("real", "vector", "image")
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
        size = math.prod(kind.shape)
        self.register_buffer("weights", torch.zeros(self.features.size, size, dtype=torch.float64))
        self.register_buffer("intercept", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(size, dtype=torch.float64))

    def start(self, train: Rows, held_out: Rows, deadline: float) -> None:
        self.features.start(train + held_out)
        self.refit(train + held_out)

    def refit(self, rows: Rows) -> None:
        x, y = self.features.of(rows), rows.value.double().reshape(len(rows), -1)
        centred = x - x.mean(0)
        # One-hot columns are collinear, so take the smallest solution.
        self.weights = torch.linalg.pinv(centred.T @ centred, hermitian=True, rtol=1e-14) @ (
            centred.T @ (y - y.mean(0))
        )
        self.intercept = (y - x @ self.weights).mean(0)
        squares = (y - self.intercept - x @ self.weights).square().sum(0)
        floor = 1e-9 * (float(y.std()) or 1.0)
        self.scale = (squares / max(1, len(y) - x.shape[1] - 1)).sqrt().clamp(min=floor)

    def sample_noise(self, count: int) -> Tensor:
        return torch.randn(count, *self.kind.shape, dtype=torch.float64)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        value = self._mean(parents, len(noise)) + self.scale.view(self.kind.shape) * noise
        return value.clamp(self.kind.low, self.kind.high) if self.kind.is_array else value

    def quantile(self, normal: Tensor, parents: Parents) -> Tensor:
        return self.generate(
            self.sample_noise(len(normal)) if self.kind.is_array else normal, parents
        )

    def abduct(self, value: Tensor, parents: Parents) -> Tensor:
        return (value - self._mean(parents, len(value))) / self.scale.view(self.kind.shape)

    def log_prob(self, value: Tensor, parents: Parents) -> Tensor:
        noise = self.abduct(value, parents).reshape(len(value), -1)
        return (normal_log_density(noise) - self.scale.log()).sum(1)

    def _mean(self, parents: Parents, count: int) -> Tensor:
        return (self.intercept + self.features.plain(parents, count) @ self.weights).view(
            count, *self.kind.shape
        )
