"""A model averaged over graphs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import networkx as nx

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind, Real
from elsewise.mechanisms import LinearGaussian, Mechanism
from elsewise.scm.fitting import FitOptions, Plan, checked_choices, fit_model
from elsewise.scm.model import CausalModel
from elsewise.scm.state import Family, families_of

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
        uses = Counter(family for graph in graphs for family in families_of(graph))

        def plan(family: Family, kinds: Mapping[str, Kind]) -> Plan:
            name, kind, wanted = family.name, kinds[family.name], uses[family] + 1
            is_straight = all(
                parent in linear or kinds[parent].has_labels for parent in family.parents
            )
            if name not in chosen and name in linear and isinstance(kind, Real) and is_straight:
                return Plan(LinearGaussian(), min(wanted, _MAX_LINEAR_REPLICATES))
            return Plan(chosen.get(name), 1 if kind.is_array else min(wanted, _MAX_REPLICATES))

        return cls(fit_model(data, graphs, chosen, plan, options))
