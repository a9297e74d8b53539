"""One case, with its noise recovered once, in any world that the page asks for."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Categorical, Kind, Real
from elsewise.scm.engine.batch import Cohort, warn_of_low_sample_size
from elsewise.scm.engine.extrapolation import Extrapolation
from elsewise.scm.engine.interventions import Do, Intervention
from elsewise.scm.engine.worlds import World, is_missing
from elsewise.scm.model import CausalModel


@dataclass
class Snapshot:
    """Codes of each scalar, one a draw; and each array at the scalars' typical values."""

    draws: dict[str, np.ndarray]
    arrays: dict[str, np.ndarray]
    outside: frozenset[str]


def typical(kind: Kind, codes: np.ndarray) -> float:
    """The commonest category, or else a median that is one of the draws."""
    if isinstance(kind, Categorical):
        return float(np.bincount(codes.astype(int)).argmax())
    return float(np.quantile(codes, 0.5, method="lower"))


class Case:
    """Only scalars range over the draws. An array is made once, which keeps sliders quick.

    Attributes:
        inferred: The variables that the case does not give.
    """

    @torch.no_grad()
    def __init__(self, model: CausalModel, row: Dataset, draws: int) -> None:
        self.model, self.index, seen = model, row.index, model._observed(row)
        self.inferred = [name for name in model.kinds if name not in row] + [
            name for name in model.kinds if name in row and is_missing(seen.values[name]).all()
        ]
        self.scalars = {name: kind for name, kind in model.kinds.items() if not kind.is_array}
        cohort = Cohort.observed(model.state.members, seen, self.index, draws, seed=0)
        warn_of_low_sample_size(cohort.effective_sample_size, self.index)
        self._cohort = cohort.leading_to(*self.scalars)
        factual = self._scalar_draws([part.under({}) for part in self._cohort.parts])
        completed = World(seen.values | self._typical(factual), seen.is_set)
        self._single = Cohort.observed(model.state.members, completed, self.index, 1, seed=0)
        self.factual = self.under({})

    @torch.no_grad()
    def under(self, do: Do) -> Snapshot:
        actions = self.model._actions(do, self.index)
        worlds = [part.under(actions) for part in self._cohort.parts]
        doubts = Extrapolation(self.model.state, actions, self.index)
        doubts.note(self._cohort, worlds)
        draws, arrays = self._scalar_draws(worlds), {}
        if len(self.scalars) < len(self.model.kinds):
            pinned = {
                name: Intervention(name, kind, np.asarray(kind.decode(code.numpy())), self.index)
                for name, code in self._typical(draws).items()
                for kind in [self.scalars[name]]
            }
            world = self._single.parts[0].under({**actions, **pinned})
            doubts.note(self._single, [world])
            arrays = {
                name: kind.decode(world.values[name].numpy())[0]
                for name, kind in self.model.kinds.items()
                if kind.is_array
            }
        doubts.warn()
        return Snapshot(draws, arrays, frozenset(doubts.outside))

    def _scalar_draws(self, worlds: list[World]) -> dict[str, np.ndarray]:
        return {
            name: self._cohort.gather([world.values[name] for world in worlds]).numpy()
            for name in self.scalars
        }

    def _typical(self, draws: dict[str, np.ndarray]) -> dict[str, Tensor]:
        return {
            name: torch.tensor([typical(kind, draws[name])], dtype=torch.float64)
            for name, kind in self.scalars.items()
        }


def comparison(kinds: dict[str, Kind], before: Snapshot, after: Snapshot) -> pd.DataFrame:
    """One row a scalar. Ends are those of 90% intervals; `change` pairs the draws."""
    rows = {}
    for name, factual in before.draws.items():
        kind, new = kinds[name], after.draws[name]
        row = _summary(kind, factual, "factual") | _summary(kind, new, "counterfactual")
        if kind.is_numeric and not isinstance(kind, Categorical):
            first, second = (np.asarray(kind.decode(codes), float) for codes in (factual, new))
            row |= _summary(Real(), second - first, "change")
        rows[name] = row | {"changed": float(np.mean(factual != new))}
    return pd.DataFrame(list(rows.values()), pd.Index(rows, name="variable"), dtype=object)


def _summary(kind: Kind, codes: np.ndarray, label: str) -> dict[str, object]:
    middle = typical(kind, codes)
    ends = np.quantile(codes, [0.05, 0.95], method="nearest")
    value, low, high = np.asarray(kind.decode(np.array([middle, *ends]))).tolist()
    if isinstance(kind, Categorical):
        return {label: value, f"{label}_share": float(np.mean(codes == middle))}
    return {label: value, f"{label}_low": low, f"{label}_high": high}
