"""The default mechanism for a vector of counts, such as a cell's genes."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy import special, stats
from sklearn.utils.extmath import randomized_svd
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError
from elsewise.mechanisms.base import Mechanism
from elsewise.mechanisms.registry import register
from elsewise.networks.features import ParentFeatures, plain_columns
from elsewise.stats.least_squares import least_squares, with_intercept
from elsewise.stats.moments import noise_edge
from elsewise.stats.transforms import normal_log_density
from elsewise.training.budget import Budget

_MAX_ROWS, _VALUES_AT_ONCE, _VALUES_FOR_FACTORS = 50_000, 2**23, 2**21
_SWEEPS, _FACTORS = 8, 16
_DISPERSIONS = 1e-3, 50.0
# A level's dispersion is drawn towards the gene's own, as if by this many further rows.
_POOLED_ROWS = 10


@register("NegativeBinomial")
class NegativeBinomial(Mechanism):
    """Each count is negative binomial, around library size · exp(a line in the parents).

    The library size is the row's total, which is log-normal given the parents. A case keeps its
    quantile of that, and of each count. So counterfactuals are whole numbers, and are draws: many
    quantiles give the same count. An effect within chance of zero is shrunk to zero.

    >>> means = 5 + np.outer(patients["treated"], [20, 0, 0])
    >>> counts = np.random.default_rng(0).poisson(means)
    >>> cells = ew.Dataset(patients, arrays={"genes": counts}, kinds={"genes": "counts"})
    >>> scm = ew.SCM("treated -> genes").fit(cells)
    >>> treated = scm.counterfactual(cells, {"treated": 1}, draws=2)["genes"]
    >>> np.allclose(treated.mean(0), [25, 5, 5], rtol=0.05)
    True
    """

    kinds = ("counts",)
    is_heavy = False
    density_caveat = "that of counts which are independent given their total"
    form = "log-linear, with library size"
    weights: Tensor
    log_dispersions: Tensor
    library: Tensor
    library_scale: Tensor
    loadings: Tensor

    def __init__(self) -> None:
        super().__init__()

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        self.features = ParentFeatures(parents)
        self.features.refuse_embedded("NegativeBinomial", name)
        columns = 1 + self.features.size
        shapes = {
            "weights": (columns, kind.size),
            "log_dispersions": (columns, kind.size),
            "library": (columns,),
            "library_scale": (),
            "loadings": (_FACTORS, 1 + kind.size),
        }
        for buffer, shape in shapes.items():
            self.register_buffer(buffer, torch.zeros(shape, dtype=torch.float64))

    def check_rows(self, rows: Rows) -> None:
        if not rows.at_most(1000).value.any():
            raise InputError(f"{self.name!r} is zero throughout. Leave it out of the graph.")

    def start(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        rows = (train + held_out).in_order().at_most(_MAX_ROWS)
        self.features.start(rows)
        self.refit(rows)
        some = rows.at_most(_VALUES_FOR_FACTORS // self.kind.size)
        scores = self.abduct(some.value, some.parents, rows.generator).numpy()
        _, sizes, directions = randomized_svd(scores / len(some) ** 0.5, _FACTORS, random_state=0)
        shared = (sizes**2 - 1) * (sizes**2 > noise_edge(scores.shape[1], len(some)))
        self.loadings[: len(sizes)] = torch.tensor(shared[:, None] ** 0.5 * directions)
        self.loadings /= self.loadings.norm(dim=0).div(0.99).clamp(min=1)

    def refit(self, rows: Rows) -> None:
        rows = rows.at_most(_MAX_ROWS)
        x = self._design(rows.parents, len(rows))
        parts = rows.batches(max(1, _VALUES_AT_ONCE // self.kind.size))
        log_size = torch.cat([_log_total(part.value) for part in parts])
        self.library = least_squares(x, log_size[:, None])[:, 0]
        self.library_scale = (log_size - x @ self.library).std().clamp(min=1e-6)
        for genes in torch.arange(self.kind.size).split(max(1, _VALUES_AT_ONCE // len(rows))):
            block = rows.column[:, int(genes[0]) : int(genes[-1]) + 1][rows.positions]
            counts = torch.tensor(block, dtype=torch.float32)
            weights, means = _poisson_fit(x.float(), counts, log_size.exp().float())
            self.weights[:, genes] = weights.double()
            self.log_dispersions[:, genes] = _log_dispersions(x.float(), counts, means).double()

    def sample_noise(self, count: int, generator: Generator | None = None) -> Tensor:
        """Standard normals for the library size and each count, correlated by a few factors."""
        factors, own = (
            torch.randn(count, size, dtype=torch.float64, generator=generator)
            for size in self.loadings.shape
        )
        return factors @ self.loadings + own * (1 - self.loadings.square().sum(0)).sqrt()

    def quantile(
        self, normal: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        return self.generate(self.sample_noise(len(normal), generator), parents)

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        return torch.ones(len(value), dtype=torch.bool)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        x = self._design(parents, len(noise))
        size, probability = self._distribution(
            x, x @ self.library + self.library_scale * noise[:, 0]
        )
        normal, counts = noise[:, 1:].numpy(), np.zeros(size.shape)
        # Most counts are zero, which needs no search. Each tail is read from its own end.
        is_positive = special.ndtr(-normal) < -np.expm1(size * np.log(probability))
        for side, inverse in ((normal <= 0, stats.nbinom.ppf), (normal > 0, stats.nbinom.isf)):
            own = side & is_positive
            tail = special.ndtr(-np.abs(normal[own])).clip(1e-300)
            counts[own] = inverse(tail, size[own], probability[own])
        return torch.tensor(counts.clip(0, np.iinfo(self.kind.dtype).max))

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        x, log_size, counts = self._design(parents, len(value)), _log_total(value), value.numpy()
        size, probability = self._distribution(x, log_size)
        mass, below = np.exp(_log_mass(counts, size, probability)), np.zeros(size.shape)
        above, own = -np.expm1(size * np.log(probability)), counts > 0
        below[own] = special.betainc(size[own], counts[own], probability[own])
        above[own] = special.betainc(counts[own] + 1.0, size[own], 1 - probability[own])
        share = 0.001 + 0.998 * torch.rand(size.shape, dtype=torch.float64, generator=generator)
        lower, upper = below + mass * share.numpy(), above + mass * (1 - share.numpy())
        normal = np.sign(upper - lower) * special.ndtri(np.minimum(lower, upper).clip(1e-300))
        of_size = (log_size - x @ self.library) / self.library_scale
        return torch.column_stack([of_size, torch.tensor(normal)])

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        x, log_size = self._design(parents, len(value)), _log_total(value)
        counts = _log_mass(value.numpy(), *self._distribution(x, log_size)).sum(1)
        of_size = normal_log_density((log_size - x @ self.library) / self.library_scale)
        return torch.tensor(counts) + of_size - self.library_scale.log()

    def _design(self, parents: Parents, count: int) -> Tensor:
        """Indicators stay zero or one, so that a level's effect touches only its own rows."""
        x, start = self.features.plain(parents, count), 0
        for name, kind in self.features.plain_kinds.items():
            block = plain_columns(kind, parents[name])
            if not kind.is_ordered:
                x[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return with_intercept(x)

    def _distribution(self, x: Tensor, log_size: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """SciPy's n and p for each count."""
        means = (x @ self.weights + log_size[:, None]).clamp(-25, 25).exp()
        size = 1 / (x @ self.log_dispersions).exp().clamp(*_DISPERSIONS)
        return size.numpy(), (size / (size + means)).clamp(max=1 - 1e-15).numpy()


def _log_total(counts: Tensor) -> Tensor:
    return counts.sum(1, dtype=torch.float64).clamp(min=1).log()


def _log_mass(counts: np.ndarray, size: np.ndarray, probability: np.ndarray) -> np.ndarray:
    result, own = size * np.log(probability), counts > 0
    result[own] = stats.nbinom.logpmf(counts[own], size[own], probability[own])
    return result


def _poisson_fit(x: Tensor, counts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and means, by Newton steps on one column at a time for all genes at once.

    In the later sweeps a weight with the z-score z keeps the share 1 − 1/z² (Breiman 1995).
    """
    weights = counts.new_zeros(x.shape[1], counts.shape[1])
    weights[0] = ((counts.sum(0) + 0.1) / sizes.sum()).log()
    means = sizes[:, None] * weights[0].exp()
    for sweep in range(_SWEEPS):
        for place in (*range(1, x.shape[1]), 0):
            is_common = 5 * x[:, place].count_nonzero() > len(x)
            rows = slice(None) if is_common else x[:, place].nonzero()[:, 0]
            column, left = x[rows, place, None], counts[rows] - means[rows]
            # A common column would take turns with the intercept for long, so the two move as one.
            centre = (column * means).sum(0) / (means.sum(0) + 1e-9) if is_common and place else 0
            column = column - centre
            information = (column**2 * means[rows]).sum(0) + 1
            target = weights[place] + ((column * left).sum(0) / information).clamp(-1, 1)
            if place and 2 * sweep >= _SWEEPS:
                variance = (column * left).square().sum(0).maximum(information) / information**2
                target *= (1 - variance / (target**2 + 1e-12)).clamp(min=0)
            step = target - weights[place]
            means[rows] *= (column * step).clamp(-20, 20).exp()
            weights[place] = target
            weights[0] -= centre * step
    return weights, means


def _log_dispersions(x: Tensor, counts: Tensor, means: Tensor) -> Tensor:
    """From variance = mean + dispersion · mean², overall and in the rows of each indicator."""
    weight = 1 / (1 + means) ** 2
    excess, squares = ((counts - means) ** 2 - counts) * weight, means**2 * weight
    overall = (excess.sum(0) / squares.sum(0).clamp(min=1e-9)).clamp(*_DISPERSIONS)
    result, pooled = (
        counts.new_zeros(x.shape[1], counts.shape[1]),
        _POOLED_ROWS * squares.mean(0) + 1,
    )
    is_indicator = ((x == 0) | (x == 1)).all(0)
    own = (x.T @ excess + pooled * overall) / (x.T @ squares + pooled)
    result[is_indicator] = (own.clamp(*_DISPERSIONS) / overall).log()[is_indicator]
    result[0] = overall.log()
    return result
