"""A smooth function of many inputs: a Gaussian process that keeps none of its rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from elsewise.randomness import random_subset, torch_generator
from elsewise.stats.descent import adam_steps
from elsewise.stats.ridge import Prior

_KERNELS = 2
_FEW_INPUTS, _MAX_INPUTS = 4, 200
_FEW_CENTRES, _MANY_CENTRES, _ROWS_A_CENTRE = 24, 200, 5
_ROWS_FOR_CENTRES, _ROWS_A_STEP, _ROWS_AT_ONCE = 3000, 750, 2048
_STEPS, _LEARNING_RATE = 60, 0.2
_RATE_PRIOR, _TILT_PRIOR = 2.0, 6.0


class GaussianProcess(nn.Module):
    """A sum of two kernels, each with a rate r and a tilt w for every input:

        k(x, x′) = exp(w·x) exp(w·x′) exp(−|r ∘ (x − x′)|² / 2)

    The tilt lets a kernel act in one part of the inputs only, such as one arm of a study. The
    function is a weighted sum of kernels at a few centres (Williams and Seeger 2001), each the
    mean of several rows.
    """

    name = "Gaussian process"
    rates: Tensor
    tilts: Tensor
    centres: Tensor
    coefficients: Tensor
    freedom: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        count = _FEW_CENTRES * inputs if inputs <= _FEW_INPUTS else _MANY_CENTRES
        self.kernels = 1 if inputs <= _FEW_INPUTS else _KERNELS
        count *= inputs <= _MAX_INPUTS
        shapes = {
            "rates": (self.kernels, inputs),
            "tilts": (self.kernels, inputs),
            "centres": (self.kernels, count, inputs),
            "coefficients": (self.kernels * count,),
            "freedom": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    @property
    def is_found(self) -> bool:
        return bool(self.rates.any())

    @property
    def searched_dof(self) -> float:
        return float(self.freedom)

    def search(self, x: Tensor, y: Tensor, root_weight: Tensor, tick: Callable[[], None]) -> None:
        """Set the kernels to suit `y`, which a line left. `tick` is called at each step."""
        if not len(self.coefficients):
            return
        x = _warped(x)
        if self.kernels == 1:
            # With few inputs the other forms adapt well, and tuning would double the fit's time.
            self.rates.fill_(1 / math.sqrt(x.shape[1]))
        else:
            self._tune(x, y, root_weight, tick)
        rows = random_subset(len(x), _ROWS_FOR_CENTRES)
        for kernel in range(self.kernels):
            self.centres[kernel] = self._centres(x[rows], kernel)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(
            [self.columns(part) @ self.coefficients for part in x.split(_ROWS_AT_ONCE)]
        )

    def columns(self, x: Tensor) -> Tensor:
        x = _warped(x)
        kernels = zip(self.centres, self.rates, self.tilts, strict=True)
        return torch.cat(
            [_similarity(x * rate, at * rate, x @ tilt) for at, rate, tilt in kernels], 1
        )

    def prior(self) -> Prior:
        """The coefficients' covariance is the inverse of the centres' own kernel matrix."""
        roots = []
        for centres in self.centres * self.rates[:, None]:
            sizes, directions = torch.linalg.eigh(_similarity(centres, centres))
            kept = sizes > 1e-8 * sizes[-1]
            roots.append(directions[:, kept] / sizes[kept].sqrt())
        groups = torch.repeat_interleave(torch.tensor([root.shape[1] for root in roots]))
        return Prior(torch.zeros_like(self.coefficients), torch.block_diag(*roots), groups)

    def _tune(self, x: Tensor, y: Tensor, root_weight: Tensor, tick: Callable[[], None]) -> None:
        """Climb the marginal likelihood of a block of rows at a time, with sparse priors."""
        inputs, y = x.shape[1], y * root_weight
        x, y, root_weight = x.float(), y / y.std().clamp(min=1e-30), root_weight.float()
        log_rates = x.new_tensor([[0.5], [1.0]]).div(math.sqrt(inputs)).log().repeat(1, inputs)
        tilts = torch.zeros_like(log_rates)
        # Of the two kernels, the line and the noise.
        log_sizes = x.new_tensor([0.0, -1.0, -2.0, -0.3])
        # The same blocks for every seed, so that the answer does not hang on one.
        generator = torch_generator(0, "blocks")

        def loss() -> Tensor:
            rows = torch.randperm(len(x), generator=generator)[:_ROWS_A_STEP]
            covariance = _covariance(x[rows], root_weight[rows], log_rates, tilts, log_sizes)
            penalty = _RATE_PRIOR * log_rates.exp().sum() + _TILT_PRIOR * tilts.abs().sum()
            slope = _likelihood_slope(covariance.detach(), y[rows])
            return (covariance * slope).sum() + penalty * len(rows) / len(x)

        rates = {log_rates: _LEARNING_RATE, tilts: 0.3 * _LEARNING_RATE, log_sizes: _LEARNING_RATE}
        for _ in adam_steps(loss, rates, _STEPS, decay=0.4, betas=(0.8, 0.95)):
            tick()
        self.rates, self.tilts = log_rates.detach().exp().double(), tilts.detach().double()
        self.freedom.fill_(((self.rates > 0.1).sum() + (self.tilts.abs() > 0.05).sum()) / 2)

    def _centres(self, x: Tensor, kernel: int) -> Tensor:
        """Around the rows that earlier centres explain least: a pivoted Cholesky factorisation."""
        scaled, size = x * self.rates[kernel], (x @ self.tilts[kernel]).exp()
        count = min(self.centres.shape[1], len(x) // 3)
        factor, unexplained, chosen = x.new_zeros(count, len(x)), torch.ones_like(size), []
        for step in range(count):
            chosen.append(row := int((unexplained * size).argmax()))
            column = _similarity(scaled[row, None], scaled)[0] - factor[:step, row] @ factor[:step]
            factor[step] = column / (column[row].clamp(min=0) + 1e-9).sqrt()
            unexplained -= factor[step] ** 2
        nearest = torch.cdist(scaled[chosen], scaled).topk(_ROWS_A_CENTRE, largest=False).indices
        return x[nearest].mean(1)[torch.arange(self.centres.shape[1]) % count]


def _warped(x: Tensor) -> Tensor:
    """Long tails are drawn in."""
    return 3 * (x / 3).asinh()


def _similarity(first: Tensor, second: Tensor, log_size: Tensor | float = 0.0) -> Tensor:
    lengths = (log_size - first.square().sum(1) / 2)[:, None] - second.square().sum(1) / 2
    return lengths.addmm_(first, second.T).clamp_(-40, 40).exp_()


def _covariance(
    x: Tensor, root_weight: Tensor, log_rates: Tensor, tilts: Tensor, log_sizes: Tensor
) -> Tensor:
    line = torch.cat([x, x.new_ones(len(x), 1)], 1) * root_weight[:, None] * log_sizes[2].exp()
    total = torch.addmm(((2 * log_sizes[3]).exp() + 1e-3).expand(len(x)).diag(), line, line.T)
    for log_rate, tilt, log_size in zip(log_rates, tilts, log_sizes, strict=False):
        scaled = x * log_rate.exp()
        own = (x @ tilt + log_size).clamp(max=4) + root_weight.log() - scaled.square().sum(1) / 2
        total = total + torch.addmm(own[:, None] + own, scaled, scaled.T).clamp(min=-30).exp()
    return total


def _likelihood_slope(covariance: Tensor, y: Tensor) -> Tensor:
    """Of −log N(y; 0, K) by K, which is (K⁻¹ − K⁻¹yyᵀK⁻¹) / 2."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed:
        # Only rounding does this, where the noise is tiny. More noise is then the way out.
        return -torch.eye(len(y)).to(covariance)
    inverse = torch.cholesky_inverse(factor)
    solved = inverse @ y.to(inverse)
    return torch.addr(inverse, solved, solved, beta=0.5, alpha=-0.5)
