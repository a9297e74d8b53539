"""Which score suits a table, and which of its columns to rank first."""

import numpy as np

from elsewise.diagnostics import AssumptionWarning, DataWarning, warn
from elsewise.discovery.columns import Columns
from elsewise.discovery.constraints import Constraints
from elsewise.discovery.samplers.sampling import local_optima
from elsewise.discovery.samplers.search import search
from elsewise.discovery.scores import building, local
from elsewise.discovery.scores.curvature import strongest_curve, suspected_curve
from elsewise.discovery.scores.local import Score
from elsewise.errors import InputError, listing

SCORES = ("auto", "linear", "nonlinear")
MAX_NONLINEAR_VARIABLES = 30


def score_name(score: Score) -> str:
    names = {local.ADDITIVE: "nonlinear", local.MULTINOMIAL: "categorical"}
    return names.get(score.likelihood, "linear")


def choose_score(
    columns: Columns,
    wanted: str,
    may_rank: bool,
    constraints: Constraints,
    generator: np.random.Generator,
) -> tuple[Score, np.ndarray]:
    """The score, and each column's scale: NaN where a weight would have no units."""
    names = np.array(columns.names)
    obstacle = _obstacle_to_nonlinear(columns)
    if wanted == "nonlinear" and obstacle:
        raise InputError(f"The nonlinear score {obstacle}. Leave some out, or use score='linear'.")
    if columns.is_discrete.all():
        score = building.multinomial_score(columns.level_codes(), columns.was_set)
        return score, np.full(len(names), np.nan)

    ranked = piled_up = np.zeros(len(names), bool)
    if may_rank:
        ranked, piled_up = columns.skewed()
    blocks = columns.blocks(ranked)
    score = building.gaussian_score(blocks, columns.was_set)
    is_nonlinear = wanted == "nonlinear"
    pair = None
    if wanted == "auto":
        pair = _curve_missed_by(score, blocks, columns, constraints, generator)
    if pair and obstacle:
        curved = names[list(pair)]
        warn(
            AssumptionWarning(
                f"{' and '.join(curved)} may not be related by a straight line, so the "
                f"linear score may miss or add edges. The nonlinear score {obstacle}.",
                curved,
            )
        )
    elif pair or is_nonlinear:
        # Curves explain skew that has additive noise around it; ranks would spoil that.
        blocks = columns.blocks(piled_up)
        additive = building.additive_score(np.hstack(blocks), columns.was_set)
        if pair:
            is_nonlinear = _confirms_a_curve(additive, blocks, columns, constraints, generator)
        if is_nonlinear:
            score, ranked = additive, piled_up
    if ranked.any():
        warn(
            DataWarning(
                f"{listing(names[ranked])}: strongly skewed, so mapped to normal ranks. Pass "
                "transform='none' to keep the values.",
                names[ranked],
            )
        )
    lacks_units = is_nonlinear | ranked | columns.is_category
    return score, np.where(lacks_units, np.nan, columns.values.std(0))


def _obstacle_to_nonlinear(columns: Columns) -> str | None:
    if columns.is_discrete.any():
        discrete = np.array(columns.names)[columns.is_discrete]
        return f"needs continuous columns, unlike {listing(discrete)}"
    if len(columns.names) > MAX_NONLINEAR_VARIABLES:
        return f"takes at most {MAX_NONLINEAR_VARIABLES} variables"
    return None


def _curve_missed_by(
    linear: Score,
    blocks: list[np.ndarray],
    columns: Columns,
    constraints: Constraints,
    generator: np.random.Generator,
) -> tuple[int, int] | None:
    graph, _ = search(linear, constraints, constraints.required, generator)
    if not suspected_curve(blocks, columns.was_set, graph, ~columns.is_discrete):
        return None
    # Under a wrong graph, experiments can make a straight line look bent, so search harder.
    graph = local_optima(linear, constraints, generator)[0]
    return suspected_curve(blocks, columns.was_set, graph, ~columns.is_discrete)


def _confirms_a_curve(
    additive: Score,
    blocks: list[np.ndarray],
    columns: Columns,
    constraints: Constraints,
    generator: np.random.Generator,
) -> bool:
    """Whether the additive score's best graph has a curved edge. A line with odd noise has none."""
    graph = local_optima(additive, constraints, generator)[0]
    pair = strongest_curve(blocks, columns.was_set, graph, graph, columns.error)
    if pair is None:
        return False
    curved = [columns.names[node] for node in pair]
    warn(
        AssumptionWarning(
            f"{' and '.join(curved)} are not related by a straight line, so discovery uses "
            "score='nonlinear'. Its directions rest on the noise being additive.",
            curved,
        )
    )
    return True
