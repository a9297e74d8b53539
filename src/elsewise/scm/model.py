"""The queries that every fitted model answers."""

from collections.abc import Callable, Collection
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import torch

from elsewise.data.dataset import Data, Dataset, as_dataset
from elsewise.data.kinds import Kind
from elsewise.data.large_arrays import allocate
from elsewise.diagnostics import ApproximationWarning, UncertaintyWarning, warn
from elsewise.errors import InputError, check_count, check_known, listing
from elsewise.extras import require
from elsewise.io.graphs import GraphLike, as_graph
from elsewise.io.model_file import Saved, write_saved
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.base import take
from elsewise.randomness import seeded
from elsewise.scm.engine.batch import Cohort, observed_world, warn_of_low_sample_size
from elsewise.scm.engine.extrapolation import Extrapolation
from elsewise.scm.engine.interventions import Do, Interventions, parse_do
from elsewise.scm.engine.query import Collector, Pieces, row_ranges
from elsewise.scm.engine.worlds import World, at
from elsewise.scm.state import ModelState, families_of


class Counterfactuals(Dataset):
    """A Dataset with, for each input row, the effective sample size behind its missing values.

    The size is infinite where nothing had to be inferred.
    """

    effective_sample_size: pd.Series


class CausalModel:
    """One or several sets of equations over the same variables, equally weighted."""

    def __init__(self, state: ModelState | None = None) -> None:
        self._state = state

    @property
    def state(self) -> ModelState:
        if self._state is None:
            raise InputError("The model is not fitted. Call .fit(data) first.")
        return self._state

    @property
    def graph(self) -> nx.DiGraph:
        """A copy of the graph; of an average over graphs, the best one."""
        return self.state.graphs[0].copy()

    @property
    def kinds(self) -> dict[str, Kind]:
        return dict(self.state.kinds)

    @property
    def mechanisms(self) -> dict[str, Mechanism]:
        """The fitted mechanisms of `graph`."""
        return dict(self.state.members[0])

    @property
    def rows_used(self) -> pd.Series:
        """How many rows each mechanism of `graph` was fitted on, held-out ones included."""
        used = {
            family.name: self.state.fitted[family].rows_used for family in families_of(self.graph)
        }
        return pd.Series(used, name="rows_used")

    @torch.no_grad()
    def sample(self, n: int, *, do: Do | None = None, seed: int = 0) -> Dataset:
        """`n` new individuals, under `do` if given."""
        check_count(n, "n")
        index = pd.RangeIndex(n)
        actions = self._actions(do, index)
        pieces = Pieces(
            row_ranges(self.kinds, n), lambda rows: Cohort.new(self.state.members, rows, seed)
        )
        results, doubts = Collector(self.kinds, n), Extrapolation(self.state, actions, index)
        for cohort, worlds in pieces.under(actions, ()):
            results.add(cohort, worlds)
            doubts.note(cohort, worlds)
        doubts.warn()
        return results.as_dataset(Dataset, index)

    @torch.no_grad()
    def counterfactual(
        self,
        data: Data,
        do: Do,
        *,
        draws: int | None = None,
        seed: int = 0,
        paths: GraphLike | None = None,
    ) -> Counterfactuals:
        """The same individuals, had `do` been done.

        Args:
            data: A NaN cell or an absent column is inferred from the rest of its row.
            do: Name to a constant, one value a row, a function of the values that the variable
                would otherwise take, a distribution, or None to undo an experiment's setting.
            draws: Gives this many consecutive rows for each input row, indexed (row, draw).
            paths: Only these edges carry the change; the others carry the factual values.
        """
        data = checked_cases(self, data)
        actions = self._actions(do, data.index)
        pieces = self._pieces(data, 1 if draws is None else draws, seed)
        held = () if paths is None else self._edges_off(paths, do)
        index = data.index if draws is None else _with_draws(data.index, draws)
        results = Collector(self.kinds, len(index))
        doubts, sizes, drawn = Extrapolation(self.state, actions, data.index), [], set()
        for cohort, worlds in pieces.under(actions, held):
            results.add(cohort, worlds)
            doubts.note(cohort, worlds)
            sizes.append(cohort.effective_sample_size)
            recomputed = worlds[0].is_recomputed.items()
            drawn |= {name for name, rows in recomputed if cohort.parts[0].draws_noise(name, rows)}
        result = results.as_dataset(Counterfactuals, index)
        result.effective_sample_size = pd.Series(np.concatenate(sizes), data.index)
        warn_of_low_sample_size(result.effective_sample_size.to_numpy(), data.index)
        doubts.warn()
        uncertain = self._sources_of_chance(result, drawn, actions)
        if draws is None and uncertain:
            warn(
                UncertaintyWarning(
                    "This is one draw among many possible answers, because of "
                    f"{' and '.join(uncertain)}. Pass draws= (--draws) to see their spread."
                )
            )
        elif draws is not None and draws > 1 and not uncertain:
            warn(
                UncertaintyWarning(
                    "All draws are identical: these rows have one answer in one model. "
                    "Fit with ensemble= (--ensemble) to add parameter uncertainty."
                )
            )
        return result

    @torch.no_grad()
    def abduct(self, data: Data, *, seed: int = 0) -> dict[str, np.ndarray]:
        """Each variable's noise in `mechanisms`: a posterior draw where the row leaves it open."""
        data = checked_cases(self, data)
        pieces, noises, sizes = self._pieces(data, 1, seed), {}, []
        for rows in pieces.ranges:
            cohort = pieces.cohort_of(rows)
            sizes.append(cohort.effective_sample_size)
            for name in self.kinds:
                noise = cohort.parts[0].noise(name).numpy()
                if name not in noises:
                    noises[name] = allocate((len(data), *noise.shape[1:]), noise.dtype)
                noises[name][rows.start : rows.stop] = noise
        warn_of_low_sample_size(np.concatenate(sizes), data.index)
        return noises

    @torch.no_grad()
    def log_prob(self, data: Data) -> pd.DataFrame:
        """Each variable's log density given its parents, averaged over the model's members.

        It is NaN where an experiment set the value, and where it or a parent is missing.
        """
        data = checked_cases(self, data)
        pieces = [
            self._log_probs(self._observed(_rows_of(data, rows)))
            for rows in self._row_ranges(data, 1)
        ]
        for name, mechanism in self.mechanisms.items():
            if mechanism.density_caveat:
                warn(
                    ApproximationWarning(
                        f"The log density of {name!r} is {mechanism.density_caveat}.", [name]
                    )
                )
        return pd.DataFrame(torch.cat(pieces).numpy(), data.index, list(self.kinds))

    def can_set(self, name: str) -> bool:
        """Whether `do` may name this variable."""
        return name in self.state.kinds

    def to_pyro(self) -> Callable[..., dict[str, torch.Tensor]]:
        """`mechanisms` as a Pyro program `model(rows=None)`, with one sample site a variable.

        ChiRho's `do`, `condition` and `MultiWorldCounterfactual` work on it. A label is
        represented by its position in `kinds[name].labels`.
        """
        require("pyro", "peers")
        from elsewise.scm.pyro_model import pyro_model

        return pyro_model(self.mechanisms)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which `elsewise.load` opens."""
        write_saved(path, self._to_saved())

    def __repr__(self) -> str:
        lines = [
            f"  {name}: {mechanism.kind}, by {type(mechanism).__name__}"
            + (f" from {', '.join(mechanism.parent_kinds)}" if mechanism.parent_kinds else "")
            + (f", {rows:,} rows" if (rows := self.rows_used[name]) else "")
            for name, mechanism in self.mechanisms.items()
        ]
        members = len(self.state.members)
        return "\n".join(
            [type(self).__name__ + (f" of {members} members" if members > 1 else ""), *lines]
        )

    def _repr_html_(self) -> str | None:
        from elsewise.views.models import model_html

        if self._state is None:
            return None
        rows = [
            (name, mechanism.kind, type(mechanism).__name__, ", ".join(mechanism.parent_kinds))
            for name, mechanism in self.mechanisms.items()
        ]
        table = pd.DataFrame(rows, columns=["variable", "kind", "mechanism", "parents"])
        table["rows"] = self.rows_used.to_numpy()
        return model_html(repr(self).partition("\n")[0], self.graph, table)

    def _to_saved(self) -> Saved:
        return self.state.to_saved(type(self).__name__)

    def _actions(self, do: Do | None, index: pd.Index) -> Interventions:
        return parse_do(do, self.state.kinds, index)

    def _with_readings(self, data: Dataset) -> Dataset:
        """With any values that the model reads directly off others."""
        return data

    def _observed(self, data: Dataset) -> World:
        return observed_world(self._with_readings(data), self.state.kinds)

    def _row_ranges(self, data: Dataset, draws: int) -> list[range]:
        check_count(draws, "draws")
        ranges = row_ranges(self.kinds, len(data), draws)
        # Bad input in a late piece must not wait for the work on the early ones.
        for name in self.kinds.keys() & data.names if len(ranges) > 1 else ():
            self.kinds[name].encode(name, data[name])
        return ranges

    def _pieces(self, data: Dataset, draws: int, seed: int) -> Pieces:
        def cohort_of(rows: range) -> Cohort:
            own = _rows_of(data, rows)
            seen, members = self._observed(own), self.state.members
            return Cohort.observed(members, seen, own.index, draws, seed, rows.start)

        return Pieces(self._row_ranges(data, draws), cohort_of)

    def _log_probs(self, seen: World) -> torch.Tensor:
        columns = []
        for name in self.kinds:
            users = pd.Series([member[name] for member in self.state.members])
            shares = users.value_counts(normalize=True).items()
            terms = [_log_prob(mechanism, seen) + np.log(share) for mechanism, share in shares]
            columns.append(torch.stack(terms).logsumexp(0))
        return torch.stack(columns, 1)

    def _edges_off(self, paths: GraphLike, do: Do) -> set[tuple[str, str]]:
        chosen = as_graph(paths)
        edges = {edge for graph in self.state.graphs for edge in graph.edges}
        check_known(chosen, self.state.kinds, "the graph")
        if absent := [" -> ".join(edge) for edge in chosen.edges if edge not in edges]:
            raise InputError(f"paths has {listing(absent)}, which is no edge of the graph.")
        if starts := [name for name in chosen if not chosen.in_degree(name) and name not in do]:
            raise InputError(
                f"paths starts at {listing(starts)}, which do does not set. Write each path from "
                "its start."
            )
        return edges - set(chosen.edges)

    def _sources_of_chance(
        self, result: Counterfactuals, drawn: Collection[str], actions: Interventions
    ) -> list[str]:
        reasons = {
            "missing values": np.isfinite(result.effective_sample_size).any(),
            f"noise that the rows do not pin down in {listing(sorted(drawn))}": drawn,
            "a distribution in do": any(
                action and action.distribution for action in actions.values()
            ),
            "the model's own uncertainty": len(self.state.members) > 1,
        }
        return [reason for reason, holds in reasons.items() if holds]


def checked_cases(model: object, data: Data) -> Dataset:
    """For a function that takes a model and the rows to ask it about."""
    if not isinstance(model, CausalModel):
        raise InputError(
            f"Expected a fitted model, not {type(model).__name__}. From a posterior, call "
            ".fit(data)."
        )
    if not len(cases := as_dataset(data)):
        raise InputError("The data has no rows.")
    return cases


def _rows_of(data: Dataset, rows: range) -> Dataset:
    return data if len(rows) == len(data) else data[rows.start : rows.stop]


def _log_prob(mechanism: Mechanism, seen: World) -> torch.Tensor:
    name = mechanism.name
    parents = {parent: seen.values[parent] for parent in mechanism.parent_kinds}
    usable = seen.usable(name, parents)
    result = torch.full(usable.shape, torch.nan, dtype=torch.float64)
    if usable.any():
        with seeded(0, "log_prob", name):
            result[usable] = mechanism.log_prob(
                seen.values[name][at(usable)], take(parents, at(usable))
            )
    return result


def _with_draws(index: pd.Index, draws: int) -> pd.MultiIndex:
    rows = index.repeat(draws)
    levels = [rows.get_level_values(level) for level in range(index.nlevels)]
    names = ["row" if name is None and index.nlevels == 1 else name for name in index.names]
    return pd.MultiIndex.from_arrays(
        [*levels, np.tile(np.arange(draws), len(index))], names=[*names, "draw"]
    )
