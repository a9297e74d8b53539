"""The options of `read` that only some formats can act on."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path

import pandas as pd

from elsewise.errors import InputError
from elsewise.io.tables import WORKBOOK_ENDINGS, read_table

_APPLIES_TO = {
    "split": "a folder",
    "missing": "a table",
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
    file_column: str = "file_name"
    resize: int | tuple[int, ...] | None = None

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

    def read_table(self, path: Path, labelled: Collection[str]) -> pd.DataFrame:
        return read_table(
            path,
            decimal=self.decimal,
            missing=self.missing,
            labelled=[*labelled, self.file_column],
            encoding=self.encoding,
            sheet=self.sheet,
        )


def table_format(path: Path) -> tuple[list[str], str]:
    """The options that `read_table` acts on for this file, and what to call the file."""
    if path.suffix.lower() in WORKBOOK_ENDINGS:
        return ["missing", "decimal", "sheet"], "a workbook"
    return ["missing", "decimal", "encoding"], "a text table"
