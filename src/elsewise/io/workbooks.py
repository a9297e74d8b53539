"""A sheet of an Excel workbook, as its user sees it."""

from pathlib import Path
from typing import Any

import pandas as pd

from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError, listing
from elsewise.extras import require
from elsewise.io.table_layout import Header


def workbook_columns(path: Path, name: str | None) -> dict[str, pd.Series]:
    """Each is a Categorical of its cells' text, indexed by the row's number."""
    load = require("openpyxl", "files").load_workbook
    book, written = load(path, data_only=True), load(path)
    filled = [sheet.title for sheet in written.worksheets if any(map(_has_value, sheet.values))]
    if name not in filled and (name is not None or len(filled) != 1):
        raise InputError(
            f"{path.name} has data in the sheets [{listing(filled)}]. Name one with sheet= "
            "(--sheet)."
        )
    sheet, formulas = book[name or filled[0]], written[name or filled[0]]
    lines, errors = dict[int, list[str]](), []
    for row in formulas.iter_rows():
        for formula in row:
            cell = sheet[formula.coordinate]
            # A formula whose result is empty text is marked as text.
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"In {path.name}, the formula in {cell.coordinate} has never been calculated. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
            if cell.data_type == "e":
                errors.append(f"{cell.coordinate} ({cell.value})")
            is_empty = cell.value is None or cell.data_type == "e"
            lines.setdefault(cell.row, []).append("" if is_empty else _text(cell.value))
    header = Header.among(path, lines)
    for merged in sheet.merged_cells.ranges:
        for row, column in merged.cells if merged.min_row > header.line else ():
            # Down a column it stands for each row. Across, it is a note, and stays in the first.
            if column == merged.min_col:
                lines[row][column - 1] = lines[merged.min_row][column - 1]
    if errors:
        warn(
            DataWarning(f"In {path.name}, the errors in {listing(errors, 5)} are read as missing.")
        )
    return header.named(header.text_columns(lines))


def _has_value(row: tuple[Any, ...]) -> bool:
    return any(value not in (None, "") for value in row)


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
