"""`discover`: a posterior over graphs of observed variables."""

from collections.abc import Sequence

import numpy as np

from elsewise.data.dataset import Data, as_dataset
from elsewise.diagnostics import AssumptionWarning, DataWarning, warn
from elsewise.discovery.scores import building, local
from elsewise.discovery.columns import Columns
from elsewise.discovery.constraints import Constraints, Edges
from elsewise.discovery.scores.curvature import strongest_curve, suspected_curve
from elsewise.discovery.scores.local import Score
from elsewise.discovery.posterior import GraphPosterior
from elsewise.discovery.samplers.sampling import MAX_VARIABLES, optima, sample_graphs, warn_of_limits
from elsewise.discovery.samplers.search import search
from elsewise.discovery.weights import posterior_weights
from elsewise.errors import InputError, check_known, listing
from elsewise.randomness import numpy_generator

_LIMITS = {**MAX_VARIABLES, "auto": MAX_VARIABLES["mcmc"], "bcd-nets": 64}
_MAX_NONLINEAR_VARIABLES = 30
SCORES = ("auto", "linear", "nonlinear")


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
        method: "exact", "mcmc" or "bcd-nets". "auto" is exact up to 14 variables, MCMC beyond.
        transform: "auto" maps strongly skewed columns to normal ranks; "none" leaves them.
        required: Edges in every graph, as pairs or as text such as "a -> b".
        forbidden: Edges in none.
        tiers: Lists of names, earliest first. No edge runs from a later tier to an earlier one.
        score: "linear" (BGe; BDeu for categories) or "nonlinear" (smooth curves, and additive
            noise of any shape). "auto" turns nonlinear where straight lines clearly fail.
        equal_variances: Assume that all noises have one variance. That orients edges which
            observation alone cannot, and ties the answer to the units.
    """
    check_known([method], _LIMITS, "the methods")
    check_known([score], SCORES, "the scores")
    check_known([transform or "none"], ("auto", "none"), "the transforms")
    data = as_dataset(data)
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
    constraints = Constraints.parse(sorted(names), required, forbidden, tiers)
    columns, generator = Columns.of(data, names), numpy_generator(seed)
    if method == "bcd-nets" or equal_variances:
        _check_linear(columns, score, "bcd-nets" if method == "bcd-nets" else "equal_variances")
    if method == "bcd-nets":
        from elsewise.discovery.bcd.nets import bcd_nets

        if constraints.required.any() or constraints.allowed.sum() < len(names) * (len(names) - 1):
            raise InputError(
                "bcd-nets cannot hold required, forbidden or tiers. Use the default method."
            )
        graphs, weights = bcd_nets(columns.values, columns.was_set, equal_variances, seed)
        return GraphPosterior(columns.names, graphs, weights, "linear", columns.names, names)
    if equal_variances:
        chosen = building.equal_variance_score(columns.values, columns.was_set)
        units = np.ones(len(names))
    else:
        chosen, units = choose_score(columns, score, transform == "auto", constraints, generator)
    graphs = sample_graphs(chosen, constraints, method, generator)
    warn_of_limits(graphs)
    weights = posterior_weights([chosen], graphs.samples, graphs.best, units, generator)
    linear = [name for name, unit in zip(columns.names, units, strict=True) if np.isfinite(unit)]
    return GraphPosterior(columns.names, graphs, weights, score_name(chosen), linear, names)


def check_size(variables: int, method: str) -> None:
    if variables > _LIMITS[method]:
        remedy = "Use method='mcmc'" if variables <= _LIMITS["mcmc"] else "Choose fewer variables"
        raise InputError(
            f"{variables} variables are too many for method={method!r}, which takes "
            f"{_LIMITS[method]}. {remedy}."
        )


def score_name(score: Score) -> str:
    return {local.ADDITIVE: "nonlinear", local.MULTINOMIAL: "categorical"}.get(
        score.family, "linear"
    )


def choose_score(
    columns: Columns,
    wanted: str,
    may_rank: bool,
    constraints: Constraints,
    generator: np.random.Generator,
) -> tuple[Score, np.ndarray]:
    """The score, and each column's scale: NaN where a weight would have no units."""
    names, no_units = np.array(columns.names), np.full(len(columns.names), np.nan)
    if columns.is_discrete.all():
        return building.multinomial_score(columns.level_codes(), columns.was_set), no_units
    obstacle = None
    if columns.is_discrete.any():
        obstacle = f"needs continuous columns, unlike {listing(names[columns.is_discrete])}"
    elif len(names) > _MAX_NONLINEAR_VARIABLES:
        obstacle = f"takes at most {_MAX_NONLINEAR_VARIABLES} variables"
    if wanted == "nonlinear" and obstacle:
        raise InputError(f"The nonlinear score {obstacle}. Leave some out, or use score='linear'.")
    skewed, piled_up = (found & may_rank for found in columns.skewed())
    blocks = columns.blocks(skewed)
    score = building.gaussian_score(blocks, columns.was_set)
    is_nonlinear = wanted == "nonlinear"
    pair = None
    if wanted == "auto":
        graph, _ = search(score, constraints, constraints.required, generator)
        pair = suspected_curve(blocks, columns.was_set, graph, ~columns.is_discrete)
    if pair:
        # Under a wrong graph, experiments can make a straight line look bent.
        graph = optima(score, constraints, generator)[0]
        pair = suspected_curve(blocks, columns.was_set, graph, ~columns.is_discrete)
    if pair and obstacle:
        warn(
            AssumptionWarning(
                f"{' and '.join(names[list(pair)])} may not be related by a straight line, so the "
                f"linear score may miss or add edges. The nonlinear score {obstacle}.",
                names[list(pair)],
            )
        )
    elif pair or is_nonlinear:
        # Curves explain skew that has additive noise around it; ranks would spoil that.
        plain = columns.blocks(piled_up)
        bent = building.additive_score(np.hstack(plain), columns.was_set)
        if pair and (pair := _confirmed_curve(bent, plain, columns, constraints, generator)):
            is_nonlinear = True
            warn(
                AssumptionWarning(
                    f"{' and '.join(names[list(pair)])} are not related by a straight line, so "
                    "discovery uses score='nonlinear'. Its directions rest on the noise being "
                    "additive.",
                    names[list(pair)],
                )
            )
        if is_nonlinear:
            score, skewed = bent, piled_up
    if skewed.any():
        warn(
            DataWarning(
                f"{listing(names[skewed])}: strongly skewed, so mapped to normal ranks. Pass "
                "transform='none' to keep the values.",
                names[skewed],
            )
        )
    return score, np.where(
        is_nonlinear | skewed | columns.is_category, np.nan, columns.values.std(0)
    )


def _confirmed_curve(
    score: Score,
    blocks: list[np.ndarray],
    columns: Columns,
    constraints: Constraints,
    generator: np.random.Generator,
) -> tuple[int, int] | None:
    """A curved edge of the nonlinear score's own graph. A line with odd noise has none."""
    graph = optima(score, constraints, generator)[0]
    return strongest_curve(blocks, columns.was_set, graph, graph, columns.error)


def _check_linear(columns: Columns, score: str, option: str) -> None:
    if columns.is_category.any() or score == "nonlinear":
        obstacle = listing(np.array(columns.names)[columns.is_category]) or "score='nonlinear'"
        raise InputError(
            f"{option} is for linear models of numbers, which rules out {obstacle}. Drop one of "
            "the two."
        )
