"""What discovery returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd

from elsewise.data.dataset import Data, as_dataset
from elsewise.discovery.samplers.sampling import Graphs
from elsewise.discovery.weights import Weights
from elsewise.errors import check_count, check_level
from elsewise.io.model_file import Saved, write_saved
from elsewise.io.tables import write_table
from elsewise.randomness import numpy_generator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from elsewise.mechanisms import Mechanism
    from elsewise.scm.averaged import AveragedModel


class GraphPosterior:
    """A probability distribution over acyclic graphs of named variables.

    Attributes:
        names: The variables, in the data's order.
        method: "exact", "mcmc", "bcd-nets" or "decoder-bcd".
        score: "linear", "nonlinear" or "categorical".
        chain_disagreement: The widest gap between two MCMC chains in any edge's probability.
    """

    def __init__(
        self,
        order: Sequence[str],
        graphs: Graphs,
        weights: Weights,
        score: str,
        linear: Sequence[str],
        names: Sequence[str],
    ) -> None:
        self._order = list(order)
        self._graphs = graphs
        self._weights = weights
        self._linear = list(linear)
        self.names, self.score = list(names), score
        self.method, self.chain_disagreement = graphs.method, graphs.disagreement

    def edge_probabilities(self) -> pd.DataFrame:
        """Rows are causes, columns are effects."""
        frame = pd.DataFrame(self._graphs.probabilities, self._order, self._order)
        return frame.loc[self.names, self.names].rename_axis(index="cause", columns="effect")

    def edges(self, level: float = 0.9) -> pd.DataFrame:
        """Edges of probability 0.01 or more, likeliest first.

        `weight`, `low` and `high` are the mean and credible interval of a linear edge's slope,
        in the data's units, given that the edge is there.
        """
        check_level(level)
        _, cause, effect = np.nonzero(self._graphs.samples)
        slopes = pd.Series(self._weights.draws).groupby([cause, effect])
        summary = pd.DataFrame(
            {
                "weight": slopes.mean(),
                "low": slopes.quantile((1 - level) / 2),
                "high": slopes.quantile((1 + level) / 2),
            }
        )
        cause, effect = np.nonzero(self._graphs.probabilities >= 0.01)
        names = np.array(self._order)
        edges = pd.DataFrame(
            {
                "cause": names[cause],
                "effect": names[effect],
                "probability": self._graphs.probabilities[cause, effect],
            }
        )
        edges[list(summary)] = summary.reindex(
            pd.MultiIndex.from_arrays([cause, effect])
        ).to_numpy()
        return edges.sort_values(
            "probability",
            ascending=False,
            kind="stable",
            ignore_index=True,
            key=lambda column: column.round(6),
        )

    def sample_graphs(self, n: int, seed: int = 0) -> list[nx.DiGraph]:
        """From the draws that the posterior keeps; they repeat only if `n` exceeds those."""
        check_count(n, "n")
        chosen = np.resize(numpy_generator(seed).permutation(len(self._graphs.samples)), n)
        return [self._digraph(adjacency) for adjacency in self._graphs.samples[chosen]]

    def best(self) -> nx.DiGraph:
        """The most probable graph found. An edge of low `probability` may be reversed or absent."""
        graph = self._digraph(self._graphs.best)
        for cause, effect in np.argwhere(self._graphs.best):
            edge = graph[self._order[cause]][self._order[effect]]
            edge["probability"] = float(self._graphs.probabilities[cause, effect])
            if np.isfinite(weight := self._weights.best[cause, effect]):
                edge["weight"] = float(weight)
        return graph

    def suggest(self) -> pd.Series:
        """The bits about the graph to expect from setting each variable, best first.

        It is the entropy of which variables would respond, so it supposes enough rows to see that.
        """
        reach = self._graphs.samples[:: max(1, len(self._graphs.samples) // 1000)].astype(
            np.float32
        )
        for _ in range(len(self._order).bit_length()):
            reach = np.minimum(reach + reach @ reach, 1)
        bits = {}
        for name, responders in zip(self._order, reach.swapaxes(0, 1), strict=True):
            _, counts = np.unique(np.packbits(responders > 0, axis=1), axis=0, return_counts=True)
            shares = counts / len(responders)
            bits[name] = float(shares @ np.log2(1 / shares))
        return pd.Series(bits, name="bits").sort_values(ascending=False, kind="stable")

    def fit(
        self,
        data: Data,
        *,
        mechanisms: "Mapping[str, Mechanism] | None" = None,
        graphs: int = 100,
        seed: int = 0,
        time_limit: float | None = None,
        groups: str | None = None,
        steps: int | None = None,
        checkpoint: str | Path | None = None,
    ) -> "AveragedModel":
        """A model whose draws range over `graphs` plausible graphs, and over their parameters.

        Each distinct (variable, parents) family is fitted once, then moved to bootstrap resamples.
        A real variable that discovery took as linear gets a `LinearGaussian`, unless overridden.
        """
        from elsewise.scm.averaged import AveragedModel
        from elsewise.scm.fitting import FitOptions

        options = FitOptions(seed, time_limit, groups, steps, checkpoint)
        check_count(graphs, "graphs")
        plausible = [self.best(), *self.sample_graphs(graphs, seed)[1:]]
        return AveragedModel.fitted(
            plausible, as_dataset(data), mechanisms or {}, self._linear, options
        )

    def plot(self) -> "Figure":
        """The best graph, with the probability of each uncertain edge."""
        from elsewise.views.graphs import draw_graph

        return draw_graph(self.best())

    def plot_probabilities(self) -> "Figure":
        """A heat map of `edge_probabilities`."""
        from elsewise.views.graphs import draw_edge_probabilities

        return draw_edge_probabilities(self.edge_probabilities())

    def to_csv(self, path: str | Path) -> None:
        """Write `edges`."""
        write_table(self.edges(), Path(path))

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which `elsewise.load` opens."""
        write_saved(path, self._to_saved())

    def __repr__(self) -> str:
        chains = (
            f", chains differ by up to {self.chain_disagreement:.2f}"
            if self.method == "mcmc"
            else ""
        )
        edges = self.edges().query("probability >= 0.1").dropna(axis=1, how="all")
        table = (
            edges.to_string(index=False, float_format="{:.3g}".format, na_rep="", max_rows=40)
            if len(edges)
            else "No edge has probability 0.1 or more."
        )
        return (
            f"Posterior over graphs of {len(self.names)} variables ({self.method}, {self.score} "
            f"score{chains})\n{table}"
        )

    def _repr_html_(self) -> str:
        from elsewise.views.notebook import posterior_html

        return posterior_html(self)

    def _digraph(self, adjacency: np.ndarray) -> nx.DiGraph:
        graph = nx.DiGraph()
        graph.add_nodes_from(self.names)
        graph.add_edges_from(
            (self._order[cause], self._order[effect]) for cause, effect in np.argwhere(adjacency)
        )
        return graph

    def _to_saved(self) -> Saved:
        description = {
            "type": "GraphPosterior",
            "order": self._order,
            "names": self.names,
            "linear": self._linear,
            "score": self.score,
            "method": self.method,
            "chain_disagreement": self.chain_disagreement,
        }
        arrays = {
            "samples": np.packbits(self._graphs.samples, axis=2),
            "probabilities": self._graphs.probabilities,
            "best": self._graphs.best,
            "weight_draws": self._weights.draws,
            "best_weights": self._weights.best,
        }
        return Saved(description, arrays)

    @classmethod
    def from_saved(cls, saved: Saved) -> "GraphPosterior":
        return cls(*cls._parts(saved))

    @staticmethod
    def _parts(saved: Saved) -> tuple[Any, ...]:
        """The constructor's arguments."""
        about, arrays = saved.description, saved.arrays
        samples = np.unpackbits(arrays["samples"], axis=2, count=len(about["order"])).astype(bool)
        graphs = Graphs(
            samples,
            arrays["probabilities"],
            arrays["best"],
            about["method"],
            about["chain_disagreement"],
        )
        weights = Weights(arrays["weight_draws"], arrays["best_weights"])
        return about["order"], graphs, weights, about["score"], about["linear"], about["names"]
