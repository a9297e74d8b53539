"""Observations, and what experiments did to the hidden variables behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset, checked_mask
from elsewise.data.kinds import Image, Kind, Real, Volume
from elsewise.errors import InputError, check_known, listing

MAX_HIDDEN = 100


@dataclass
class Experiments:
    """The hidden variables are sorted by name, so that their order cannot matter.

    Attributes:
        was_set: (N, d).
        values: (N, d), NaN unless set to a known value.
    """

    x: np.ndarray
    kind: Kind
    names: list[str]
    was_set: np.ndarray
    values: np.ndarray

    @property
    def observation(self) -> str:
        return observation_name(self.kind)

    @classmethod
    def checked(cls, x: Any, intervened: pd.DataFrame, values: Any) -> "Experiments":
        observed = Dataset(arrays={"x": x})
        kind = observed.kind("x")
        if isinstance(kind, Volume):
            raise InputError(
                f"x has shape {observed['x'].shape}, so it holds volumes. Hidden variables are "
                "found from vectors or 2-D images: take one slice a case, or measure features."
            )
        x = kind.encode("x", observed["x"])
        if x.dtype.kind == "f" and np.isnan(x).any():
            raise InputError("x has NaN entries. Leave those rows out.")
        is_frame = isinstance(intervened, pd.DataFrame) and len(intervened) == len(x)
        mask = checked_mask(intervened, intervened.index if is_frame else observed.index)
        names, dimensions = sorted(mask.columns), x[0].size if len(x) else 0
        if not 2 <= len(names) <= MAX_HIDDEN:
            raise InputError(
                f"intervened names {len(names)} hidden variables; there must be 2 to {MAX_HIDDEN}."
            )
        if observation_name(kind) in names:
            raise InputError(
                f"{observation_name(kind)!r} is the observation's name. Rename that hidden "
                "variable."
            )
        if len(x) < 10 * len(names):
            raise InputError(
                f"{len(names)} hidden variables need {10 * len(names)} rows or more; x has "
                f"{len(x)}."
            )
        if dimensions < len(names):
            raise too_few_dimensions(dimensions, names)
        was_set = mask[names].to_numpy()
        return cls(
            x, kind, names, was_set, np.where(was_set, _checked_values(values, mask, names), np.nan)
        )

    def varying(self) -> np.ndarray:
        """The variables with enough known values, not all alike, to give them units."""
        known = [column[~np.isnan(column)] for column in self.values.T]
        return np.array(
            [len(column) >= len(self.names) + 3 and np.ptp(column) > 0 for column in known]
        )

    def conditions(self) -> np.ndarray:
        """For each row, the number of its set of targets."""
        return np.unique(np.packbits(self.was_set, axis=1), axis=0, return_inverse=True)[1].ravel()


def observation_name(kind: Kind) -> str:
    return "image" if isinstance(kind, Image) else "x"


def too_few_dimensions(dimensions: int, names: list[str]) -> InputError:
    return InputError(
        f"x varies in {dimensions} independent dimensions, fewer than the {len(names)} hidden "
        f"variables ({listing(names)}). Add sensors, or name fewer variables."
    )


def _checked_values(values: Any, mask: pd.DataFrame, names: list[str]) -> np.ndarray:
    if values is None:
        return np.full(mask.shape, np.nan)
    if np.shape(values) != mask.shape:
        raise InputError(
            f"values has shape {np.shape(values)}, but intervened has {mask.shape}. Use NaN where "
            "unknown."
        )
    if not isinstance(values, pd.DataFrame):
        values = pd.DataFrame(values, mask.index, mask.columns)
    if (
        not values.index.equals(mask.index)
        and mask.index.is_unique
        and values.index.isin(mask.index).all()
    ):
        raise InputError(
            "values and intervened list their rows in different orders. Align them first."
        )
    values = values.rename(columns=str)
    check_known(names, values.columns, "values, but is in intervened")
    return np.column_stack(
        [Real().encode(name, values[name].where(mask[name].to_numpy())) for name in names]
    )
