"""Typed columns from the text in a table's cells."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from elsewise.errors import InputError, listing

MISSING = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "?")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _number_pattern(decimal: str, grouping: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}{_GROUPING_SPACES}]\d{{3}})+)"
    return rf"[+\-−]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+\-]?\d+)?"


_GROUPING_SPACES = " \u00a0\u202f'"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {mark: _number_pattern(mark, other) for mark, other in _OTHER_MARK.items()}


def typed_columns(
    cells: pd.DataFrame,
    *,
    decimal: str | None,
    missing: Collection[str],
    labelled: Collection[str],
    point_is_usual: bool,
) -> pd.DataFrame:
    """Numbers, booleans or text for each column of `cells`, whose index is the line number.

    `labelled` names the columns that the user declared to be labels.
    """
    if decimal not in (None, *_NUMBER):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    blanks = [*MISSING, *(str(word).casefold() for word in missing)]
    present = {name: text[~text.str.lower().isin(blanks)] for name, text in cells.items()}
    readable = {
        name: {mark: _reads_as_number(text, mark) for mark in _NUMBER}
        for name, text in present.items()
    }
    marks_in_file = {mark for marks in readable.values() if (mark := _evident_mark(marks))}
    file_mark = marks_in_file.pop() if len(marks_in_file) == 1 else None
    typed = {}
    for name, text in present.items():
        mark = decimal or _evident_mark(readable[name]) or file_mark
        is_number = readable[name][mark or "."]
        lowered = text.str.lower()
        if len(text) and lowered.isin(["true", "false"]).all():
            typed[name] = lowered == "true"
        elif is_number.all() and not (name in labelled and text.str.match(r"0\d").any()):
            typed[name] = _numbers(text, mark or _unproven_mark(name, text, point_is_usual))
        elif name in labelled or (readable[name]["."] | readable[name][","]).mean() <= 0.5:
            typed[name] = unescaped(text)
        else:
            words = text[~is_number]
            raise InputError(
                f"{name!r} is mostly numbers, but line {words.index[0]} holds {words.iloc[0]!r}. "
                f"Correct it; or if {listing(words.unique(), 3)} means missing, say so with "
                f"missing= (--missing); or declare the column categorical with kinds= (--kind)."
            )
    return pd.DataFrame({name: column.reindex(cells.index) for name, column in typed.items()})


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


def escaped(text: object) -> object:
    """Text that a spreadsheet will not run as a formula."""
    if isinstance(text, str) and text.lstrip("'").startswith(FORMULA_STARTS):
        return f"'{text}"
    return text


def unescaped(text: pd.Series) -> pd.Series:
    return text.str.replace(r"^'('*[=+\-@\t\r])", r"\1", regex=True)


def _reads_as_number(text: pd.Series, mark: str) -> pd.Series:
    return text.str.fullmatch(f"(?:{_NUMBER[mark]}|[+-]?[Ii]nf(?:inity)?)").astype(bool)


def _evident_mark(readable: dict[str, pd.Series]) -> str | None:
    """The decimal mark that reads more of a number column than the other one does."""
    point, comma = readable["."].mean(), readable[","].mean()
    if point == comma or not max(point, comma) > 0.5:
        return None
    return "." if point > comma else ","


def _unproven_mark(name: str, text: pd.Series, point_is_usual: bool) -> str:
    ambiguous = text[text.str.contains("," if point_is_usual else "[.,]")]
    if len(ambiguous):
        raise InputError(
            f"In {name!r}, line {ambiguous.index[0]}, {ambiguous.iloc[0]!r} could hold a decimal "
            "mark or a thousands separator. Name the decimal mark with decimal= (--decimal)."
        )
    return "."


def _numbers(text: pd.Series, mark: str) -> pd.Series:
    plain = text.str.replace(f"[{_OTHER_MARK[mark]}{_GROUPING_SPACES}]", "", regex=True)
    plain = plain.str.replace(mark, ".", regex=False).str.replace("−", "-", regex=False)
    is_integer = plain.str.fullmatch(r"[+-]?\d{1,18}").all()
    return pd.Series(plain.to_numpy(object).astype(np.int64 if is_integer else float), text.index)
