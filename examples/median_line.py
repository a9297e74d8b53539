"""A mechanism of your own: a straight line through the median, with Laplace noise."""

import torch
from sklearn.linear_model import QuantileRegressor

from elsewise.mechanisms import Mechanism, ParentFeatures, register


@register("example.MedianLine", version=1)
class MedianLine(Mechanism):
    """value = intercept + weights·parents + scale·Laplace noise."""

    kinds = ("real",)

    def __init__(self, penalty=0.0):
        super().__init__(penalty=penalty)

    def build(self, name, kind, parents):
        super().build(name, kind, parents)
        self.features = ParentFeatures(parents)
        self.register_buffer("weights", torch.zeros(self.features.size, dtype=torch.float64))
        self.register_buffer("intercept", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def start(self, train, held_out, budget):
        rows = train + held_out
        self.features.start(rows)
        line = QuantileRegressor(alpha=self.settings["penalty"])
        line.fit(self.features.of(rows).numpy(), rows.value.numpy())
        self.weights.copy_(torch.tensor(line.coef_))
        self.intercept.fill_(line.intercept_)
        self.scale.fill_((rows.value - self.median(rows.parents, len(rows))).abs().mean())

    def median(self, parents, count):
        return self.intercept + self.features.plain(parents, count) @ self.weights

    def generate(self, noise, parents):
        laplace = -noise.sign() * (2 * torch.special.ndtr(-noise.abs())).log()
        return self.median(parents, len(noise)) + self.scale * laplace

    def abduct(self, value, parents):
        laplace = (value - self.median(parents, len(value))) / self.scale
        return -laplace.sign() * torch.special.ndtri((-laplace.abs()).exp() / 2)

    def log_prob(self, value, parents):
        laplace = (value - self.median(parents, len(value))) / self.scale
        return -laplace.abs() - (2 * self.scale).log()
