"""Cases by their name or their values."""

import operator
import re

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset, annotated_frame
from elsewise.errors import InputError, check_known

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def matching_rows(data: Dataset, search: str) -> np.ndarray:
    """Positions. Terms are parted by commas: "age > 60", "site = north", or part of a name."""
    frame, is_match = annotated_frame(data), np.ones(len(data), bool)
    for term in filter(None, map(str.strip, search.split(","))):
        if found := re.fullmatch(r"(.+?)\s*([<>]=?|==?)\s*(.+)", term):
            name, sign, value = found.groups()
            check_known([name], frame.columns, "the data")
            is_match &= _compared(frame[name], sign, value)
        else:
            texts = [
                frame.index.to_series(),
                *(frame[name] for name in frame if frame[name].dtype.kind == "O"),
            ]
            parts = [text.astype(str).str.contains(term, case=False, regex=False) for text in texts]
            is_match &= np.logical_or.reduce(
                [part.to_numpy(bool, na_value=False) for part in parts]
            )
    is_exact = frame.index.astype(str) == search.strip()
    return np.concatenate([np.flatnonzero(is_exact), np.flatnonzero(is_match & ~is_exact)])


def _compared(column: pd.Series, sign: str, value: str) -> np.ndarray:
    if column.dtype.kind not in "iuf" and sign not in _COMPARISONS:
        return (column.astype(str).str.casefold() == value.casefold()).to_numpy(
            bool, na_value=False
        )
    number = pd.to_numeric(value, errors="coerce")
    if column.dtype.kind not in "iuf" or pd.isna(number):
        raise InputError(f"Cannot compare {column.name!r} {sign} {value!r}. Both must be numbers.")
    values = column.to_numpy(float, na_value=np.nan)
    if sign in _COMPARISONS:
        return _COMPARISONS[sign](values, number)
    # Equal as far as it was typed.
    return np.abs(values - number) <= 0.5 * 10.0 ** -len(value.partition(".")[2])
