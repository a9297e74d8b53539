"""`discover`: a posterior over graphs of observed variables."""

from collections.abc import Sequence

import numpy as np

from elsewise.data.dataset import Data, Dataset, as_dataset
from elsewise.diagnostics import AssumptionWarning, DataWarning, recording, warn
from elsewise.discovery.columns import Columns
from elsewise.discovery.constraints import Constraints, Edges
from elsewise.discovery.posterior import GraphPosterior
from elsewise.discovery.samplers.sampling import MAX_VARIABLES, sample_graphs, warn_of_limits
from elsewise.discovery.score_choice import SCORES, choose_score, score_name
from elsewise.discovery.scores.building import equal_variance_score
from elsewise.discovery.weights import posterior_weights
from elsewise.errors import InputError, check_known, listing
from elsewise.randomness import numpy_generator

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
) -> GraphPosterior:
    """The posterior over causal graphs, assuming no hidden common causes.

    Args:
        data: A DataFrame, or a `Dataset`, which can also say in which rows an experiment set a
            variable. Images, vectors and rows with a missing cell are left out, with a warning.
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
            straight lines clearly fail.
        equal_variances: Assume that all noises have one variance. That orients edges which
            observation alone cannot, and ties the answer to the units.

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
    if equal_variances not in (True, False, None):
        raise InputError(f"equal_variances must be True or False, not {equal_variances!r}.")
    may_rank = transform == "auto"
    generator = numpy_generator(seed)
    with recording() as diagnostics:
        data = as_dataset(data)
        names = _scalar_names(data, method)
        constraints = Constraints.parse(sorted(names), required, forbidden, tiers)
        columns = Columns.of(data, names)
        if method == "bcd-nets":
            # Imported here, so that the other methods never wait for PyTorch.
            from elsewise.discovery.bcd.nets import bcd_nets

            if constraints.restricts_anything():
                raise InputError(
                    "bcd-nets cannot hold required, forbidden or tiers. Use the default method."
                )
            _check_linear(columns, score, may_rank, "bcd-nets")
            graphs, weights = bcd_nets(columns.values, columns.was_set, equal_variances, seed)
            score_used, linear = "linear", columns.names
        else:
            if equal_variances:
                _check_linear(columns, score, may_rank, "equal_variances")
                chosen = equal_variance_score(columns.values, columns.was_set)
                units = np.ones(len(names))
            else:
                chosen, units = choose_score(columns, score, may_rank, constraints, generator)
            graphs = sample_graphs(chosen, constraints, method, generator)
            warn_of_limits(graphs, columns.names)
            weights = posterior_weights([chosen], graphs.samples, graphs.best, units, generator)
            score_used = score_name(chosen)
            linear = [columns.names[node] for node in np.flatnonzero(np.isfinite(units))]
    return GraphPosterior(
        columns.names, graphs, weights, score_used, linear, names, tuple(diagnostics)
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
            "discover_latent."
        )
    check_size(len(names), method)
    if arrays := [name for name in data.names if name not in names]:
        warn(
            DataWarning(
                f"Discovery leaves out {listing(arrays)}: it relates single values only.", arrays
            )
        )
    return names


def _check_linear(columns: Columns, score: str, may_rank: bool, option: str) -> None:
    """`option` names a setting that models the values as they are, by straight lines."""
    names = np.array(columns.names)
    if columns.is_category.any() or score == "nonlinear":
        obstacle = listing(names[columns.is_category]) or "score='nonlinear'"
        raise InputError(
            f"{option} is for linear models of numbers, which rules out {obstacle}. Drop one of "
            "the two."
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
