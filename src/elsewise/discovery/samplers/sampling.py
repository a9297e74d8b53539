"""From a score to graphs drawn from its posterior."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from elsewise.diagnostics import ApproximationWarning, ConvergenceWarning, warn
from elsewise.discovery.constraints import Constraints
from elsewise.discovery.samplers.exact import exact_posterior
from elsewise.discovery.samplers.mcmc import NEGLIGIBLE, ParentSets, run_chain
from elsewise.discovery.samplers.search import (
    MANY_VARIABLES,
    MAX_PARENTS,
    best_given_order,
    random_order,
    search,
    toggled_scores,
)
from elsewise.discovery.scores.scorer import Scorer, score_table
from elsewise.errors import InputError, listing
from elsewise.progress import progress_bar

MAX_VARIABLES = {"exact": 18, "mcmc": 1000}
_EXACT_BY_DEFAULT = 14
_CHAINS, _SAMPLES_A_CHAIN = 4, 500
_MIN_CANDIDATES, _SPARE_CANDIDATES = 10, 4
_TOLERATED_DISAGREEMENT = 0.25


@dataclass
class Graphs:
    """Draws from a posterior. All matrices are [cause, effect].

    Attributes:
        disagreement: The widest gap between two chains in any edge's probability, counting
            the chains that got stuck and were run again.
        disputed_edge: The cause and the effect of that edge.
    """

    samples: np.ndarray
    probabilities: np.ndarray
    best: np.ndarray
    method: str
    disagreement: float = 0.0
    disputed_edge: tuple[int, ...] = ()


def sample_graphs(
    scorer: Scorer, constraints: Constraints, method: str, generator: np.random.Generator
) -> Graphs:
    variables = len(constraints.allowed)
    if method == "mcmc" or (method == "auto" and variables > _EXACT_BY_DEFAULT):
        return _by_mcmc(scorer, constraints, generator)
    everyone = [np.arange(variables)] * variables
    tables = np.stack(_tables(scorer, constraints, everyone, np.inf))
    probabilities, samples = exact_posterior(tables, 8000 if variables <= 5 else 2000, generator)
    # Rounding must not blur what the user laid down.
    probabilities = np.where(constraints.required, 1.0, probabilities * constraints.allowed)
    parent_masks = (samples << np.arange(variables)[:, None]).sum(1)
    totals = tables[np.arange(variables), parent_masks].sum(1)
    best = _best(scorer, constraints, samples, totals, generator)
    return Graphs(samples, probabilities, best, "exact")


def warn_of_limits(graphs: Graphs, names: Sequence[str]) -> None:
    at_limit = np.array(names)[graphs.best.sum(0) >= MAX_PARENTS].tolist()
    if graphs.method == "mcmc" and at_limit:
        warn(
            ApproximationWarning(
                f"{listing(at_limit)} reached MCMC's limit of {MAX_PARENTS} parents, so some "
                "edges may be missing.",
                at_limit,
            )
        )
    if graphs.disagreement > _TOLERATED_DISAGREEMENT:
        edge = [names[node] for node in graphs.disputed_edge]
        warn(
            ConvergenceWarning(
                f"The MCMC chains disagree: the probability of {' -> '.join(edge)} differs "
                f"between them by {graphs.disagreement:.2f}. Treat the probabilities as rough, "
                "and compare seeds.",
                edge,
            )
        )


def in_parallel(description: str, work: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    """Compiled functions release the interpreter, so threads are enough."""
    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        progress_bar(description) as report,
    ):
        jobs = [pool.submit(work, *given) for given in zip(*arguments, strict=True)]
        try:
            for done, job in enumerate(jobs):
                job.result()
                report((done + 1) / len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
        return [job.result() for job in jobs]


def _tables(
    scorer: Scorer, constraints: Constraints, candidates: list[np.ndarray], reach: float
) -> list[np.ndarray]:
    def table(child: int, parents: np.ndarray) -> np.ndarray:
        bits = 1 << np.arange(len(parents))
        barred = bits @ ~constraints.allowed[parents, child]
        required = bits @ constraints.required[parents, child]
        return score_table(scorer, child, parents, int(barred), int(required), reach)

    return in_parallel("Scoring parent sets", table, range(len(candidates)), candidates)


def _best(
    scorer: Scorer,
    constraints: Constraints,
    samples: np.ndarray,
    totals: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """The best draw, rid of its chance edges. Rounding keeps ties from hanging on the units."""
    top = samples[np.argmax((totals - totals.max()).round(4))]
    allowed, required = constraints.by_effect()
    start = np.ascontiguousarray(top.T)
    parents, _ = best_given_order(scorer, allowed, required, random_order(top, generator), start)
    return parents.T.copy()


def _by_mcmc(scorer: Scorer, constraints: Constraints, generator: np.random.Generator) -> Graphs:
    if constraints.required.sum(0).max() > MAX_PARENTS:
        raise InputError(f"MCMC allows a variable at most {MAX_PARENTS} parents. Require fewer.")
    starts = local_optima(scorer, constraints, generator)
    candidates = _candidates(scorer, constraints, starts)
    sets = ParentSets.of(candidates, _tables(scorer, constraints, candidates, NEGLIGIBLE))
    possible = np.zeros_like(starts[0])
    for child, parents in enumerate(candidates):
        possible[parents, child] = True
    # Pairs joined in the best graph get more turns, because their edges are the ones to reverse.
    pairs = np.concatenate([np.argwhere(possible), *[np.argwhere(starts[0])] * 4, [[0, 1]]])
    count = _SAMPLES_A_CHAIN * (4 if len(possible) <= 8 else 1)
    burn_in, thinning = count // 2, max(40, len(pairs) // 3)

    def sample(start: np.ndarray, stream: np.random.Generator) -> np.ndarray:
        return run_chain(sets, start, pairs, burn_in + count, thinning, stream)[burn_in:]

    first_places = [sets.places_in(start) for start in starts]
    chains = in_parallel("Sampling graphs", sample, first_places, generator.spawn(_CHAINS))
    # A chain stuck far below another sits on a mode of negligible mass: it starts again there.
    totals = np.array([sets.scores[chain].sum(1) for chain in chains])
    leader = int(np.argmax((totals.mean(1) - totals.mean()).round(4)))
    lowest = totals[leader].mean() - 5 - totals[leader].std() / 2
    kept = [chain for chain, total in zip(chains, totals, strict=True) if total.mean() >= lowest]
    streams = generator.spawn(_CHAINS - len(kept))
    again = in_parallel("Sampling again", sample, [chains[leader][-1]] * len(streams), streams)

    # The stuck chains count here: they show that there are modes between which no chain moves.
    gaps = np.ptp([sets.graphs_at(chain).mean(0) for chain in chains + again], axis=0)
    disputed_edge = divmod(int(gaps.argmax()), len(gaps))
    places = np.concatenate(kept + again)
    samples = sets.graphs_at(places)
    best = _best(scorer, constraints, samples, sets.scores[places].sum(1), generator)
    return Graphs(samples, samples.mean(0), best, "mcmc", float(gaps.max()), disputed_edge)


def local_optima(
    scorer: Scorer, constraints: Constraints, generator: np.random.Generator
) -> list[np.ndarray]:
    """One graph for each chain, best first."""
    found = in_parallel(
        "Searching", partial(_optimum, scorer, constraints), generator.spawn(_CHAINS)
    )
    top = max(total for _, total in found)
    return [graph for graph, _ in sorted(found, key=lambda optimum: round(top - optimum[1], 4))]


def _optimum(
    scorer: Scorer, constraints: Constraints, generator: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Search, then search again from other orders of the result for as long as that helps."""
    best = search(scorer, constraints, constraints.required, generator)
    for _ in range(10 if len(best[0]) <= MANY_VARIABLES else 2):
        again = search(scorer, constraints, best[0], generator)
        if again[1] < best[1] + 1:
            break
        best = again
    return best


def _candidates(
    scorer: Scorer, constraints: Constraints, starts: list[np.ndarray]
) -> list[np.ndarray]:
    """Neighbours in the graphs found, the best graph's first; then whoever would add most."""
    best, variables = starts[0], range(len(starts[0]))
    gain = np.column_stack(
        [toggled_scores(scorer, child, np.flatnonzero(best[:, child])) for child in variables]
    )
    if len(gain) > 2:
        gain -= np.median(gain, axis=0, keepdims=True)
    # Parents in the best graph come first, then its children, then neighbours in the others.
    rank = 4 * best + 2 * best.T + np.any([graph | graph.T for graph in starts], axis=0)
    candidates = []
    for child in variables:
        ranked = np.lexsort((-np.maximum(gain[:, child], gain[child]).round(6), -rank[:, child]))
        wanted = np.clip(
            np.count_nonzero(rank[:, child]) + _SPARE_CANDIDATES, _MIN_CANDIDATES, MAX_PARENTS
        )
        candidates.append(np.sort(ranked[constraints.allowed[ranked, child]][:wanted]))
    return candidates
