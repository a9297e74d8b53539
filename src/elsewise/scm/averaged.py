"""A model averaged over graphs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import networkx as nx

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Real
from elsewise.graphs.order import causal_order
from elsewise.mechanisms import LinearGaussian, Mechanism
from elsewise.scm.fitting import Family, FitOptions, checked_choices, fit_families, frozen_kinds
from elsewise.scm.model import CausalModel
from elsewise.scm.state import ModelState, families_of

_MAX_REPLICATES, _MAX_LINEAR_REPLICATES = 16, 50


class AveragedModel(CausalModel):
    """Each draw uses one of several graphs, with one bootstrap replicate of its mechanisms."""

    @classmethod
    def fitted(
        cls,
        graphs: Sequence[nx.DiGraph],
        data: Dataset,
        mechanisms: Mapping[str, Mechanism],
        linear: Collection[str],
        options: FitOptions,
    ) -> Self:
        """`graphs` starts with the best. `linear` names the variables related by straight lines."""
        chosen = checked_choices(mechanisms, graphs[0])
        kinds = frozen_kinds(data, causal_order(graphs[0]), chosen)

        def plan(family: Family, uses: int) -> tuple[Mechanism | None, int]:
            is_straight = all(name in linear or kinds[name].has_labels for name in family.parents)
            if (
                family.name not in chosen
                and family.name in linear
                and isinstance(kinds[family.name], Real)
                and is_straight
            ):
                return LinearGaussian(), min(uses + 1, _MAX_LINEAR_REPLICATES)
            replicates = 1 if kinds[family.name].is_array else min(uses + 1, _MAX_REPLICATES)
            return chosen.get(family.name), replicates

        uses = Counter(family for graph in graphs for family in families_of(graph))
        plans = {family: plan(family, count) for family, count in uses.items()}
        fitted = fit_families(data, kinds, plans, options)
        return cls(ModelState.fitted_on(data, kinds, list(graphs), fitted))
