"""Where a table's header is, and which of the rows and columns under it hold data."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from elsewise.errors import InputError, listing, normal_name
from elsewise.io.cells import unescaped

Lines = dict[int, list[str]]
"""The cells of some lines, by the line's number."""

LINES_TO_SNIFF = 60
_SUMMARY_WORDS = ("total", "totals", "grand total", "sum", "mean", "average")


@dataclass
class Header:
    """An index column, and any other without a name, is named ""."""

    path: Path
    line: int
    names: list[str]

    @classmethod
    def among(cls, path: Path, lines: Lines) -> "Header":
        lines = {number: row for number, row in lines.items() if not is_blank(row)}
        if len(lines) < 2:
            raise InputError(f"{path.name} needs a header and at least one row of data.")
        width = Counter(map(len, reversed(lines.values()))).most_common(1)[0][0]
        line = _header_line(lines, width)
        names = [normal_name(name.strip()) for name in lines[line]]
        if len(names) == width - 1:
            has_spare = not any(row[-1].strip() for number, row in lines.items() if number > line)
            # R writes no cell above its row names.
            names = [*names, ""] if has_spare else ["", *names]
        names[0] = "" if names[0] == "Unnamed: 0" else names[0]
        return cls(path, line, unescaped(pd.Series(names, dtype=str)).tolist())

    @property
    def needed_cells(self) -> int:
        return 1 + max((place for place, name in enumerate(self.names) if name), default=0)

    def check_row(self, number: int, row: list[str]) -> None:
        if len(row) < self.needed_cells or not is_blank(row[len(self.names) :]):
            raise InputError(
                f"{self.path.name}, line {number} has {len(row)} cells under a header of "
                f"{len(self.names)} (line {self.line}). Correct or remove that line."
            )

    def text_columns(self, lines: Lines) -> dict[int, pd.Series]:
        """Of the lines under it that are not blank, by position."""
        body = {
            number: row for number, row in lines.items() if number > self.line and not is_blank(row)
        }
        for number, row in body.items():
            self.check_row(number, row)
        cells = pd.DataFrame(list(body.values()), list(body), dtype=object)
        cells = cells.reindex(columns=range(len(self.names)))
        return {place: stripped(column.astype("category")) for place, column in cells.items()}

    def named(self, columns: dict[int, pd.Series]) -> dict[str, pd.Series]:
        """Without empty columns that have no name, and without repeats of the header."""
        used = [place for place, column in columns.items() if self.names[place] or column.count()]
        names = [self.names[place] for place in used]
        self._check(pd.Series(names, dtype=str))
        named = {name: columns[place] for name, place in zip(names, used, strict=True)}
        first = named[names[0]]
        if first.empty:
            raise InputError(f"{self.path.name} has no rows under its header (line {self.line}).")
        if first.dtype != "category":
            return named
        if (last := str(first.iloc[-1]).casefold().rstrip(":")) in _SUMMARY_WORDS and (
            first == first.iloc[-1]
        ).sum() == 1:
            raise InputError(
                f"{self.path.name}, line {first.index[-1]} looks like a summary ({last!r}), not a "
                "case. Remove it."
            )
        repeats = np.logical_and.reduce([own == name for name, own in named.items() if name])
        if len(names) == 1 or not repeats.any():
            return named
        return {name: column[~repeats] for name, column in named.items()}

    def _check(self, names: pd.Series) -> None:
        where = f"{self.path.name}, line {self.line}"
        numbers = pd.to_numeric(names[names != ""].str.replace(",", "."), errors="coerce")
        if numbers.notna().mean() > 0.5 and not (numbers.dropna().diff().dropna() == 1).all():
            raise InputError(
                f"{where} holds numbers, not names. Add a header that names every column."
            )
        if (names.iloc[1:] == "").any():
            raise InputError(f"{where}: a column with data has no name. Name it in the header.")
        if names.duplicated().any():
            raise InputError(
                f"{where} has the name {listing(names[names.duplicated()])} twice. Rename one."
            )


def is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def stripped(column: pd.Series) -> pd.Series:
    """A Categorical of text without the spaces around it. An empty cell becomes NaN."""
    text = column.cat.categories.astype(str).str.strip()
    codes, categories = pd.factorize(text.where(text != ""))
    cells = pd.Categorical.from_codes(np.append(codes, -1)[column.cat.codes], categories)
    return pd.Series(cells, column.index)


def _header_line(lines: Lines, width: int) -> int:
    """The first line that fills the table's columns; titles and notes above it fill fewer."""
    top = list(lines.items())[:LINES_TO_SNIFF]
    filled = {number: sum(bool(cell.strip()) for cell in row) for number, row in top}
    most = min(max(filled.values()), width)
    for number, row in top:
        lacks_index_name = not row[0].strip() or (len(row) == width - 1 and most > 3)
        needed = most - 1 if lacks_index_name else most
        if filled[number] >= needed or filled[number] > max(2, most / 2):
            return number
    return top[0][0]
