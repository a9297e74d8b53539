"""Checks on recovered noise, which in a right model follows its prior whatever else is known."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import torch
from scipy import linalg, special, stats

from elsewise.checks.findings import (
    FIT,
    FLAGGED,
    INDEPENDENCE,
    INVARIANCE,
    PASSED,
    UNTESTED,
    Finding,
)
from elsewise.data.kinds import Categorical
from elsewise.errors import listing
from elsewise.mechanisms.base import drawing_from
from elsewise.scm.engine.query import Query
from elsewise.scm.engine.worlds import World
from elsewise.scm.model import CausalModel

MIN_ROWS = 30
_LARGEST_GAP, _LARGEST_DEPENDENCE = 0.08, 0.15
_FALSE_ALARMS = 0.01
_PREDICTIVE_DRAWS = 60


@dataclass
class Noises:
    """For each scalar variable, its noise (rows, k) and the rows where that could be recovered."""

    model: CausalModel
    seen: World
    noise: dict[str, np.ndarray]
    usable: dict[str, np.ndarray]
    generator: torch.Generator

    @classmethod
    def of(
        cls, model: CausalModel, query: Query, seen: World, generator: torch.Generator
    ) -> "Noises":
        scalars = [name for name, kind in model.kinds.items() if not kind.is_array]
        parts: dict[str, list[torch.Tensor]] = {name: [] for name in scalars}
        for batch in query.batches():
            for name in scalars:
                parts[name].append(batch.individuals[0].noise[name].reshape(len(batch.rows), -1))
        noise = {name: torch.cat(parts[name]).numpy() for name in scalars}
        mechanisms = model.mechanisms
        usable = {
            name: seen.usable(name, mechanisms[name].parent_kinds).numpy() for name in scalars
        }
        return cls(model, seen, noise, usable, generator)

    @cached_property
    def _rows_used(self) -> dict[str, int]:
        return self.model.rows_used.to_dict()

    def new(self, name: str, count: int) -> torch.Tensor:
        """Draws from the prior."""
        return drawing_from(self.generator, self.model.state.members[0][name].sample_noise, count)

    def effective_rows(self, name: str, rows: int) -> float:
        """A mechanism fitted on few rows misses a little even if it is of the right kind."""
        trained = self._rows_used[name]
        return rows * trained / (rows + trained) if trained else rows


def fit_findings(noises: Noises) -> Iterator[Finding]:
    for name, rows in noises.usable.items():
        if rows.sum() < MIN_ROWS:
            yield Finding(
                FIT,
                name,
                UNTESTED,
                np.nan,
                _LARGEST_GAP,
                f"It needs {MIN_ROWS} usable rows, and has {rows.sum()}.",
            )
            continue
        prior = noises.new(name, 20_000).reshape(20_000, -1).numpy()
        gap = float(
            np.max(stats.ks_2samp(noises.noise[name][rows], prior, method="asymp").statistic)
        )
        effective = noises.effective_rows(name, rows.sum())
        chance = special.kolmogorov(gap * effective**0.5) * len(noises.usable)
        message = _predictive_summary(noises, name, torch.tensor(rows))
        if is_flagged := gap > _LARGEST_GAP and chance < _FALSE_ALARMS:
            message += " Its values are not distributed as the model expects."
        yield Finding(FIT, name, FLAGGED if is_flagged else PASSED, gap, _LARGEST_GAP, message)


def independence_findings(noises: Noises) -> Iterator[Finding]:
    model, graph = noises.model, noises.model.graph
    features = {name: _features(noise) for name, noise in noises.noise.items()}
    tests = len(features) ** 2
    for name in features:
        parents = [parent for parent in graph.pred[name] if parent in features]
        results = {}
        for parent in parents:
            codes = noises.seen.values[parent].nan_to_num().numpy()
            columns = (
                _indicators(codes)
                if isinstance(model.kinds[parent], Categorical)
                else _features(codes[:, None])
            )
            results[parent] = _dependence(
                noises, name, features[name], columns, noises.usable[name], tests
            )
        if results:
            worst = max(
                results, key=lambda parent: (results[parent][1] == FLAGGED, results[parent][0])
            )
            problem = (
                f"Its noise depends on {worst!r}: the mechanism misses part of that parent's "
                "effect."
            )
            yield _finding(INDEPENDENCE, f"{name} and its parents", *results[worst], problem)
    pairs = {
        (first, second): _dependence(
            noises,
            second,
            features[first],
            features[second],
            noises.usable[first] & noises.usable[second],
            tests,
        )
        for first, second in combinations(features, 2)
    }
    flagged = [pair for pair, (_, verdict) in pairs.items() if verdict == FLAGGED]
    for first, second in sorted(flagged, key=lambda pair: -pairs[pair][0]):
        cause = (
            "a missing edge or a hidden common cause"
            if not graph.has_edge(first, second)
            else "a mechanism of the wrong form, or a missing edge from further up"
        )
        way = (
            f" (such as {first} -> {second})"
            if not graph.has_edge(first, second) and nx.has_path(graph, first, second)
            else ""
        )
        yield _finding(
            INDEPENDENCE,
            f"{first} and {second}",
            *pairs[first, second],
            f"Their noises are related, which suggests {cause}{way}.",
        )
    if passed := [strength for strength, verdict in pairs.values() if verdict == PASSED]:
        pair = "pairs" if len(passed) > 1 else "pair"
        subject = f"{len(passed)} other {pair}" if flagged else f"{len(passed)} {pair}"
        yield _finding(INDEPENDENCE, f"{subject} of noises", max(passed), PASSED, "")


def invariance_findings(noises: Noises) -> Iterator[Finding]:
    targets = pd.DataFrame({name: rows.numpy() for name, rows in noises.seen.is_set.items()})
    for name, rows in noises.usable.items():
        others = targets.columns[targets[rows].any()]
        if others.size:
            columns, was_set = _features(noises.noise[name]), targets[others].to_numpy(float)
            strength, verdict = _dependence(
                noises, name, columns, was_set, rows, len(noises.usable)
            )
            shifts = pd.Series(
                [
                    np.linalg.norm(columns[rows & (column > 0)].mean(0) - columns[rows].mean(0))
                    for column in was_set.T
                ],
                others,
            )
            problem = (
                "Its mechanism differs between conditions, most where "
                f"{listing([shifts.idxmax()])} is set: that experiment may hit it too."
            )
            yield _finding(INVARIANCE, name, strength, verdict, problem)


def _finding(check: str, subject: str, strength: float, verdict: str, problem: str) -> Finding:
    messages = {
        FLAGGED: problem,
        PASSED: "No dependence beyond chance or the limit.",
        UNTESTED: "Too few usable rows.",
    }
    return Finding(check, subject, verdict, strength, _LARGEST_DEPENDENCE, messages[verdict])


def _predictive_summary(noises: Noises, name: str, usable: torch.Tensor) -> str:
    mechanism = noises.model.mechanisms[name]
    rows = usable.nonzero()[: 200 if mechanism.is_heavy else 2000, 0]
    value = noises.seen.values[name][rows]
    parents = {parent: noises.seen.values[parent][rows] for parent in mechanism.parent_kinds}
    log_prob = drawing_from(noises.generator, mechanism.log_prob, value, parents)
    summary = f"Mean log density {log_prob.mean():.3g}."
    if not parents:
        return summary
    if mechanism.kind.has_labels:
        chances = torch.stack(
            [
                mechanism.log_prob(torch.full_like(value, code), parents)
                for code in range(len(mechanism.kind.labels))
            ]
        )
        right = (chances.argmax(0) == value).double().mean()
        commonest = value.long().bincount().max() / len(value)
        return summary + (
            f" Its parents predict it in {right:.0%} of rows; its commonest value has "
            f"{commonest:.0%}."
        )
    draws = torch.stack(
        [mechanism.generate(noises.new(name, len(rows)), parents) for _ in range(_PREDICTIVE_DRAWS)]
    )
    explained = 1 - ((value - draws.mean(0)) ** 2 - draws.var(0) / len(draws)).mean() / value.var()
    return summary + f" Its parents explain {explained:.0%} of its variance."


def _features(values: np.ndarray) -> np.ndarray:
    """Polynomials of the ranks, so that a change of spread or shape shows as well as a trend."""
    ranks = 2 * stats.rankdata(values, axis=0) / (len(values) + 1) - 1
    powers = np.polynomial.legendre.legvander(ranks, 3 if values.shape[1] <= 3 else 1)
    return powers[..., 1:].reshape(len(values), -1)


def _indicators(codes: np.ndarray) -> np.ndarray:
    return (codes[:, None] == np.unique(codes)).astype(float)


def _dependence(
    noises: Noises, name: str, first: np.ndarray, second: np.ndarray, rows: np.ndarray, tests: int
) -> tuple[float, str]:
    """The largest canonical correlation, and a verdict that allows for the number of `tests`.

    For independent sides of p and q columns, n Σρ² over the canonical correlations ρ is about χ²
    with pq degrees of freedom (Pillai's trace).
    """
    if rows.sum() < MIN_ROWS:
        return np.nan, UNTESTED
    left, right = (linalg.orth(side[rows] - side[rows].mean(0), 1e-8) for side in (first, second))
    if not left.size or not right.size:
        return np.nan, UNTESTED
    correlations = linalg.svdvals(left.T @ right)
    chance = stats.chi2.sf(
        noises.effective_rows(name, rows.sum()) * np.sum(correlations**2),
        left.shape[1] * right.shape[1],
    )
    strongest = float(correlations[0])
    is_flagged = strongest > _LARGEST_DEPENDENCE and chance * tests < _FALSE_ALARMS
    return strongest, FLAGGED if is_flagged else PASSED
