"""`discover`: a posterior over graphs of observed variables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from elsewise.data.dataset import Data, Dataset, as_dataset
from elsewise.diagnostics import AssumptionWarning, DataWarning, OptionWarning, recording, warn
from elsewise.discovery.averaging import Averaged, averaged_posterior
from elsewise.discovery.columns import Columns
from elsewise.discovery.compiling import showing_compilation
from elsewise.discovery.constraints import Constraints, Edges
from elsewise.discovery.contradictions import SURE, warn_of_failed_experiments, warn_of_flips
from elsewise.discovery.design import INTERVENTIONS
from elsewise.discovery.directions import BASES, direction_bases
from elsewise.discovery.genes import chosen_genes
from elsewise.discovery.posterior import Findings, GraphPosterior
from elsewise.discovery.refutation import ExperimentalEvidence
from elsewise.discovery.samplers.sampling import (
    MAX_VARIABLES,
    sample_graphs,
    warn_of_limits,
)
from elsewise.discovery.score_choice import (
    SCORES,
    Choice,
    choose_score,
    score_name,
    takes_targets_as_given,
)
from elsewise.discovery.scores import building
from elsewise.discovery.scores.groups import target_probabilities, with_rates
from elsewise.discovery.scores.scorer import Scorer
from elsewise.discovery.weights import posterior_weights, thresholded
from elsewise.errors import InputError, check_known, listing
from elsewise.randomness import numpy_generator

_MAX_ROUNDS = 4
_LIMITS = {**MAX_VARIABLES, "auto": MAX_VARIABLES["mcmc"], "bcd-nets": 64}


def discover(
    data: Data,
    *,
    method: str = "auto",
    transform: str | None = "auto",
    required: Edges = (),
    forbidden: Edges = (),
    tiers: Sequence[Sequence[str]] | None = None,
    seed: int = 0,
    score: str = "auto",
    equal_variances: bool = False,
    interventions: str = "auto",
    genes: Sequence[str] | None = None,
) -> GraphPosterior:
    """The posterior over causal graphs, assuming no hidden common causes.

    Args:
        data: A DataFrame, or a `Dataset`, which can also say in which rows an experiment set a
            variable, and which experiment or batch each row is from. Images, vectors and rows with
            a missing cell are left out, with a warning.
        method: "exact", "mcmc" or "bcd-nets". "auto" is exact up to 14 variables, MCMC beyond.
        transform: "auto" maps strongly skewed columns to normal ranks; "none" leaves them.
            "bcd-nets" and `equal_variances` need the values themselves, so with them "auto"
            warns of such columns instead.
        required: Edges in every graph, as pairs or as text such as "a -> b".
        forbidden: Edges in no graph, given in the same way.
        tiers: Lists of names, earliest first. No edge runs from a later tier to an earlier one.
        seed: The same seed gives the same posterior.
        score: "linear" (BGe; BDeu for categories) or "nonlinear" (smooth curves, and additive
            noise of any shape; for continuous columns only). "auto" turns nonlinear where
            straight lines clearly fail, and lets noise that is not Gaussian suggest directions.
        equal_variances: Assume that all noises have one variance. That orients edges which
            observation alone cannot, and ties the answer to the units.
        interventions: "hard" cuts a target from its parents, and "soft" keeps them. "auto" weighs
            both, for each target in each condition. For categories, it does so only if the data
            names its conditions, and otherwise means "hard".
        genes: For single cells, the features to take as the variables. Counts are scaled to the
            median library size, and logged.

    Returns:
        A `GraphPosterior`, which has each edge's probability, and graphs to draw and to fit.

    >>> table = patients[["age", "dose", "pressure"]]
    >>> posterior = ew.discover(table, tiers=[["age"], ["dose"], ["pressure"]])
    >>> sorted(posterior.best().edges)
    [('age', 'dose'), ('age', 'pressure'), ('dose', 'pressure')]
    """
    check_known([method], _LIMITS, "the methods")
    check_known([score], SCORES, "the scores")
    check_known([transform or "none"], ("auto", "none"), "the transforms")
    check_known([interventions], INTERVENTIONS, "the interventions")
    if equal_variances not in (True, False, None):
        raise InputError(f"equal_variances must be True or False, not {equal_variances!r}.")
    may_rank = transform == "auto"
    generator = numpy_generator(seed)
    with recording() as diagnostics, showing_compilation():
        data = as_dataset(data) if genes is None else chosen_genes(as_dataset(data), genes)
        names = _scalar_names(data, method)
        constraints = Constraints.parse(sorted(names), required, forbidden, tiers)
        columns = Columns.of(data, names, interventions)
        if (
            interventions != "auto"
            and columns.design.count == 1
            and not columns.design.was_set.any()
        ):
            warn(OptionWarning("interventions has no effect: the data has no experiments."))
        if method == "bcd-nets" or equal_variances:
            _check_plain(
                columns, score, may_rank, method if method == "bcd-nets" else "equal_variances"
            )
            found = _by_plain_lines(columns, constraints, method, equal_variances, seed)
        else:
            choice = choose_score(columns, score, constraints, generator, may_rank=may_rank)
            choice, averaged = _without_refuted_edges(
                choice, score == "auto", constraints, method, generator
            )
            found = _examined(choice, averaged, constraints, generator)
        warn_of_limits(found.graphs, columns.names)
    return GraphPosterior(found, names, tuple(diagnostics))


def _without_refuted_edges(
    choice: Choice,
    may_use_shape: bool,
    constraints: Constraints,
    method: str,
    generator: np.random.Generator,
) -> tuple[Choice, Averaged]:
    """A score explains a hidden cause by edges. Once one is refuted, experiments decide."""
    averaged = averaged_posterior(choice, may_use_shape, constraints, method, generator)
    columns, design = choice.columns, choice.columns.design
    if choice.is_curved or columns.is_category.any() or not design.was_set.any():
        return choice, averaged
    experiments = ExperimentalEvidence(
        np.hstack(columns.blocks(choice.ranked)), design.was_set, design.group
    )
    is_free = ~constraints.required
    likely = (averaged.graphs.probabilities > 0.5) & is_free
    unmoved = experiments.unmoved()

    def confounded(graph: np.ndarray) -> list[list[int]]:
        candidates = np.argwhere(np.triu(unmoved & unmoved.T)).tolist()
        return [pair for pair in candidates if experiments.share_a_cause(pair[0], pair[1], graph)]

    suspects = confounded(averaged.graphs.best)
    refuted = experiments.refuted_edges(likely, averaged.graphs.best)
    if not suspects and not refuted.any():
        return choice, averaged
    # Beside offsets, a weak effect looks like none. Only what is clearly refuted can then go.
    if not experiments.have_offsets:
        refuted |= unmoved
    is_untested = design.was_set.sum(0) == 0
    for first, second in suspects:
        refuted[[first, second], [second, first]] = True
        # What one of them moves cannot be a cause of the other, which it leaves unmoved.
        refuted[~unmoved[first] & is_untested, second] = True
        refuted[~unmoved[second] & is_untested, first] = True
    for _ in range(_MAX_ROUNDS):
        constraints = constraints._replace(allowed=constraints.allowed & ~(refuted & is_free))
        choice = replace(choice, graph=choice.graph & constraints.allowed)
        averaged = averaged_posterior(choice, may_use_shape, constraints, method, generator)
        likely = averaged.graphs.probabilities > 0.5
        if experiments.have_offsets:
            refuted = experiments.refuted_edges(likely, averaged.graphs.best)
        else:
            refuted = experiments.unconfirmed_edges(likely)
        if not (refuted & is_free).any():
            break
    pairs = [[columns.names[node] for node in pair] for pair in confounded(averaged.graphs.best)]
    if pairs:
        shown = listing(map(" <-> ".join, pairs))
        message = (
            f"A hidden cause is likely at {shown}: the two move together, but setting either "
            "leaves the other unmoved. They get no edge. Add the <-> to the graph that you fit."
        )
        warn(AssumptionWarning(message, dict.fromkeys(name for pair in pairs for name in pair)))
    return choice, averaged


def _examined(
    choice: Choice, averaged: Averaged, constraints: Constraints, generator: np.random.Generator
) -> Findings:
    """With the weights, the targets and the bases of directions. It warns of doubtful edges."""
    columns, design, graphs = choice.columns, choice.columns.design, averaged.graphs
    score = building.tempered(choice.score, averaged.power)
    if is_literal := takes_targets_as_given(score, design):
        score = with_rates(score, design)
    changed = target_probabilities(score, design, graphs.samples)
    is_changed = changed > 0.5
    if is_literal and (off_target := ((changed > SURE) & ~design.is_target).any(0)).any():
        names = np.array(columns.names)[off_target]
        message = (
            f"Some experiments also changed {listing(names)}, which they do not name (see "
            ".targets()). That can add edges. To allow for it, name a column of experiments as "
            "condition= (--condition); in a file, it may be the column of targets."
        )
        warn(AssumptionWarning(message, names))
    by_changes = (is_changed.T.astype(float) @ ~is_changed > 0) & (not is_literal)
    bases = direction_bases(
        graphs,
        constraints,
        design.tells_apart(),
        by_changes | by_changes.T,
        "shape" if averaged.uses_shape else "none",
    )
    is_sure = graphs.probabilities > SURE
    warn_of_failed_experiments(choice, graphs.best, is_sure)
    # Where the score fits, only the shape of the noise depends on the scale.
    is_suspect = bases == BASES.index("shape")
    if averaged.misfit:
        is_suspect |= np.isin(bases, [BASES.index("changes"), BASES.index("experiment")])
    warn_of_flips(choice, graphs.best, is_sure & is_suspect, averaged.power)
    return Findings(
        columns.names,
        graphs,
        posterior_weights([choice.score], graphs.samples, graphs.best, choice.units, generator),
        score_name(choice.score),
        [columns.names[node] for node in np.flatnonzero(np.isfinite(choice.units))],
        bases,
        design.by_condition(changed),
        averaged.power,
    )


def _by_plain_lines(
    columns: Columns, constraints: Constraints, method: str, equal_variances: bool, seed: int
) -> Findings:
    """BCD Nets, or equal variances. Both take every experiment as hard and on target."""
    design, generator = columns.design, numpy_generator(seed)
    if method == "bcd-nets":
        # Imported here, so that the other methods never wait for PyTorch.
        from elsewise.baselines.nets import bcd_nets

        if constraints.restricts_anything():
            raise InputError(
                "bcd-nets cannot hold required, forbidden or tiers. Use the default method."
            )
        drawn, units = bcd_nets(columns.values, design.was_set, equal_variances, seed)
        graphs, weights = thresholded(drawn, units, method)
    else:
        score = building.equal_variance_score(columns.values, design.was_set)
        graphs = sample_graphs(Scorer.of(score), constraints, method, generator)
        units = np.ones(len(columns.names))
        weights = posterior_weights([score], graphs.samples, graphs.best, units, generator)
    apart = design.tells_apart()
    otherwise = "variances" if equal_variances else "none"
    bases = direction_bases(graphs, constraints, apart, apart, otherwise)
    targets = design.given.astype(float)
    return Findings(
        columns.names, graphs, weights, "linear", linear=columns.names, bases=bases, targets=targets
    )


def check_size(variables: int, method: str) -> None:
    if variables > _LIMITS[method]:
        remedy = "Use method='mcmc'" if variables <= _LIMITS["mcmc"] else "Choose fewer variables"
        raise InputError(
            f"{variables} variables are too many for method={method!r}, which takes "
            f"{_LIMITS[method]}. {remedy}."
        )


def _scalar_names(data: Dataset, method: str) -> list[str]:
    names = list(data.to_frame())
    if len(names) < 2:
        raise InputError(
            "Discovery needs two or more columns. For variables behind images or vectors, use "
            "discover_latent. For single cells, choose some with genes= (--gene)."
        )
    check_size(len(names), method)
    if arrays := [name for name in data.names if name not in names]:
        warn(
            DataWarning(
                f"Discovery leaves out {listing(arrays)}: it relates single values only.", arrays
            )
        )
    return names


def _check_plain(columns: Columns, score: str, may_rank: bool, option: str) -> None:
    """`option` names a setting that models the values as they are, by straight lines."""
    names = np.array(columns.names)
    if columns.is_category.any() or score == "nonlinear":
        obstacle = listing(names[columns.is_category]) or "score='nonlinear'"
        raise InputError(
            f"{option} is for linear models of numbers, which rules out {obstacle}. Drop one of "
            "the two."
        )
    if columns.design.is_named or columns.design.interventions == "soft":
        obstacle = "a condition" if columns.design.is_named else "interventions='soft'"
        raise InputError(
            f"{option} takes every experiment as hard and on target, which rules out {obstacle}. "
            "Drop one of the two."
        )
    is_skewed, _ = columns.skewed()
    if may_rank and is_skewed.any():
        warn(
            AssumptionWarning(
                f"{listing(names[is_skewed])}: strongly skewed, but {option} cannot use normal "
                "ranks. Transform the values yourself, or pass transform='none' to accept them.",
                names[is_skewed],
            )
        )
