"""`read`: a path to a Dataset."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset, mask_from_targets
from elsewise.data.kinds import Ordinal
from elsewise.data.large_arrays import npz_entry
from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError, check_known
from elsewise.extras import require
from elsewise.io.image_folder import find_metadata, read_images
from elsewise.io.morphomnist import read_morphomnist, splits_in
from elsewise.io.tables import read_table

_TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm")


def read(
    path: str | Path,
    *,
    split: str | None = None,
    intervened: str | None = None,
    kinds: Mapping[str, Any] | None = None,
    missing: Collection[str] = (),
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    metadata: str | Path = "metadata.csv",
    file_column: str = "file_name",
    resize: int | tuple[int, int] | None = None,
) -> Dataset:
    """Read CSV, TSV, Excel, Parquet, NPZ, a Morpho-MNIST folder or a folder of images.

    Args:
        split: Which part of a folder to read, such as "train".
        intervened: The column that lists each row's experimental targets, joined by `+`.
        kinds: As for `Dataset`.
        missing: Words that mean missing, beside an empty cell, NA, N/A, NaN, null and `?`.
        decimal: "." or ",", where the file alone cannot tell.
        encoding: Of a text file that is not UTF-8.
        sheet: Of a workbook that has several.
        metadata: An image folder's table, with one row an image.
        file_column: Its column of file names, which becomes the row index.
        resize: The side, or (height, width), to bring every image of a folder to.
    """
    path, kinds = Path(path).expanduser(), dict(kinds or {})
    ending = path.suffix.lower()
    labelled = [
        name for name, kind in kinds.items() if isinstance(kind, Ordinal) or kind == "categorical"
    ]
    arrays: dict[str, np.ndarray] = {}
    if split is not None and path.is_file():
        raise InputError(
            f"{path.name} is a single file, so it has no split {split!r}. Leave split out."
        )
    table_at = partial(
        read_table,
        decimal=decimal,
        missing=[missing] if isinstance(missing, str) else missing,
        labelled=[*labelled, file_column],
        encoding=encoding,
        sheet=sheet,
    )
    with reading(path):
        if path.is_dir() and splits_in(path):
            frame, arrays["image"] = read_morphomnist(path, split)
            kinds = {"digit": "categorical", **kinds}
        elif path.is_dir():
            folder = path / (split or "")
            frame = table_at(find_metadata(folder, metadata))
            spelt = {name.casefold().replace(" ", "_"): name for name in frame}
            frame = frame.rename(
                columns={spelt.get(file_column.casefold(), file_column): file_column}
            )
            check_known(
                [file_column],
                frame.columns,
                f"{metadata} (name its column of files with file_column=)",
            )
            frame = frame.set_index(file_column)
            arrays["image"] = read_images(folder, frame.index, resize)
        elif ending == ".npz":
            frame, arrays = _read_npz(path)
        elif ending in (".parquet", ".pq"):
            require("pyarrow", "files")
            frame = pd.read_parquet(path)
        elif ending in _TABLE_ENDINGS:
            frame = table_at(path)
        else:
            raise InputError(
                f"Cannot read {path.name}. Save it as .csv, .tsv, .xlsx, .parquet or .npz."
            )
    mask = None
    if intervened is not None:
        check_known([intervened], frame.columns, f"the columns of {path.name}")
        targets = frame.pop(intervened)
        mask = mask_from_targets(targets, [*frame.columns, *arrays])
    elif "intervened" in frame:
        warn(
            DataWarning(
                f"{path.name} has a column 'intervened', which is read as ordinary data. If it lists "
                "each row's targets, pass intervened='intervened' (--intervened intervened)."
            )
        )
    return Dataset(frame, arrays=arrays, intervened=mask, kinds=kinds)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what file libraries raise into an InputError that names the file."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _read_npz(path: Path) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    with np.load(path, allow_pickle=False) as file:
        entries = {name: npz_entry(path, name) for name in file}
    lengths = {name: array.shape[:1] for name, array in entries.items()}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        shapes = ", ".join(f"{name} {array.shape}" for name, array in entries.items())
        raise InputError(
            f"Each array in {path.name} needs one entry a row, but it holds: {shapes}."
        )
    columns = {name: array for name, array in entries.items() if array.ndim == 1}
    frame = pd.DataFrame(columns, index=range(*next(iter(lengths.values()))))
    return frame, {name: array for name, array in entries.items() if array.ndim > 1}
