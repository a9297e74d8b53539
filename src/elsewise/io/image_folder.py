"""A folder of images beside a table that names them."""

import json
import unicodedata
from pathlib import Path
from typing import Any

import pandas as pd

from elsewise.data.kinds import Kind
from elsewise.errors import InputError, listing
from elsewise.io.dicom_files import is_dicom
from elsewise.io.image_files import image_endings

KINDS_FILE = "elsewise-kinds.json"
_USUAL_TABLES = ["metadata.csv", "metadata.jsonl", "metadata.parquet"]
_USUAL_SPLITS = {"train", "test", "val", "validation"}


def find_metadata(folder: Path, name: str) -> Path | None:
    """None for a folder without a table, whose subfolders are classes of images."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Check the path and split.")
    given, names = Path(name).expanduser(), _USUAL_TABLES if name == _USUAL_TABLES[0] else [name]
    files = {path.name.casefold(): path for path in folder.iterdir()}
    candidates = [folder / given, *(files.get(one.casefold()) for one in names)]
    for path in (*candidates, given if given.parent.name else None):
        if path and path.is_file():
            return path
    splits = sorted(
        {path.parent.name for one in names for path in folder.glob(f"*/{Path(one).name}")}
    )
    splits = splits or sorted(files.keys() & _USUAL_SPLITS)
    if not splits and name == _USUAL_TABLES[0] and len(class_subfolders(folder)):
        return None
    remedy = (
        f"Choose a split= (--split): {listing(splits)}."
        if splits
        else "Name its table with metadata= (--metadata)."
    )
    raise InputError(f"{folder} has no {name} and no Morpho-MNIST files. {remedy}")


def class_subfolders(folder: Path) -> pd.DataFrame:
    """A row for each image, whose `label` is its subfolder's name."""
    endings = image_endings()
    paths = (path.relative_to(folder) for path in sorted(folder.glob("*/**/*")))
    rows = [
        (path.as_posix(), path.parts[0])
        for path in paths
        if not any(part[0] == "." for part in path.parts)
        if path.name.lower().endswith(endings) or is_dicom(folder / path)
    ]
    return pd.DataFrame(rows, columns=["file_name", "label"])


def saved_kinds(folder: Path) -> dict[str, Any]:
    """Those that Elsewise wrote beside its results."""
    if not (path := folder / KINDS_FILE).is_file():
        return {}
    saved = json.loads(path.read_text(encoding="utf-8"))
    return {name: Kind.from_json(kind) for name, kind in saved.items()}


def file_column_of(variable: str) -> str:
    """In a folder that was written with several arrays a row."""
    return f"{variable}_file_name"


def _as_spelt_on_disk(folder: Path, name: str) -> Path:
    """macOS and other systems store an accent in different ways."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((folder / one for one in spellings if (folder / one).exists()), folder / name)


def listed_paths(folder: Path, names: pd.Series) -> list[Path]:
    """Files, or folders that each hold a DICOM series."""
    if names.empty or names.isna().any():
        raise InputError(f"The table of {folder} must name a file in each row of {names.name!r}.")
    paths = [_as_spelt_on_disk(folder, str(name).replace("\\", "/")) for name in names]
    if absent := [name for name, path in zip(names, paths, strict=True) if not path.exists()]:
        raise InputError(
            f"{folder} lacks the listed files {listing(absent)}. Add them, or remove their rows."
        )
    return paths
