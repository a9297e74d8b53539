"""One face on the distributions that users bring, from PyTorch or SciPy."""

from typing import Any

import numpy as np
import torch

from elsewise.randomness import as_global


def is_distribution(candidate: object) -> bool:
    return isinstance(candidate, torch.distributions.Distribution) or hasattr(candidate, "rvs")


class UserDistribution:
    """A `torch.distributions` object or a frozen `scipy.stats` one, on float64 arrays."""

    def __init__(self, distribution: Any) -> None:
        self.source = distribution
        self.is_torch = isinstance(distribution, torch.distributions.Distribution)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_torch:
            return (*self.source.batch_shape, *self.source.event_shape)
        return np.shape(self.source.rvs(random_state=0))

    @property
    def is_discrete(self) -> bool:
        return self.source.support.is_discrete if self.is_torch else hasattr(self.source, "pmf")

    def sample(self, count: int, generator: torch.Generator | None) -> np.ndarray:
        """Of shape `(count, *self.shape)`."""
        if self.is_torch:
            with as_global(generator):
                return self.source.sample((count,)).double().numpy()
        state = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        return np.asarray(self.source.rvs(size=(count, *self.shape), random_state=state), float)

    def support(self) -> tuple[float, float]:
        if not self.is_torch:
            low, high = self.source.support()
        else:
            low = getattr(self.source.support, "lower_bound", 0 if self.is_discrete else -np.inf)
            high = getattr(self.source.support, "upper_bound", np.inf)
            high = 1 if self.source.support is torch.distributions.constraints.boolean else high
        return float(low), float(high)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        if not self.is_torch:
            return self.source.logpmf(values) if self.is_discrete else self.source.logpdf(values)
        return self.source.log_prob(self._inside(values)).double().numpy()

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return (
            self.source.cdf(self._inside(values)).double().numpy()
            if self.is_torch
            else self.source.cdf(values)
        )

    def _inside(self, values: np.ndarray) -> torch.Tensor:
        """PyTorch refuses the very ends of some continuous supports."""
        low, high = self.support()
        if not self.is_discrete:
            low, high = np.nextafter(low, high), np.nextafter(high, low)
        return torch.tensor(np.clip(values, low, high))
