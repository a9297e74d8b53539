"""The options of `read` that only some formats can act on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import pandas as pd

from elsewise.errors import InputError
from elsewise.extras import require
from elsewise.io.cells import CellReader, Labels, blank_out
from elsewise.io.tables import WORKBOOK_ENDINGS, read_table

PARQUET_ENDINGS = (".parquet", ".pq")
_APPLIES_TO = {
    "split": "a folder",
    "missing": "a table",
    "not_missing": "a text table or a workbook",
    "layer": "an .h5ad file",
    "decimal": "a text table or a workbook",
    "encoding": "a text table",
    "sheet": "a workbook",
    "metadata": "a folder of image files",
    "file_column": "a folder of image files",
    "resize": "a folder of images or volumes",
}


@dataclass(frozen=True)
class ReadingOptions:
    """`read` explains each. The defaults here are its defaults."""

    split: str | None = None
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    metadata: str = "metadata.csv"
    file_column: str | Mapping[str, str] = "file_name"
    resize: int | tuple[int, ...] | None = None
    not_missing: tuple[str, ...] = ()
    layer: str | None = None

    @property
    def file_columns(self) -> dict[str, str]:
        """For each array of a folder, the column that names its files."""
        given = self.file_column
        return {"image": given} if isinstance(given, str) else dict(given)

    def allow_only(self, names: Collection[str], path: Path, form: str) -> None:
        """Refuse every other option that was changed. `form` says what is at `path`."""
        for field in fields(self):
            value = getattr(self, field.name)
            is_changed = value is not None if field.default is None else value != field.default
            if is_changed and field.name not in names:
                raise InputError(
                    f"{path.name} is {form}, and {field.name}= (--{field.name.replace('_', '-')}) "
                    f"applies only to {_APPLIES_TO[field.name]}. Leave it out."
                )

    def read_table(self, path: Path, labelled: Labels) -> pd.DataFrame:
        if (ending := path.suffix.lower()) in PARQUET_ENDINGS:
            require("pyarrow", "files")
            return blank_out(pd.read_parquet(path), self.missing, labelled)
        if ending == ".jsonl":
            frame = pd.read_json(
                path, lines=True, dtype=False, convert_dates=False, precise_float=True
            )
            return blank_out(frame, self.missing, labelled)
        labelled = {**labelled, **dict.fromkeys([*self.file_columns.values(), ""], ())}
        reader = CellReader(self.decimal, self.missing, self.not_missing, labelled)
        return read_table(path, reader, self.encoding, self.sheet)


def table_format(path: Path) -> tuple[list[str], str]:
    """The options that `read_table` acts on for this file, and what to call the file."""
    if path.suffix.lower() in (*PARQUET_ENDINGS, ".jsonl"):
        return [
            "missing"
        ], "a JSON Lines file" if path.suffix.lower() == ".jsonl" else "a Parquet file"
    if path.suffix.lower() in WORKBOOK_ENDINGS:
        return ["missing", "not_missing", "decimal", "sheet"], "a workbook"
    return ["missing", "not_missing", "decimal", "encoding"], "a text table"
