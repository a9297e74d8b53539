"""Random functions, noises and SCMs, all of about unit spread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np
from scipy.special import ndtr

from elsewise.simulate.networks import RandomSCM

Function = Callable[[np.ndarray], np.ndarray]

NOISES: dict[str, Function] = {
    "normal noise": lambda e: e,
    "skewed noise": lambda e: (np.exp(0.6 * e - 0.18) - 1) / np.expm1(0.36) ** 0.5,
    "heavy tails": lambda e: e * np.exp(0.1 * e**2) * 0.6**0.75,
    "bounded noise": lambda e: (ndtr(e) - 0.5) * 12**0.5,
}
"""Each turns a standard normal into a noise of mean 0 and variance 1."""

NOISE_WEIGHTS = dict(zip(NOISES, (5, 2, 2, 1), strict=True))
PILOT_ROWS = 4000
_CURVES: tuple[Function, ...] = (
    lambda x: np.tanh(1.5 * x),
    lambda x: np.sin(1.5 * x),
    lambda x: np.sqrt(1 + 4 * x**2),
    lambda x: np.maximum(x, 0),
    lambda x: np.exp(x.clip(-3, 3) / 2),
    lambda x: x / 4 + (x > 0),
)


def standardised(function: Function, pilot: np.ndarray) -> Function:
    """`function`, moved and scaled to mean 0 and variance 1 on the pilot rows."""
    values = function(pilot)
    mean, spread = values.mean(0), np.maximum(values.std(0), 1e-9)
    return lambda x: (function(x) - mean) / spread


def surface(
    pilot: np.ndarray, weights: np.ndarray, form: str, generator: np.random.Generator
) -> Function:
    """A standardised function of rows like `pilot`, in which each column counts by its weight.

    It is a sum of lines, unless `form` is "curved", or "interacting", which adds products.
    """
    columns, scaled = np.flatnonzero(weights), standardised(lambda x: x, pilot)

    def term(column: int) -> Function:
        curve, knot = _CURVES[generator.integers(len(_CURVES))], generator.uniform(-0.5, 0.5)
        if form not in ("curved", "interacting") or len(np.unique(pilot[:, column])) < 3:
            return lambda x: x[:, column]
        return standardised(lambda x: curve(x[:, column] - knot), scaled(pilot))

    terms = [term(column) for column in columns]
    products = min(len(columns) - 1, 3) if form == "interacting" else 0
    pairs = [generator.choice(columns, 2, replace=False) for _ in range(products)]

    def total(x: np.ndarray) -> np.ndarray:
        x = scaled(x)
        parts = [weights[column] * own(x) for column, own in zip(columns, terms, strict=True)]
        for a, b in pairs:
            strength = np.sign(weights[a]) * np.abs(weights[[a, b]]).min()
            parts.append(2 * strength * np.tanh(x[:, a]) * np.tanh(x[:, b]))
        return np.sum(parts, 0)

    return standardised(total, pilot)


def signed(shape: int | tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Weights that are never near zero, so that every edge can be seen."""
    return generator.uniform(0.5, 1, shape) * generator.choice([-1, 1], shape)


def shared_within(groups: np.ndarray, columns: int, generator: np.random.Generator) -> np.ndarray:
    """Standard normal columns, of whose variance half is common to the rows of a group."""
    shared = generator.normal(size=(groups.max() + 1, columns))[groups]
    return (shared + generator.normal(size=shared.shape)) / 2**0.5


@dataclass
class Equation:
    """One variable, as a function of its parents and its noise.

    Attributes:
        share: Of its variance, the part that the parents explain.
        cuts: Where a discrete variable passes from one level to the next.
    """

    parents: np.ndarray
    drive: Function
    share: float
    form: str
    cuts: np.ndarray | None = None

    def __call__(self, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        drive = self.drive(values[:, self.parents]) if len(self.parents) else 0
        if self.form == "changing spread":
            noise = noise * np.exp(np.clip(drive, -3, 3) / 2)
        value = self.share**0.5 * drive + (1 - self.share) ** 0.5 * noise
        if self.form == "saturation" and len(self.parents):
            value = 1.5 * np.tanh(value / 1.5)
        return value if self.cuts is None else np.searchsorted(self.cuts, value)


@dataclass
class Network:
    """An SCM whose variables all have about the same spread, so that spread tells no order."""

    equations: dict[int, Equation]

    @classmethod
    def draw(
        cls,
        weights: np.ndarray,
        forms: Sequence[str],
        levels: Sequence[int],
        generator: np.random.Generator,
    ) -> "Network":
        """`weights` is [cause, effect]. A variable with 0 `levels` is continuous."""
        pilot, equations = generator.normal(size=(PILOT_ROWS, len(weights))), {}
        for node in nx.topological_sort(nx.DiGraph(weights)):
            parents = np.flatnonzero(weights[:, node])
            equation = equations[node] = Equation(parents, np.zeros_like, 0, forms[node])
            if len(parents):
                own = weights[parents, node]
                equation.drive = surface(pilot[:, parents], own, forms[node], generator)
                equation.share = own @ own / (own @ own + generator.uniform(0.5, 1.5))
            if levels[node]:
                shares = generator.dirichlet(np.full(levels[node], 10)).cumsum()[:-1]
                equation.cuts = np.quantile(equation(pilot, pilot[:, node]), shares)
            pilot[:, node] = equation(pilot, pilot[:, node])
        return cls(equations)

    def solve(self, noise: np.ndarray, settings: np.ndarray | None = None) -> np.ndarray:
        """`settings` broadcasts against `noise`, and is NaN where nothing is set."""
        values = np.zeros(noise.shape, order="F")
        settings = np.broadcast_to(np.nan if settings is None else settings, noise.shape)
        for node, equation in self.equations.items():
            own = equation(values, noise[:, node])
            values[:, node] = np.where(np.isnan(settings[:, node]), own, settings[:, node])
        return values


def random_weights(variables: int, density: float, generator: np.random.Generator) -> np.ndarray:
    """A DAG with at least one edge, and about `density` edges a variable, in a random order."""
    while True:
        weights = RandomSCM.draw(variables, min(density, 0.35 * (variables - 1)), generator).weights
        if weights.any():
            return (weights != 0) * signed(weights.shape, generator)


def with_hidden_causes(
    weights: np.ndarray, hidden: int, generator: np.random.Generator
) -> np.ndarray:
    """The graph with `hidden` more variables at its end, each a cause of two of the others."""
    count, weights = len(weights), np.pad(weights, (0, hidden))
    for cause in range(count, count + hidden):
        weights[cause, generator.choice(count, 2, replace=False)] = signed(2, generator)
    return weights
