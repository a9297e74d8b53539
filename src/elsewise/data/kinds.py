"""What values a variable can take, and how they map to numbers."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.large_arrays import row_slices
from elsewise.errors import InputError, listing


@dataclass(frozen=True, init=False)
class Ordinal:
    """Declares a variable's labels in order: `kinds={"grade": Ordinal(["low", "high"])}`."""

    labels: tuple[Any, ...]

    def __init__(self, labels: Iterable[Any]) -> None:
        plain = plain_labels(labels)
        if isinstance(labels, str) or not plain or len(set(plain)) < len(plain):
            raise InputError(f"Ordinal needs a list of distinct labels, not {labels!r}.")
        object.__setattr__(self, "labels", plain)


def plain_labels(labels: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)


@dataclass(frozen=True)
class Kind:
    """A variable's schema. A scalar's code is a float64: its value, or its label's position."""

    name: str
    low: float = -math.inf
    high: float = math.inf
    labels: tuple[Any, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float64"

    @property
    def is_array(self) -> bool:
        return self.name in ("vector", "image")

    @property
    def has_labels(self) -> bool:
        return self.name in ("categorical", "ordinal")

    @property
    def is_continuous(self) -> bool:
        return self.name in ("real", "positive", "bounded")

    @property
    def is_numeric(self) -> bool:
        """Whether sums and differences of the values mean something."""
        return not self.is_array and not any(isinstance(label, str) for label in self.labels)

    def __str__(self) -> str:
        if self.has_labels:
            return f"{self.name} ({listing(self.labels, 6)})"
        if self.is_array:
            return f"{self.name} {'×'.join(map(str, self.shape))} {self.dtype}"
        return f"bounded [{self.low:g}, {self.high:g}]" if self.name == "bounded" else self.name

    def encode(self, variable: str, values: Any) -> np.ndarray:
        """Checked codes, NaN where missing. Vectors and images are their own codes."""
        if self.is_array:
            return self._checked_array(variable, np.asarray(values))
        column = pd.Series(values)
        if self.has_labels:
            return self._label_positions(variable, column)
        numbers = as_numbers(variable, column)
        self._check_support(variable, numbers)
        if self.name == "count" and (numbers % 1 > 0).any():
            raise InputError(
                f"{variable!r} is a count, but has the value {numbers[numbers % 1 > 0][0]:g}. "
                "Give whole numbers, or declare it 'positive' with kinds=."
            )
        return numbers

    def decode(self, codes: np.ndarray) -> Any:
        """Values as the user gave them: an array, or a pandas array for labels."""
        if self.has_labels:
            column = pd.Categorical.from_codes(
                codes.astype(np.int64), pd.Index(self.labels), ordered=self.name == "ordinal"
            )
            return (
                column if self.dtype == "category" else pd.Series(column).astype(self.dtype).array
            )
        if self.name == "count":
            return codes.astype(np.int64)
        if self.is_array:
            whole = np.dtype(self.dtype).kind != "f" and codes.dtype.kind == "f"
            return np.clip(np.rint(codes) if whole else codes, self.low, self.high).astype(
                self.dtype
            )
        return codes

    def to_json(self) -> dict[str, Any]:
        return {
            key: value for key, value in asdict(self).items() if value not in (-math.inf, math.inf)
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Kind":
        return cls(**{**saved, "labels": tuple(saved["labels"]), "shape": tuple(saved["shape"])})

    def _label_positions(self, variable: str, column: pd.Series) -> np.ndarray:
        rows, seen = pd.factorize(column)
        positions = {label: position for position, label in enumerate(self.labels)}
        # In a file that lacks the label "3+", the label "2" reads as a number.
        numbers = (label for label in seen if isinstance(label, int | float | np.number))
        positions |= {
            label: positions[f"{label:g}"] for label in numbers if f"{label:g}" in positions
        }
        unknown = [label for label in seen if label not in positions]
        if unknown:
            remedy = ""
            if self.name == "ordinal" and self.is_numeric:
                remedy = f" If it is a quantity, fit with kinds={{{variable!r}: 'real'}}."
            raise InputError(
                f"{variable!r} has no category {listing(unknown, 3)}. "
                f"Known: {listing(self.labels, 20)}.{remedy}"
            )
        return np.array([*(positions[label] for label in seen), np.nan])[rows]

    def _check_support(self, variable: str, numbers: np.ndarray) -> None:
        if not numbers.size:
            return
        for extreme in (np.fmin.reduce(numbers, None), np.fmax.reduce(numbers, None)):
            if np.isinf(extreme):
                raise InputError(
                    f"{variable!r} holds infinity. Replace it, or use NaN for missing."
                )
            if extreme < self.low or extreme > self.high:
                remedy = "fit with another range in kinds= (such as 'real')"
                raise InputError(
                    f"{variable!r} has the value {extreme:g}, outside its support "
                    f"[{self.low:g}, {self.high:g}]. Correct the value, or "
                    f"{'scale it like the training data' if self.is_array else remedy}."
                )

    def _checked_array(self, variable: str, array: np.ndarray) -> np.ndarray:
        if array.shape[1:] != self.shape or array.dtype.kind not in "biuf":
            raise InputError(
                f"{variable!r} must be numbers of shape {self.shape} in each row, "
                f"not {array.dtype} of shape {array.shape[1:]}. Resize or reshape it to match."
            )
        if array.dtype == self.dtype and array.dtype.kind != "f":
            return array
        self._check_support(variable, array)
        if array.dtype.kind != "f" or not len(array):
            return array
        gaps = np.concatenate([_gap_counts(array[rows]) for rows in row_slices(array)])
        if (partial := np.flatnonzero(gaps % math.prod(self.shape))).size:
            raise InputError(
                f"{variable!r} is partly NaN in rows {listing(partial)}. "
                "Fill the gaps, or make the whole entry NaN."
            )
        if (
            np.dtype(self.dtype).kind != "f"
            and np.fmax.reduce(array, None) <= 1
            and any((array[rows] % 1 > 0).any() for rows in row_slices(array))
        ):
            raise InputError(
                f"{variable!r} was fitted as {self.dtype}, but these pixels lie in [0, 1]. "
                "Scale them like the training data."
            )
        return array


def _gap_counts(entries: np.ndarray) -> np.ndarray:
    return np.isnan(entries).reshape(len(entries), -1).sum(1)


def as_numbers(variable: str, column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "mMc":
        raise InputError(f"{variable!r} holds {column.dtype} values. Convert them to real numbers.")
    numbers = pd.to_numeric(column, errors="coerce")
    if (words := column[numbers.isna() & column.notna()]).size:
        raise InputError(
            f"{variable!r} must be numbers, but holds {listing(words.astype(str).unique(), 3)}. "
            "Correct those cells, or make them NaN."
        )
    return numbers.to_numpy(dtype=np.float64, na_value=np.nan)
