"""What latent discovery returns."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.discovery.posterior import GraphPosterior
from elsewise.io.model_file import Saved
from elsewise.latent.model import Hidden, LatentModel
from elsewise.scm.engine.interventions import Do


class LatentPosterior(GraphPosterior):
    """A posterior over graphs of hidden variables, which can also read and change them in x.

    Attributes:
        mixing: "linear" or "neural".
        identified: Whether the experiments single each variable out.
        has_units: Whether its scale and sign are known. If not, `encode` standardises it.
        recovery: The estimated correlation between each variable and its reading.
    """

    def __init__(
        self,
        *parts: Any,
        hidden: Hidden,
        quality: np.ndarray,
        make_model: Callable[[], LatentModel],
    ) -> None:
        super().__init__(*parts)
        self._hidden, self._make_model = hidden, make_model
        self.mixing = "linear" if hidden.reader.network is None else "neural"
        self.identified = hidden.identified[self.names]
        self.has_units = hidden.has_units[self.names]
        self.recovery = pd.Series(quality, self._order)[self.names]

    @cached_property
    def model(self) -> LatentModel:
        """An SCM averaged over graphs, in which the observation is called "image" or "x".

        It is fitted when first needed, unless discovery was given images and a time limit.
        """
        model = self._make_model()
        del self._make_model  # It holds the training data.
        return model

    def encode(self, x: Any) -> pd.DataFrame:
        """Each observation's hidden variables. An unidentified one's column is arbitrary."""
        return self._hidden.encode(np.asarray(x))[self.names].set_axis(self._observed(x).index)

    def counterfactual(self, x: Any, do: Do) -> np.ndarray:
        """The same observations had `do` been done, by the best graph; all else is kept."""
        best = LatentModel(
            replace(self.model.state, graphs=self.model.state.graphs[:1]), self._hidden
        )
        return best.counterfactual(self._observed(x), do)[self._hidden.observation]

    def suggest(self) -> pd.Series:
        """As for observed variables, but an unidentified variable comes first, at infinity."""
        return (
            super()
            .suggest()
            .where(self.identified, np.inf)
            .sort_values(ascending=False, kind="stable")
        )

    def variables(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"identified": self.identified, "has_units": self.has_units, "recovery": self.recovery}
        )

    def __repr__(self) -> str:
        table = self.variables().to_string(float_format="{:.3f}".format, na_rep="")
        return f"{super().__repr__()}\nHidden behind {self.mixing} mixing:\n{table}"

    def _repr_html_(self) -> str:
        from elsewise.views.posteriors import hidden_variables_html

        return super()._repr_html_() + hidden_variables_html(self.mixing, self.variables())

    def _observed(self, x: Any) -> Dataset:
        frame = x[[]] if isinstance(x, pd.DataFrame) else None
        return Dataset(frame, arrays={self._hidden.observation: x})

    def _to_saved(self) -> Saved:
        saved = super()._to_saved()
        saved.description["type"] = "LatentPosterior"
        saved.arrays["recovery"] = self.recovery[self._order].to_numpy()
        saved.add_part("model", self.model._to_saved())
        return saved

    @classmethod
    def from_saved(cls, saved: Saved) -> "LatentPosterior":
        model = LatentModel.from_saved(saved.part("model"))
        return cls(
            *cls._parts(saved),
            hidden=model.hidden,
            quality=saved.arrays["recovery"],
            make_model=lambda: model,
        )
