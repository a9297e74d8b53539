"""From a score to graphs drawn from its posterior."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from elsewise.diagnostics import ApproximationWarning, ConvergenceWarning, warn
from elsewise.discovery.constraints import Constraints
from elsewise.discovery.samplers.exact import exact_posterior
from elsewise.discovery.scores.local import Score, score_table
from elsewise.discovery.samplers.mcmc import ParentSets, run_chain
from elsewise.discovery.samplers.search import (
    MAX_PARENTS,
    best_given_order,
    random_order,
    search,
    toggled_score,
)
from elsewise.errors import InputError
from elsewise.progress import progress_bar

MAX_VARIABLES = {"exact": 18, "mcmc": 200}
_EXACT_BY_DEFAULT = 14
_CHAINS, _SAMPLES_A_CHAIN = 4, 500
_MIN_CANDIDATES, _SPARE_CANDIDATES = 10, 4
_TOLERATED_DISAGREEMENT = 0.25


@dataclass
class Graphs:
    """Draws from a posterior. All matrices are [cause, effect].

    Attributes:
        disagreement: The widest gap between two chains in any edge's probability.
    """

    samples: np.ndarray
    probabilities: np.ndarray
    best: np.ndarray
    method: str
    disagreement: float = 0.0


def sample_graphs(
    score: Score, constraints: Constraints, method: str, generator: np.random.Generator
) -> Graphs:
    variables = len(score.widths)
    if method == "mcmc" or (method == "auto" and variables > _EXACT_BY_DEFAULT):
        return _by_mcmc(score, constraints, generator)
    tables = np.stack(_tables(score, constraints, [np.arange(variables)] * variables))
    probabilities, samples = exact_posterior(tables, 8000 if variables <= 5 else 2000, generator)
    # Rounding must not blur what the user laid down.
    probabilities = np.where(constraints.required, 1.0, probabilities * constraints.allowed)
    totals = tables[np.arange(variables), (samples << np.arange(variables)[:, None]).sum(1)].sum(1)
    return Graphs(
        samples, probabilities, _best(score, constraints, samples, totals, generator), "exact"
    )


def warn_of_limits(graphs: Graphs) -> None:
    if graphs.method == "mcmc" and graphs.best.sum(0).max() >= MAX_PARENTS:
        warn(
            ApproximationWarning(
                f"A variable reached MCMC's limit of {MAX_PARENTS} parents, so some of its edges may "
                "be missing."
            )
        )
    if graphs.disagreement > _TOLERATED_DISAGREEMENT:
        warn(
            ConvergenceWarning(
                "The MCMC chains disagree: one edge's probability differs between them by "
                f"{graphs.disagreement:.2f}. Treat the probabilities as rough, and compare seeds."
            )
        )


def in_parallel(description: str, work: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """Compiled functions release the interpreter, so threads are enough."""
    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        progress_bar(description) as report,
    ):
        jobs = [pool.submit(work, *own) for own in zip(*arguments, strict=True)]
        try:
            for done, job in enumerate(jobs):
                job.result()
                report((done + 1) / len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
        return [job.result() for job in jobs]


def _tables(
    score: Score, constraints: Constraints, candidates: list[np.ndarray]
) -> list[np.ndarray]:
    def table(child: int, own: np.ndarray) -> np.ndarray:
        bits = 1 << np.arange(len(own))
        barred = bits @ ~constraints.allowed[own, child]
        required = bits @ constraints.required[own, child]
        return score_table(score, child, own, int(barred), int(required))

    return in_parallel("Scoring parent sets", table, range(len(candidates)), candidates)


def _best(
    score: Score,
    constraints: Constraints,
    samples: np.ndarray,
    totals: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """The best draw, rid of its chance edges. Rounding keeps ties from hanging on the units."""
    top = samples[np.argmax((totals - totals.max()).round(4))]
    allowed, required, start = (np.ascontiguousarray(matrix.T) for matrix in (*constraints, top))
    parents, _ = best_given_order(score, allowed, required, random_order(top, generator), start)
    return parents.T.copy()


def _by_mcmc(score: Score, constraints: Constraints, generator: np.random.Generator) -> Graphs:
    if constraints.required.sum(0).max() > MAX_PARENTS:
        raise InputError(f"MCMC allows a variable at most {MAX_PARENTS} parents. Require fewer.")
    starts = optima(score, constraints, generator)
    candidates = _candidates(score, constraints, starts)
    sets = ParentSets.of(candidates, _tables(score, constraints, candidates))
    possible = np.zeros_like(starts[0])
    for child, own in enumerate(candidates):
        possible[own, child] = True
    # Pairs joined in the best graph get more turns, because their edges are the ones to reverse.
    pairs = np.concatenate([np.argwhere(possible), *[np.argwhere(starts[0])] * 4, [[0, 1]]])
    count = _SAMPLES_A_CHAIN * (4 if len(possible) <= 8 else 1)

    def chain(start: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        samples, totals = run_chain(
            sets, start & possible, pairs, count * 3 // 2, max(40, len(pairs) // 3), seed
        )
        return samples[-count:], totals[-count:]

    chains = in_parallel("Sampling graphs", chain, starts, generator.integers(2**31, size=_CHAINS))
    # A chain stuck far below another sits on a mode of negligible mass: it starts again there.
    leader = max(chains, key=lambda own: own[1].mean())
    stuck = [own[1].mean() < leader[1].mean() - 5 - leader[1].std() / 2 for own in chains]
    chains = [own for own, is_stuck in zip(chains, stuck, strict=True) if not is_stuck]
    chains += in_parallel(
        "Sampling again",
        chain,
        [leader[0][-1]] * sum(stuck),
        generator.integers(2**31, size=sum(stuck)),
    )
    disagreement = float(np.ptp([samples.mean(0) for samples, _ in chains], axis=0).max())
    samples, totals = (np.concatenate(parts) for parts in zip(*chains, strict=True))
    return Graphs(
        samples,
        samples.mean(0),
        _best(score, constraints, samples, totals, generator),
        "mcmc",
        disagreement,
    )


def optima(
    score: Score, constraints: Constraints, generator: np.random.Generator
) -> list[np.ndarray]:
    """One graph for each chain, best first."""
    optima = in_parallel(
        "Searching", lambda own: _optimum(score, constraints, own), generator.spawn(_CHAINS)
    )
    return [graph for graph, _ in sorted(optima, key=lambda optimum: -round(optimum[1], 4))]


def _optimum(
    score: Score, constraints: Constraints, generator: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Search, then search again from other orders of the result for as long as that helps."""
    best = search(score, constraints, constraints.required, generator)
    for _ in range(10):
        again = search(score, constraints, best[0], generator)
        if again[1] < best[1] + 1:
            break
        best = again
    return best


def _candidates(
    score: Score, constraints: Constraints, starts: list[np.ndarray]
) -> list[np.ndarray]:
    """Neighbours in the graphs found, the best graph's first; then whoever would add most."""
    best, variables = starts[0], range(len(starts[0]))
    gain = np.array(
        [
            [
                toggled_score(score, child, best[:, child].copy(), other)
                if other != child
                else -np.inf
                for child in variables
            ]
            for other in variables
        ]
    )
    gain -= np.median(gain, axis=0, keepdims=True) if len(gain) > 2 else 0
    rank = 4 * best + 2 * best.T + np.any([graph | graph.T for graph in starts], axis=0)
    candidates = []
    for child in variables:
        ranked = np.lexsort((-np.maximum(gain[:, child], gain[child]).round(6), -rank[:, child]))
        wanted = np.clip(
            np.count_nonzero(rank[:, child]) + _SPARE_CANDIDATES, _MIN_CANDIDATES, MAX_PARENTS
        )
        candidates.append(ranked[constraints.allowed[ranked, child]][:wanted])
    return candidates
