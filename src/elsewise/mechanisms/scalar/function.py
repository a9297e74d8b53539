"""A mechanism that the user writes down."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Generator, Tensor

from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError, listing
from elsewise.mechanisms.base import Mechanism, drawing_from
from elsewise.mechanisms.distributions import UserDistribution, is_distribution

_MAX_DISCRETE_VALUES = 1000
_SIGN_BIT = np.int64(-(2**63))


class Function(Mechanism):
    """value = function(parents, noise), with nothing to learn.

    Args:
        function: Takes a dict of the parents' NumPy arrays (numbers, or labels) and an array of
            noise, and returns one number a row. With continuous noise it must be monotone in the
            noise; it may be flat in places.
        noise: A scalar distribution, from `torch.distributions` or frozen from `scipy.stats`.

    >>> from scipy import stats
    >>> throw = ew.mechanisms.Function(lambda parents, noise: noise, stats.expon())
    >>> hat = ew.mechanisms.Function(lambda parents, wind: wind * parents["T"], stats.uniform(0, 2))
    >>> scm = ew.SCM("T -> Y", {"T": throw, "Y": hat})
    >>> scm.counterfactual(pd.DataFrame({"T": [1.0], "Y": [0.5]}), {"T": 2})["Y"]
    array([1.])
    """

    kinds = ("real", "positive", "bounded", "count")
    is_heavy = False
    is_written_down = True

    def __init__(
        self, function: Callable[[dict[str, np.ndarray], np.ndarray], Any], noise: Any
    ) -> None:
        super().__init__(function=function, noise=noise)
        if not callable(function) or not is_distribution(noise) or UserDistribution(noise).shape:
            raise InputError(
                "Function takes function(parents, noise) and a distribution of single numbers, "
                "such as torch.distributions.Normal(0.0, 1.0) or scipy.stats.norm()."
            )
        self.function, self.noise = function, UserDistribution(noise)

    def refit(self, rows: Rows) -> None:
        """It learns nothing from `rows`, so all members of an ensemble are alike."""

    def sample_noise(self, count: int, generator: Generator | None = None) -> Tensor:
        return torch.tensor(self.noise.sample(count, generator))

    def noise_log_prob(self, noise: Tensor) -> Tensor:
        return torch.tensor(self.noise.log_density(noise.numpy()))

    def noise_support(self) -> tuple[float, float, bool]:
        return *self.noise.support(), self.noise.is_discrete

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        value = self._curve(parents)(noise.numpy())
        if np.isnan(value).any():
            raise InputError(f"The function of {self.name!r} gave NaN. Check it on these parents.")
        return torch.tensor(self.kind.encode(self.name, value))

    def quantile(
        self, normal: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        return self.generate(drawing_from(generator, self.sample_noise, len(normal)), parents)

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        if self.noise.is_discrete:
            values, log_masses = self._enumerate(value, parents)
            self._refuse_unreachable(np.isneginf(log_masses.max(1)))
            return torch.tensor(values)[
                torch.tensor(log_masses).softmax(1).multinomial(1, True, generator=generator)[:, 0]
            ]
        low, high, reached = self._solutions(value, parents)
        self._refuse_unreachable(~reached)
        # Of neighbouring floats that all solve it, the middle is the likeliest to be round.
        noise = low + (high - low) / 2
        if (flat := self._is_flat(low, high)).any():
            start, end = self.noise.cdf(low[flat]), self.noise.cdf(high[flat])
            uniform = torch.rand(len(start), dtype=torch.float64, generator=generator)
            share = start + (end - start) * uniform.numpy()
            noise[flat] = _first_true(
                lambda guess: self.noise.cdf(guess) >= share, low[flat], high[flat]
            )
        return torch.tensor(noise)

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        if self.noise.is_discrete:
            return torch.tensor(np.isfinite(self._enumerate(value, parents)[1]).sum(1) > 1)
        return torch.tensor(self._is_flat(*self._solutions(value, parents)[:2]))

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        if self.noise.is_discrete:
            return torch.tensor(logsumexp(self._enumerate(value, parents)[1], axis=1))
        low, high, reached = self._solutions(value, parents)
        flat, curve = self._is_flat(low, high), self._curve(parents)
        step = 1e-6 * (np.abs(low) + self._probes.std())
        before, after = (np.clip(low + move, *self._range()) for move in (-step, step))
        with np.errstate(all="ignore"):
            slope = np.abs(curve(after) - curve(before)) / (after - before)
            result = self.noise.log_density(low) - np.log(slope)
            if flat.any():
                result[flat] = np.log(self.noise.cdf(high[flat]) - self.noise.cdf(low[flat]))
        return torch.tensor(np.where(reached, result, -np.inf))

    def _curve(self, parents: Parents) -> Callable[[np.ndarray], np.ndarray]:
        given = {
            name: np.asarray(self.parent_kinds[name].decode(codes.numpy()))
            for name, codes in parents.items()
        }

        def curve(noise: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                result = np.asarray(self.function(given, noise), dtype=float)
            if result.shape not in ((), noise.shape):
                raise InputError(
                    f"The function of {self.name!r} must give one number a row, not {result.shape}."
                )
            return np.broadcast_to(result, noise.shape)

        return curve

    @cached_property
    def _probes(self) -> np.ndarray:
        """Evenly spaced quantiles of the noise."""
        draws = self.noise.sample(4000, Generator().manual_seed(0))
        return np.quantile(draws, np.linspace(0, 1, 25))

    def _range(self) -> tuple[float, float]:
        probes = self._probes
        reach = 1e3 * np.ptp(probes)
        low, high = self.noise.support()
        return max(low, probes[0] - reach), min(high, probes[-1] + reach)

    def _is_flat(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return high - low > 1e-6 * np.ptp(self._probes)

    def _solutions(
        self, value: Tensor, parents: Parents
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lowest and highest noise that give each value, and whether any does."""
        curve, target, probes = self._curve(parents), value.numpy(), self._probes
        profile = np.stack([curve(np.full(len(target), probe)) for probe in probes])
        rises, falls = (profile[1:] > profile[:-1]).any(0), (profile[1:] < profile[:-1]).any(0)
        if (rises & falls).any():
            raise InputError(
                f"The function of {self.name!r} is not monotone in its noise, so the noise cannot "
                "be recovered. Rewrite it so that more noise always gives more (or always less)."
            )
        start, end = (np.full(len(target), limit) for limit in self._range())
        sign = np.where(falls | (~rises & (curve(start) > curve(end))), -1, 1)

        def excess(noise: np.ndarray) -> np.ndarray:
            result = sign * (curve(noise) - target)
            # Far out a function may overflow or be undefined; it is monotone all the same.
            return np.where(np.isnan(result), noise - np.median(probes), result)

        low = _first_true(lambda noise: excess(noise) >= 0, start, end)
        high = np.maximum(low, -_first_true(lambda noise: excess(-noise) <= 0, -end, -start))
        typical = np.nanmax(np.abs(profile[8:17]), axis=0, initial=0)
        return low, high, np.abs(excess(low)) <= 1e-6 * (np.abs(target) + typical)

    def _enumerate(self, value: Tensor, parents: Parents) -> tuple[np.ndarray, np.ndarray]:
        """Every value of discrete noise, and its log mass in the rows that it explains."""
        probes, (low, high) = self._probes, self.noise.support()
        reach = 2 * np.ptp(probes) + 10
        low, high = max(low, probes[0] - reach), min(high, probes[-1] + reach)
        if high - low > _MAX_DISCRETE_VALUES:
            raise InputError(
                f"The noise of {self.name!r} has over {_MAX_DISCRETE_VALUES} values. Use a "
                "continuous one."
            )
        values, curve = np.arange(low, high + 1, dtype=float), self._curve(parents)
        fits = np.stack(
            [
                np.isclose(curve(np.full(len(value), guess)), value.numpy(), rtol=1e-9)
                for guess in values
            ],
            1,
        )
        return values, np.where(fits, self.noise.log_density(values), -np.inf)

    def _refuse_unreachable(self, unreachable: np.ndarray) -> None:
        if unreachable.any():
            raise InputError(
                f"No noise makes the function of {self.name!r} give the observed value in rows "
                f"{listing(np.flatnonzero(unreachable))}. Check the values, or widen the noise."
            )


def _first_true(
    holds: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The first float in [low, high] where `holds` turns true, by bisection over all floats."""

    def reorder(bits: np.ndarray) -> np.ndarray:
        return np.where(bits < 0, _SIGN_BIT - bits, bits)

    below, above = reorder(low.view(np.int64)) - 1, reorder(high.view(np.int64))
    for _ in range(64):
        middle = np.maximum((below >> 1) + (above >> 1) + (below & above & 1), below + 1)
        true = holds(reorder(middle).view(np.float64))
        below = np.where(true, below, np.minimum(middle, above - 1))
        above = np.where(true, middle, above)
    return reorder(above).view(np.float64)
