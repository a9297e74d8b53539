"""Random causal graphs with random mechanisms."""

from collections.abc import Callable
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset

_CURVES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda x: 2 * np.tanh(x),
    lambda x: 2 * np.sin(x),
    lambda x: np.sqrt(1 + 4 * x**2) - 2,
    lambda x: 3 * np.exp(-(x**2) / 2) - 1.5,
    lambda x: np.logaddexp(0, 2 * x) / 2,
)


@dataclass
class RandomSCM:
    """z_j = Σ_i weights[i, j]·curve_ij(z_i) + scales[j]·noise. Names do not reveal `order`.

    Attributes:
        curves: For each edge, its place among a few bent curves; None for straight lines.
    """

    weights: np.ndarray
    scales: np.ndarray
    order: np.ndarray
    curves: np.ndarray | None = None

    @classmethod
    def draw(
        cls,
        variables: int,
        edges_a_variable: float,
        generator: np.random.Generator,
        scales: tuple[float, float] = (1, 1),
        *,
        bent: bool = False,
    ) -> "RandomSCM":
        """An Erdős–Rényi graph, with weights ±U(0.5, 2)."""
        shape, order = (variables, variables), generator.permutation(variables)
        edges = np.triu(generator.random(shape) < 2 * edges_a_variable / (variables - 1), 1)
        weights = np.zeros(shape)
        weights[np.ix_(order, order)] = (
            edges * generator.uniform(0.5, 2, shape) * generator.choice([-1, 1], shape)
        )
        curves = generator.integers(len(_CURVES), size=shape) if bent else None
        return cls(weights, generator.uniform(*scales, variables), order, curves)

    @property
    def names(self) -> list[str]:
        digits = len(str(len(self.order) - 1))
        return [f"z{node:0{digits}}" for node in range(len(self.order))]

    @property
    def graph(self) -> nx.DiGraph:
        return nx.from_pandas_adjacency(
            pd.DataFrame(self.weights, self.names, self.names), nx.DiGraph
        )

    def solve(self, noise: np.ndarray, settings: np.ndarray | None = None) -> pd.DataFrame:
        """`settings` broadcasts against `noise`, and is NaN where nothing is set."""
        z = noise * self.scales
        settings = np.broadcast_to(np.nan if settings is None else settings, noise.shape)
        for child in self.order:
            for parent in np.flatnonzero(self.weights[:, child]):
                drive = z[:, parent]
                if self.curves is not None:
                    drive = _CURVES[self.curves[parent, child]](drive)
                z[:, child] += self.weights[parent, child] * drive
            z[:, child] = np.where(np.isnan(settings[:, child]), z[:, child], settings[:, child])
        return pd.DataFrame(z, columns=self.names)

    def sample(
        self, rows: int, generator: np.random.Generator, settings: np.ndarray | None = None
    ) -> Dataset:
        frame = self.solve(generator.normal(size=(rows, len(self.order))), settings)
        was_set = (
            None if settings is None else pd.DataFrame(~np.isnan(settings), columns=self.names)
        )
        return Dataset(frame, intervened=was_set)
