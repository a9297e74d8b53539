"""Typed columns from the text in a table's cells. Each distinct text is looked at once."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from elsewise.diagnostics import DataWarning, KindWarning, warn
from elsewise.errors import InputError, listing

MISSING = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "?")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Labels = Mapping[str, tuple[Any, ...]]
"""The columns that hold labels, with those labels where they are known."""


def _number_pattern(decimal: str, grouping: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_GROUPING_SPACES}]\d{{3}})+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+\-]?\d+)?"
    return rf"[+\-−]?{digits}|[+-]?[Ii]nf(?:inity)?"


_GROUPING_SPACES = " \u00a0\u202f'"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {mark: _number_pattern(mark, other) for mark, other in _OTHER_MARK.items()}
_UNIT = r"\s*([%$€£¥₹])\s*"


@dataclass
class CellReader:
    """How to read the columns of one file.

    Attributes:
        point_is_usual: Whether a point needs no proof that it is the decimal mark.
        file_mark: The decimal mark that the file's other columns show.
    """

    decimal: str | None = None
    missing: Collection[str] = ()
    not_missing: Collection[str] = ()
    labelled: Labels = field(default_factory=dict)
    point_is_usual: bool = True
    file_mark: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, *_NUMBER):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        self.blanks = [*MISSING, *(str(word).casefold() for word in self.missing)]

    def note_decimal_mark(self, columns: Mapping[str, pd.Series]) -> None:
        counts = (self._present(name, column) for name, column in columns.items())
        marks = {*map(_evident_mark, counts), self.file_mark} - {None}
        self.file_mark = marks.pop() if len(marks) == 1 else None

    @property
    def mark(self) -> str | None:
        return self.decimal or self.file_mark or ("." if self.point_is_usual else None)

    def is_plain(self, name: str, column: pd.Series) -> bool:
        """Whether these cells are numbers that pandas reads as `typed` would."""
        fraction = rf"(?:[{self.mark}]\d*)?(?:[eE][+-]?\d+)?" if self.mark else ""
        text = self._present(name, column).index
        is_plain = text.str.fullmatch(rf"[+-]?(?:0|[1-9]\d{{0,14}}){fraction}").all()
        return bool(is_plain and len(text) and name not in self.labelled)

    def typed(self, name: str, column: pd.Series) -> pd.Series:
        """Numbers, booleans or text, from a Categorical of text whose index is the line number."""
        counts = self._present(name, column)
        values = self._values(name, counts, column)
        places = counts.index.get_indexer(column.cat.categories)
        codes = np.append(places, -1)[column.cat.codes]
        return values.reset_index(drop=True).reindex(codes).set_axis(column.index)

    def _present(self, name: str, column: pd.Series) -> pd.Series:
        """How often each text occurs, of those that do not mean missing."""
        counts = column.value_counts(sort=False)
        counts = counts.set_axis(counts.index.astype(str))[counts.to_numpy() > 0]
        is_blank = counts.index.str.casefold().isin(self.blanks)
        kept = [*self.not_missing, *self.labelled.get(name, ())]
        if (
            name in self.labelled
            and counts.index.str.fullmatch("[A-Z]{2}|").all()
            and len(counts) > 2
        ):
            kept += [] if "NA" in self.missing else ["NA"]  # North America, or Namibia.
        return counts[~is_blank | counts.index.isin(kept)]

    def _values(self, name: str, counts: pd.Series, column: pd.Series) -> pd.Series:
        text, labels = counts.index.to_series(), self.labelled.get(name)
        if labels and all(isinstance(label, str) for label in labels):
            return unescaped(text)
        if len(text) and text.str.lower().isin(["true", "false"]).all():
            return text.str.lower() == "true"
        if labels is None:
            counts = _without_unit(name, counts)
        bare = counts.index.to_series().set_axis(text.index)
        mark = self.decimal or _evident_mark(counts) or self.file_mark
        is_number = bare.str.fullmatch(_NUMBER[mark or "."]).astype(bool)
        if is_number.all():
            mark = mark or self._unproven_mark(name, text, column)
            numbers = _numbers(bare, mark)
            if labels == () and not _spell(numbers, text.str.replace(mark, ".")):
                return text
            if labels is None and _are_codes(text):
                _warn_of_codes(name, text)
            return numbers
        is_any_number = bare.str.fullmatch("|".join(_NUMBER.values())).to_numpy(bool)
        if labels is not None or counts[is_any_number].sum() <= counts.sum() / 2:
            return unescaped(text)
        line, word = _first(column, text[~is_number])
        raise InputError(
            f"{name!r} is mostly numbers, but line {line} holds {word!r}. Correct it; or if "
            f"{listing(text[~is_number], 3)} means missing, say so with missing= (--missing); or "
            "declare the column categorical with kinds= (--kind)."
        )

    def _unproven_mark(self, name: str, text: pd.Series, column: pd.Series) -> str:
        ambiguous = text[text.str.contains("," if self.point_is_usual else "[.,]")]
        if len(ambiguous):
            line, word = _first(column, ambiguous)
            raise InputError(
                f"In {name!r}, line {line}, {word!r} could hold a decimal mark or a thousands "
                "separator. Name the decimal mark with decimal= (--decimal)."
            )
        return "."


def blank_out(
    frame: pd.DataFrame, missing: Collection[str], labelled: Collection[str] = ()
) -> pd.DataFrame:
    """Columns that a file has already typed, with NaN for the cells that `missing` lists."""
    if not missing:
        return frame
    words = [str(word).casefold() for word in missing]
    numbers = pd.to_numeric(pd.Series(words), errors="coerce").dropna().tolist()
    frame = frame.copy()
    for name in frame.select_dtypes("number"):
        for number in numbers:
            frame[name] = frame[name].mask((frame[name] == number).fillna(False))
    for name in [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]:
        frame[name] = _without_words(frame[name], words, name in labelled)
    return frame


def escaped(text: object) -> object:
    """Text that a spreadsheet will not run as a formula."""
    if isinstance(text, str) and text.lstrip("'").startswith(FORMULA_STARTS):
        return f"'{text}"
    return text


def unescaped(text: pd.Series) -> pd.Series:
    return text.str.replace(r"^'('*[=+\-@\t\r])", r"\1", regex=True)


def _without_words(column: pd.Series, words: list[str], is_labelled: bool) -> pd.Series:
    is_listed = column.astype(str).str.strip().str.casefold().isin(words)
    if not is_listed.any():
        return column
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_categories(column[is_listed].dropna().unique().tolist())
    rest = column.mask(is_listed)
    # The words may be all that made a column of numbers into text.
    numbers = pd.to_numeric(rest, errors="coerce")
    return numbers if numbers.count() == rest.count() and not is_labelled else rest


def _first(column: pd.Series, texts: pd.Series) -> tuple[int, str]:
    line = column.isin(texts).idxmax()
    return line, column[line]


def _without_unit(name: str, counts: pd.Series) -> pd.Series:
    """Percentages and prices, if all that are not zero have the same sign."""
    text = unescaped(counts.index.to_series())
    units = text.str.extract(_UNIT, expand=False)
    bare = text.str.replace(_UNIT, "", n=1, regex=True).str.replace(
        r"^\((.*)\)$", r"-\1", regex=True
    )
    is_number = bare.str.fullmatch("|".join(_NUMBER.values()))
    if units.nunique() != 1 or not (is_number & (units.notna() | (bare == "0"))).all():
        return counts
    message = (
        f"{name!r} is read as numbers without their {units.dropna().iloc[0]} sign, so that "
        f"{text.iloc[-1]!r} is {bare.iloc[-1]}."
    )
    warn(DataWarning(message, [name]))
    return counts.set_axis(pd.Index(bare))


def _evident_mark(counts: pd.Series) -> str | None:
    """The decimal mark that reads more of a number column than the other one does."""
    point, comma = (
        counts[np.asarray(counts.index.str.fullmatch(one), bool)].sum() for one in _NUMBER.values()
    )
    if point == comma or not max(point, comma) > counts.sum() / 2:
        return None
    return "." if point > comma else ","


def _numbers(text: pd.Series, mark: str) -> pd.Series:
    plain = text.str.replace(f"[{_OTHER_MARK[mark]}{_GROUPING_SPACES}]", "", regex=True)
    plain = plain.str.replace(mark, ".", regex=False).str.replace("−", "-", regex=False)
    is_integer = plain.str.fullmatch(r"[+-]?\d{1,18}").all()
    return pd.Series(plain.to_numpy(object).astype(np.int64 if is_integer else float), text.index)


def _spell(numbers: pd.Series, text: pd.Series) -> bool:
    """Whether labels lose nothing by being numbers."""
    pairs = zip(numbers.tolist(), text, strict=True)
    return numbers.is_unique and all(
        own in (str(one), str(one).removesuffix(".0")) for one, own in pairs
    )


def _are_codes(text: pd.Series) -> bool:
    return bool(text.str.isdigit().all() and any(re.match(r"0\d", one) for one in text))


def _warn_of_codes(name: str, text: pd.Series) -> None:
    message = (
        f"{name!r} is read as numbers, but {min(text)!r} looks like a code. If it is one, declare "
        f"kinds={{{name!r}: 'categorical'}}."
    )
    warn(KindWarning(message, [name]))
