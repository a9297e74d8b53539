"""Experiments and batches in a model.

The condition becomes a cause of each variable that differs between conditions, given its parents.
So the engine needs to know nothing of conditions, and `do` can name one like any other cause.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch

from elsewise.data.cases import Cases
from elsewise.data.kinds import Kind
from elsewise.errors import InputError, listing
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.scalar.basis import plain_basis, smooth_basis
from elsewise.randomness import random_subset
from elsewise.scm.engine.interventions import DrawnFrom, Interventions, sole_code
from elsewise.stats.least_squares import f_test, residuals, with_intercept

# A needless cause costs a little precision, and a missed one biases, so this is lenient.
_SIGNIFICANCE = 0.01
_MAX_ROWS, _QUANTILES = 20_000, 33


@dataclass
class Conditions:
    """What the experiments of a fit did.

    Attributes:
        name: Of the column, which is a root of the model's graphs.
        hard: (label, variable, quantiles of its codes) where a condition cut a target from its
            parents.
        soft: (label, variable) where a named target still followed its parents. Its mechanism
            learns the change, so those cells do not count as set.
    """

    name: str
    hard: list[tuple[Any, str, list[float]]] = field(default_factory=list)
    soft: list[tuple[Any, str]] = field(default_factory=list)

    def was_set(self, listed: Mapping[str, np.ndarray], labels: Any) -> dict[str, np.ndarray]:
        """The cells that count as set, of those `listed` as targets in rows with these `labels`."""
        was_set, labels = dict(listed), pd.Series(labels)
        for label, name in self.soft:
            if name in was_set:
                was_set[name] = was_set[name] & (labels != label).to_numpy()
        # Its own mechanism then keeps to the conditions that new individuals can be drawn in.
        is_hard = labels.isin([label for label, _, _ in self.hard]).to_numpy()
        return was_set | {self.name: is_hard & ~is_hard.all()}

    def with_experiments(
        self, actions: Interventions, kinds: Mapping[str, Kind], index: pd.Index
    ) -> Interventions:
        """A case that moves to another condition leaves its own experiment for that one's."""
        action = actions.get(self.name)
        if action is None or not self.hard:
            return actions
        if (code := sole_code(action)) is None:
            raise InputError(
                f"Some conditions of {self.name!r} set {listing({own for _, own, _ in self.hard})}"
                ", so do must give it one label for all rows."
            )
        wanted = kinds[self.name].labels[code]
        released: Interventions = dict.fromkeys(name for _, name, _ in self.hard)
        applied = {
            name: DrawnFrom(name, kinds[name], codes, index)
            for label, name, codes in self.hard
            if label == wanted
        }
        return {**released, **applied, **actions}


def with_conditions(
    cases: Cases, condition: str, graphs: Sequence[nx.DiGraph], chosen: Mapping[str, Mechanism]
) -> tuple[Sequence[nx.DiGraph], Conditions]:
    """The graphs with the column `condition` as a cause of what differs by it, and what it set."""
    conditions, codes = Conditions(condition), cases.codes[condition].astype(np.int64)
    labels = cases.kinds[condition].labels
    for name in graphs[0]:
        rows = _FamilyRows(cases, name, list(graphs[0].pred[name]), codes)
        for code in pd.unique(codes):
            label = labels[code]
            if rows.was_set[codes == code].all() and not rows.kind.is_array:
                if rows.follows_parents(codes == code):
                    conditions.soft.append((label, name))
                else:
                    conditions.hard.append((label, name, rows.quantiles(codes == code)))
    cases = replace(
        cases, was_set=conditions.was_set(cases.was_set, np.array(labels, object)[codes])
    )
    differs: dict[tuple[str, frozenset[str]], bool] = {}
    extended = {graph: graph.copy() for graph in graphs}
    for graph, twin in extended.items():
        twin.add_node(conditions.name)
        for name in graph:
            if name in chosen and chosen[name].is_written_down:
                continue
            if (key := (name, frozenset(graph.pred[name]))) not in differs:
                differs[key] = _FamilyRows(cases, name, sorted(key[1]), codes).differs()
            if differs[key]:
                twin.add_edge(conditions.name, name)
    return [extended[graph] for graph in graphs], conditions


class _FamilyRows:
    def __init__(self, cases: Cases, name: str, parents: list[str], condition: np.ndarray) -> None:
        self.name, self.kind, self.condition = name, cases.kinds[name], torch.tensor(condition)
        self.was_set = cases.is_set(name)
        self.kinds = {one: cases.kinds[one] for one in parents if not cases.kinds[one].is_array}
        self.codes = {
            one: torch.tensor(cases.codes[one])
            for one in (name, *self.kinds)
            if not cases.kinds[one].is_array
        }

    def quantiles(self, rows: np.ndarray) -> list[float]:
        """Of a quantity they are interpolated, so that none is a training value."""
        method: Any = "linear" if self.kind.is_continuous else "nearest"
        places = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        return np.nanquantile(self.codes[self.name][rows], places, method=method).tolist()

    def follows_parents(self, rows: np.ndarray) -> bool:
        y, parents, _ = self._complete(rows)
        x = plain_basis(self.kinds, parents, len(y))
        return _explains(y.new_ones(len(y), 1), x, y, _SIGNIFICANCE / 10)

    def differs(self) -> bool:
        """In its mean, its slopes or its spread. Scans and photographs nearly always do."""
        if self.kind.is_array:
            return True
        y, parents, condition = self._complete(~self.was_set)
        if len(condition.unique()) < 2:
            return False
        usual = with_intercept(smooth_basis(self.kinds, parents, len(y)))
        groups = torch.nn.functional.one_hot(condition).double()
        left, _ = residuals(usual, y)
        tests = [(groups, y), (groups, left.abs())]
        lines = plain_basis(self.kinds, parents, len(y))
        if 10 * groups.shape[1] * lines.shape[1] < min(len(y), 3000):
            tests.append(((groups[:, :, None] * lines[:, None]).flatten(1), y))
        return any(_explains(usual, x, target, _SIGNIFICANCE / 3) for x, target in tests)

    def _complete(
        self, rows: np.ndarray
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor]:
        has_gap = torch.stack(list(self.codes.values())).isnan().any(0)
        kept = (torch.tensor(rows) & ~has_gap).nonzero()[:, 0]
        kept = kept[random_subset(len(kept), _MAX_ROWS)]
        codes = {name: column[kept] for name, column in self.codes.items()}
        y = plain_basis({self.name: self.kind}, codes, len(kept))
        return y, codes, self.condition[kept]


def _explains(given: torch.Tensor, x: torch.Tensor, y: torch.Tensor, significance: float) -> bool:
    """Whether `x` adds to `given` in any column of `y`, by an F test."""
    return bool(f_test(given, x, y).p_value.min() * y.shape[1] < significance)
