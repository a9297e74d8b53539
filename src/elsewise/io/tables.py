"""Tables as people save them: delimited text and workbooks."""

from pathlib import Path

import numpy as np
import pandas as pd

from elsewise.io.cells import CellReader, escaped, unescaped
from elsewise.io.delimited import DelimitedFile
from elsewise.io.files import write_atomically
from elsewise.io.workbooks import workbook_columns

TEXT_ENDINGS = tuple(
    ending + packed for ending in (".csv", ".tsv", ".tab", ".txt") for packed in ("", ".gz")
)
WORKBOOK_ENDINGS = (".xlsx", ".xlsm")


def read_table(
    path: Path,
    reader: CellReader | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
) -> pd.DataFrame:
    """Without a `reader`, every cell stays text."""
    if path.suffix.lower() in WORKBOOK_ENDINGS:
        columns = workbook_columns(path, sheet)
    else:
        columns = DelimitedFile(path, encoding).columns(reader or CellReader(), reader is None)
    texts = {name: column for name, column in columns.items() if column.dtype == "category"}
    if reader is None:
        return pd.DataFrame(texts).astype(object).fillna("").apply(unescaped)
    reader.note_decimal_mark(texts)
    columns |= {name: reader.typed(name, column) for name, column in texts.items()}
    index = pd.Index(columns.pop("")).rename(None) if "" in columns else None
    return pd.DataFrame({name: own.array for name, own in columns.items()}, index, copy=False)


def table_text(frame: pd.DataFrame, separator: str = ",") -> str:
    """CSV in which text stays text in a spreadsheet. Standard output adapts its line ends."""
    safe = frame.rename(columns=escaped)
    for position in np.flatnonzero([dtype.kind == "O" for dtype in safe.dtypes]):
        safe.isetitem(position, safe.iloc[:, position].astype(object).map(escaped))
    return safe.to_csv(sep=separator, index=False, lineterminator="\n")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    write_atomically(
        path, table_text(frame, "\t" if path.suffix.lower() == ".tsv" else ",").encode()
    )
