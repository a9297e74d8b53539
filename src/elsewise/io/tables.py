"""Tables as people save them: delimited text and workbooks."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import clevercsv
import numpy as np
import pandas as pd

from elsewise.errors import InputError, listing
from elsewise.extras import require
from elsewise.io.cells import escaped, typed_columns, unescaped
from elsewise.io.files import write_atomically

TEXT_ENDINGS = (".csv", ".tsv", ".tab", ".txt")
WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
Lines = dict[int, list[str]]
_LINES_TO_SNIFF = 60
_SUMMARY_WORDS = ("total", "totals", "grand total", "sum", "mean", "average")


def read_table(
    path: Path,
    *,
    decimal: str | None = None,
    missing: Collection[str] = (),
    labelled: Collection[str] = (),
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    as_text: bool = False,
) -> pd.DataFrame:
    if path.suffix.lower() in WORKBOOK_ENDINGS:
        lines, separator = _workbook_lines(path, sheet), ""
    else:
        lines, separator = _text_lines(path, encoding)
    cells = _cells_under_header(path, lines)
    if as_text:
        return cells.apply(unescaped)
    frame = typed_columns(
        cells,
        decimal=decimal,
        missing=missing,
        labelled=[*labelled, ""],
        point_is_usual=separator != ";",
    )
    return frame.set_index("").rename_axis(None) if "" in frame else frame.reset_index(drop=True)


def table_text(frame: pd.DataFrame, separator: str = ",") -> str:
    """CSV in which text stays text in a spreadsheet."""
    safe = frame.rename(columns=escaped)
    for position in np.flatnonzero([dtype.kind == "O" for dtype in safe.dtypes]):
        safe.isetitem(position, safe.iloc[:, position].astype(object).map(escaped))
    return safe.to_csv(sep=separator, index=False)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    write_atomically(
        path, table_text(frame, "\t" if path.suffix.lower() == ".tsv" else ",").encode()
    )


def _text_lines(path: Path, encoding: str) -> tuple[Lines, str]:
    try:
        text = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path.name} cannot be read as {encoding.removesuffix('-sig')} text. Save it as "
            "UTF-8, or name its encoding with encoding= (--encoding), such as cp1252 or utf-16."
        ) from error
    if "\0" in text:
        raise InputError(
            f"{path.name} holds NUL bytes. Save it as UTF-8 text, or name its encoding with "
            "encoding= (--encoding), such as utf-16."
        )
    sample = "\n".join(filter(None, text.split("\n", _LINES_TO_SNIFF)[:_LINES_TO_SNIFF]))
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t", "|"])
    separator = (dialect and dialect.delimiter) or ","
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return {reader.line_num: row for row in reader}, separator  # noqa: B035
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {reader.line_num}: {error}. Check its quotes."
        ) from error


def _workbook_lines(path: Path, sheet: str | None) -> Lines:
    require("openpyxl", "files")
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    filled = [name for name, cells in sheets.items() if cells.size]
    if sheet not in filled and (sheet is not None or len(filled) != 1):
        raise InputError(
            f"{path.name} has data in the sheets [{listing(filled)}]. Name one with sheet= "
            "(--sheet)."
        )
    return dict(enumerate(sheets[sheet or filled[0]].map(str).to_numpy().tolist(), start=1))


def _cells_under_header(path: Path, lines: Lines) -> pd.DataFrame:
    """Stripped text by line number, without titles or empty rows. An index column is named ""."""
    lines = {number: row for number, row in lines.items() if "".join(row).strip()}
    if len(lines) < 2:
        raise InputError(f"{path.name} needs a header and at least one row of data.")
    width = Counter(map(len, reversed(lines.values()))).most_common(1)[0][0]
    header_line = _header_line(lines, width)
    header = [unicodedata.normalize("NFC", name.strip()) for name in lines[header_line]]
    body = {number: row for number, row in lines.items() if number > header_line}
    if len(header) == width - 1 and not any(row[-1].strip() for row in body.values()):
        header.append("")
    elif len(header) == width - 1:
        header.insert(0, "")  # R writes no cell above its row names.
    last_named = max((position for position, name in enumerate(header) if name), default=0)
    for number, row in body.items():
        if len(row) <= last_named or "".join(row[len(header) :]).strip():
            raise InputError(
                f"{path.name}, line {number} has {len(row)} cells under a header of {len(header)} "
                f"(line {header_line}). Correct or remove that line."
            )
    cells = pd.DataFrame(list(body.values()), index=list(body), dtype=str).fillna("")
    cells = cells.reindex(columns=range(len(header)), fill_value="").apply(
        lambda text: text.str.strip()
    )
    if header[0] == "Unnamed: 0":
        header[0] = ""
    used = [
        position for position, name in enumerate(header) if name or (cells[position] != "").any()
    ]
    names = unescaped(pd.Series([header[position] for position in used], dtype=str))
    _check_header(path, header_line, names)
    if not body:
        raise InputError(f"{path.name} has no rows under its header (line {header_line}).")
    first = cells[used[0]].str.casefold().str.rstrip(":")
    if first.iloc[-1] in _SUMMARY_WORDS and (first == first.iloc[-1]).sum() == 1:
        raise InputError(
            f"{path.name}, line {first.index[-1]} looks like a summary ({first.iloc[-1]!r}), not "
            "a case. Remove it."
        )
    cells = cells[used].set_axis(list(names), axis=1)
    if len(names) == 1:
        return cells
    repeats_header = (cells == list(names)).all(axis=1)
    return cells[~repeats_header]


def _header_line(lines: Lines, width: int) -> int:
    """The first line that fills the table's columns; titles and notes above it fill fewer."""
    top = list(lines.items())[:_LINES_TO_SNIFF]
    filled = {number: sum(bool(cell.strip()) for cell in row) for number, row in top}
    most = min(max(filled.values()), width)
    for number, row in top:
        lacks_index_name = not row[0].strip() or (len(row) == width - 1 and most > 3)
        needed = most - 1 if lacks_index_name else most
        if filled[number] >= needed or filled[number] > max(2, most / 2):
            return number
    return top[0][0]


def _check_header(path: Path, line: int, names: pd.Series) -> None:
    where = f"{path.name}, line {line}"
    numbers = pd.to_numeric(names[names != ""].str.replace(",", "."), errors="coerce")
    if numbers.notna().mean() > 0.5 and not (numbers.dropna().diff().dropna() == 1).all():
        raise InputError(f"{where} holds numbers, not names. Add a header that names every column.")
    if (names.iloc[1:] == "").any():
        raise InputError(f"{where}: a column with data has no name. Name it in the header.")
    if names.duplicated().any():
        raise InputError(
            f"{where} has the name {listing(names[names.duplicated()])} twice. Rename one."
        )
