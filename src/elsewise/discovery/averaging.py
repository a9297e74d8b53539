"""A posterior that allows for its score being wrong.

If the residuals show no fault, it is the score's own posterior. Otherwise it is made less sure in
two ways. The rows count for fewer, as in the coarsened posterior of Miller and Dunson (2019): a
model that is off by δ nats a row cannot judge an edge that gains a small share of δ. And directions
are averaged over analyses that rest on different assumptions, so that a sure one needs all of them.
"""

from dataclasses import dataclass, replace

import numpy as np

from elsewise.discovery.constraints import Constraints
from elsewise.discovery.design import ExperimentalDesign
from elsewise.discovery.samplers.reversal import reoriented
from elsewise.discovery.samplers.sampling import Graphs, sample_graphs
from elsewise.discovery.score_choice import Choice, build_score, obstacle_to_nonlinear
from elsewise.discovery.scores import building, local
from elsewise.discovery.scores.groups import states_in_graph
from elsewise.discovery.scores.local import Score
from elsewise.discovery.scores.scorer import Scorer
from elsewise.stats.moments import centred

# The most misfit that the rows may add up to. An edge costs about 5 nats, so it must gain a
# thirtieth of the misfit. docs/benchmarks.md has the data sets on which this was set.
_MAX_MISFIT_NATS = 150.0
# On real pairs the noise's shape gives the right direction about two times in three. Believing it
# half of the time makes that three in four at most.
_TRUST_IN_SHAPE = 0.5
# With fewer rows, the residuals cannot show a misfit that is large enough to turn an edge round.
_ROWS_TO_CHECK_SHAPE = 400
_LEAST_DOUBT, _IDEAL_SHARE, _BLIND_SHARE = 0.1, 0.25, 0.25
_CLIMB = 1e9


@dataclass
class Averaged:
    """The graphs, and how the score was doubted.

    Attributes:
        misfit: In nats a row, or zero if the residuals show none.
        power: What each row counted for.
        uses_shape: Whether curves or the shape of the noise had a say in directions.
    """

    graphs: Graphs
    misfit: float = 0.0
    power: float = 1.0
    uses_shape: bool = False


def averaged_posterior(
    choice: Choice,
    may_use_shape: bool,
    constraints: Constraints,
    method: str,
    generator: np.random.Generator,
) -> Averaged:
    """`may_use_shape` lets the nonlinear score orient the edges of a linear one."""
    columns, design = choice.columns, choice.columns.design
    may_reverse = constraints.allowed.T & ~constraints.required & ~design.tells_apart()
    if choice.misfit and not choice.is_improved:
        # Under a wrong graph, experiments can make a right model look wrong.
        choice = choice.improved(constraints, generator)
    shape: Score | None = None
    if choice.is_curved:
        shape = choice.score
    elif may_use_shape and _has_telling_noise(choice):
        shape = build_score(local.ADDITIVE, columns, choice.ranked & columns.skewed()[1])
        shape = building.for_a_quick_search(shape)
        # Noise that is not Gaussian depends on the parents wherever an edge is reversed.
        graph = reoriented(choice.graph[None], may_reverse, Scorer.of(shape), _CLIMB, generator)
        choice = replace(choice, graph=graph[0])

    rows = len(columns.values)
    power = _MAX_MISFIT_NATS / max(rows * choice.misfit, _MAX_MISFIT_NATS)
    analyses = [(1.0, choice.score)]
    if choice.misfit and choice.score.has_conditions and not choice.is_curved:
        analyses = _readings_of_the_conditions(choice)
    elif choice.misfit and choice.is_curved:
        # Wrong curves add other edges than wrong lines do.
        lines = build_score(local.GAUSSIAN, columns, ~columns.is_discrete)
        analyses = [(0.5, choice.score), (0.5, lines)]
    parts = []
    for share, score in analyses:
        scorer = Scorer.of(building.tempered(score, power))
        parts.append((share, sample_graphs(scorer, constraints, method, generator)))
    graphs = _mixture(parts, generator)

    if shape is not None and not choice.is_curved:
        scorer = Scorer.of(shape)
        graphs = _partly_reoriented(graphs, _TRUST_IN_SHAPE, may_reverse, scorer, power, generator)
        graphs.best = reoriented(graphs.best[None], may_reverse, scorer, _CLIMB, generator)[0]
    elif shape is not None and (choice.misfit or rows < _ROWS_TO_CHECK_SHAPE):
        graphs = _partly_reoriented(
            graphs, 1 - _TRUST_IN_SHAPE, may_reverse, scorer, power=0, generator=generator
        )
    return Averaged(graphs, choice.misfit, power, shape is not None)


def _has_telling_noise(choice: Choice) -> bool:
    if choice.columns.design.count > 1 or obstacle_to_nonlinear(choice.columns):
        return False
    return bool(choice.misfit) or not choice.regressions.has_gaussian_noise(choice.graph)


def _readings_of_the_conditions(choice: Choice) -> list[tuple[float, Score]]:
    """The score, and three other analyses; with the share that each gets.

    The score finds directions from what stays the same between conditions, so it is believed as
    far as variances and slopes do stay the same. The second only centres each condition. The third
    takes the experiments as ideal, and so keeps the edges that show only between conditions. The
    fourth ignores the targets, as experiments that change so much else may also have missed them.
    """
    design, blocks = choice.columns.design, choice.regressions.blocks
    may_change = ~design.is_target.T & ~design.is_reference & (design.rows_for > 0)
    differs = states_in_graph(choice.score, choice.graph)[:, :, local.RESCALED :].sum(2)
    doubt = float(np.clip(differs[may_change].sum() / max(may_change.sum(), 1), _LEAST_DOUBT, 0.9))
    is_cut = design.left_out | (design.was_set & (design.interventions != "soft"))
    as_given = ExperimentalDesign.pooled(is_cut)
    deviations = [centred(block, design.group) for block in blocks]
    within = building.gaussian_score(deviations, as_given)
    if not is_cut.any():
        return [(1 - doubt, choice.score), (doubt, within)]
    ideal = building.gaussian_score(blocks, as_given)
    return [
        (1 - doubt, choice.score),
        (doubt * (1 - _IDEAL_SHARE - _BLIND_SHARE), within),
        (doubt * _IDEAL_SHARE, ideal),
        (
            doubt * _BLIND_SHARE,
            building.gaussian_score(deviations, ExperimentalDesign.pooled(design.left_out)),
        ),
    ]


def _mixture(parts: list[tuple[float, Graphs]], generator: np.random.Generator) -> Graphs:
    """Its best graph is that of the largest part, and its chains are the worst of any."""
    if len(parts) == 1:
        return parts[0][1]
    samples = []
    for share, graphs in parts:
        count = len(graphs.samples)
        samples.append(graphs.samples[generator.permutation(count)[: round(share * count)]])
    probabilities = np.average(
        [graphs.probabilities for _, graphs in parts], 0, [share for share, _ in parts]
    )
    return replace(
        max((graphs for _, graphs in parts), key=lambda graphs: graphs.disagreement),
        samples=np.concatenate(samples),
        probabilities=probabilities,
        best=max(parts, key=lambda part: part[0])[1].best,
    )


def _partly_reoriented(
    graphs: Graphs,
    share: float,
    may_reverse: np.ndarray,
    scorer: Scorer,
    power: float,
    generator: np.random.Generator,
) -> Graphs:
    chosen = generator.permutation(len(graphs.samples))[: round(share * len(graphs.samples))]
    samples = graphs.samples.copy()
    samples[chosen] = reoriented(samples[chosen], may_reverse, scorer, float(power), generator)
    # Each pair keeps its probability of being joined, which may be exact.
    shares, joined = samples.mean(0), graphs.probabilities + graphs.probabilities.T
    seen = shares + shares.T
    probabilities = np.where(seen > 0, joined * shares / (seen + 1e-300), graphs.probabilities)
    return replace(graphs, samples=samples, probabilities=probabilities.clip(0, 1))
