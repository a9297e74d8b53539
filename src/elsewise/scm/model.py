"""The queries that every fitted model answers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import torch

from elsewise.data.dataset import Data, Dataset, as_dataset
from elsewise.data.graphs import GraphLike, as_graph
from elsewise.data.kinds import Kind
from elsewise.data.model_file import Saved, write_saved
from elsewise.errors import InputError, check_count, check_known, listing, warn
from elsewise.extras import require
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.base import take
from elsewise.randomness import seeded
from elsewise.scm.cohort import Cohort, observed_world
from elsewise.scm.interventions import Do, Interventions, parse_do
from elsewise.scm.state import ModelState, families_of
from elsewise.scm.worlds import World, at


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
        cohort = Cohort.new(self.state.members, n, seed)
        return self._as_dataset(Dataset, cohort, self._worlds(cohort, actions, index), index)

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
        data = as_dataset(data)
        actions = self._actions(do, data.index)
        cohort = self._cohort(data, 1 if draws is None else draws, seed)
        held = () if paths is None else self._edges_off(paths, do)
        worlds = self._worlds(
            cohort,
            actions,
            data.index,
            [part.under({}) for part in cohort.parts] if held else None,
            held,
        )
        uncertain = self._sources_of_chance(cohort, worlds, actions)
        if draws is None and uncertain:
            warn(
                "This is one draw among many possible answers, because of "
                f"{' and '.join(uncertain)}. "
                "Pass draws= (--draws) to see their spread."
            )
        elif draws is not None and draws > 1 and not uncertain:
            warn(
                "All draws are identical: these rows have one answer in one model. "
                "Fit with ensemble= (--ensemble) to add parameter uncertainty."
            )
        index = data.index if draws is None else _with_draws(data.index, draws)
        result = self._as_dataset(Counterfactuals, cohort, worlds, index)
        assert isinstance(result, Counterfactuals)
        result.effective_sample_size = pd.Series(cohort.effective_sample_size, data.index)
        return result

    @torch.no_grad()
    def abduct(self, data: Data, *, seed: int = 0) -> dict[str, np.ndarray]:
        """Each variable's noise in `mechanisms`: a posterior draw where the row leaves it open."""
        data = as_dataset(data)
        (individuals,) = self._cohort(data, 1, seed).parts
        return {name: individuals.noise(name).numpy() for name in self.state.kinds}

    @torch.no_grad()
    def log_prob(self, data: Data) -> pd.DataFrame:
        """Each variable's log density given its parents, averaged over the model's members.

        It is NaN where an experiment set the value, and where it or a parent is missing.
        """
        data = as_dataset(data)
        seen, columns = self._observed(data), {}
        for name in self.state.kinds:
            users = pd.Series([member[name] for member in self.state.members]).value_counts(
                normalize=True
            )
            terms = [
                _log_prob(mechanism, seen) + np.log(share) for mechanism, share in users.items()
            ]
            columns[name] = torch.stack(terms).logsumexp(0).numpy()
            if caveat := self.state.members[0][name].density_caveat:
                warn(f"The log density of {name!r} is {caveat}.")
        return pd.DataFrame(columns, index=data.index)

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
        from elsewise.views.notebook import model_html

        return None if self._state is None else model_html(self)

    def _to_saved(self) -> Saved:
        return self.state.to_saved(type(self).__name__)

    def _actions(self, do: Do | None, index: pd.Index) -> Interventions:
        return parse_do(do, self.state.kinds, index)

    def _observed(self, data: Dataset) -> World:
        return observed_world(data, self.state.kinds)

    def _cohort(self, data: Dataset, draws: int, seed: int) -> Cohort:
        check_count(draws, "draws")
        if not len(data):
            raise InputError("The data has no rows.")
        return Cohort.observed(self.state.members, self._observed(data), data.index, draws, seed)

    def _edges_off(self, paths: GraphLike, do: Do) -> set[tuple[str, str]]:
        chosen, edges = (
            as_graph(paths),
            {edge for graph in self.state.graphs for edge in graph.edges},
        )
        check_known(chosen, self.state.kinds, "the graph")
        if absent := [" -> ".join(edge) for edge in chosen.edges if edge not in edges]:
            raise InputError(f"paths has {listing(absent)}, which is no edge of the graph.")
        if starts := [name for name in chosen if not chosen.in_degree(name) and name not in do]:
            raise InputError(
                f"paths starts at {listing(starts)}, which do does not set. Write each path from "
                "its start."
            )
        return edges - set(chosen.edges)

    def _worlds(
        self,
        cohort: Cohort,
        actions: Interventions,
        index: pd.Index,
        reference: Sequence[World] | None = None,
        held: Collection[tuple[str, str]] = (),
    ) -> list[World]:
        worlds = [
            part.under(actions, reference[own] if reference else None, held)
            for own, part in enumerate(cohort.parts)
        ]
        self.state.warn_of_extrapolation(cohort, worlds, actions, index)
        return worlds

    def _sources_of_chance(
        self, cohort: Cohort, worlds: Sequence[World], actions: Interventions
    ) -> list[str]:
        part, world = cohort.parts[0], worlds[0]
        drawn = [name for name, rows in world.is_recomputed.items() if part.draws_noise(name, rows)]
        reasons = {
            "missing values": np.isfinite(cohort.effective_sample_size).any(),
            f"noise that the rows do not pin down in {listing(drawn)}": drawn,
            "a distribution in do": any(
                action and action.distribution for action in actions.values()
            ),
            "the model's own uncertainty": len(self.state.members) > 1,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def _as_dataset(
        self, form: type[Dataset], cohort: Cohort, worlds: Sequence[World], index: pd.Index
    ) -> Dataset:
        kinds: Mapping[str, Kind] = self.state.kinds
        values = {
            name: kind.decode(
                cohort.gather([world.values[name] for world in worlds]).contiguous().numpy()
            )
            for name, kind in kinds.items()
        }
        was_set = {
            name: cohort.gather([world.is_set[name] for world in worlds]).numpy() for name in kinds
        }
        return form(
            pd.DataFrame(
                {name: values[name] for name in kinds if not kinds[name].is_array}, index=index
            ),
            arrays={name: values[name] for name in kinds if kinds[name].is_array},
            intervened=pd.DataFrame(was_set, index=index),
            kinds=kinds,
        )


def _log_prob(mechanism: Mechanism, seen: World) -> torch.Tensor:
    name, parents = (
        mechanism.name,
        {parent: seen.values[parent] for parent in mechanism.parent_kinds},
    )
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
