"""An SCM over the latent variables, with the observation as a child of them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from elsewise.data.cases import Cases
from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Counts, missing_rows
from elsewise.diagnostics import IdentificationWarning, warn
from elsewise.errors import InputError
from elsewise.io.model_file import Saved
from elsewise.latent.unmixing.encoder import Encoder
from elsewise.latent.unmixing.experiments import observation_name
from elsewise.scm.engine.interventions import Do, Interventions
from elsewise.scm.model import CausalModel
from elsewise.scm.saving import state_from_saved
from elsewise.scm.schema import Schema
from elsewise.scm.state import ModelState
from elsewise.training.devices import without_autocast


class LatentVariables:
    """How to encode the latent variables, and which of them may be set."""

    def __init__(
        self, names: Sequence[str], encoder: Encoder, identified: np.ndarray, has_units: np.ndarray
    ) -> None:
        self.names, self.encoder = list(names), encoder
        self.identified = pd.Series(identified, self.names)
        self.has_units = pd.Series(has_units, self.names)
        self.observation = observation_name(encoder.kind)

    @without_autocast
    def encode(self, x: Any, batch: pd.Series | None = None) -> pd.DataFrame:
        kind = self.encoder.kind
        if not (sparse.issparse(x) and isinstance(kind, Counts) and x.shape[1:] == kind.shape):
            x = kind.encode(self.observation, x)
        return pd.DataFrame(self.encoder(x, batch), columns=self.names)

    def check(self, do: Do) -> None:
        for name in self.names:
            if name not in do:
                continue
            if not self.identified[name]:
                raise InputError(
                    f"{name!r} is not identified, so setting it has no known meaning. The "
                    "posterior's .variables() says why, and what would help."
                )
            if not self.has_units[name] and do[name] is not None:
                warn(
                    IdentificationWarning(
                        f"{name!r} has no known units or sign: do is read on the standardised "
                        "scale of .encode(). Set it to varying known values to give it units.",
                        [name],
                    )
                )

    def to_saved(self) -> Saved:
        saved = self.encoder.to_saved()
        saved.description |= {
            "names": self.names,
            "identified": self.identified.tolist(),
            "has_units": self.has_units.tolist(),
        }
        return saved

    @classmethod
    def from_saved(cls, saved: Saved, device: torch.device) -> "LatentVariables":
        about = saved.description
        return cls(
            about["names"],
            Encoder.from_saved(saved, device),
            np.array(about["identified"]),
            np.array(about["has_units"]),
        )


@dataclass(kw_only=True)
class _LatentSchema(Schema):
    latent: LatentVariables

    def encode(self, data: Dataset) -> Cases:
        cases = super().encode(data)
        if (x := cases.codes.get(self.latent.observation)) is None:
            return cases
        estimates = self.latent.encode(x, data.condition)
        estimates[missing_rows(x)] = np.nan
        for name in estimates.columns.intersection(list(self.kinds)):
            given = cases.codes.get(name, np.nan)
            cases.codes[name] = np.where(np.isnan(given), estimates[name], given)
        return cases

    def interventions(self, do: Do | None, cases: Cases) -> Interventions:
        self.latent.check(do if isinstance(do, Mapping) else {})
        return super().interventions(do, cases)


class LatentModel(CausalModel):
    """Wherever a row has its observation, latent values that are not given are encoded from it."""

    def __init__(self, state: ModelState, latent: LatentVariables) -> None:
        super().__init__(state)
        self._latent = latent

    def can_set(self, name: str) -> bool:
        return super().can_set(name) and bool(self._latent.identified.get(name, True))

    @property
    def _schema(self) -> Schema:
        return _LatentSchema(**vars(super()._schema), latent=self._latent)

    def _to_saved(self) -> Saved:
        saved = super()._to_saved()
        saved.add_part("hidden", self._latent.to_saved())
        return saved

    @classmethod
    def _from_saved(cls, saved: Saved, device: torch.device) -> "LatentModel":
        latent = LatentVariables.from_saved(saved.part("hidden"), device)
        return cls(state_from_saved(saved, {}, device), latent)
