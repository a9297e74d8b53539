"""A Dataset to a file or folder that `read` opens."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.errors import InputError, listing
from elsewise.io.files import check_writable, replacing
from elsewise.io.image_files import write_image
from elsewise.io.tables import write_table


def check_destination(path: Path, arrays: dict[str, str]) -> None:
    """`arrays` maps each array variable to its kind."""
    ending = path.suffix.lower()
    if ending == ".npz" or (ending in (".csv", ".tsv") and not arrays):
        check_writable(path)
    elif not ending and list(arrays.values()) == ["image"]:
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} exists and is not empty. Name a new folder.")
        check_writable(path.with_name(f"{path.name}.partial"))
    elif arrays:
        raise InputError(
            f"{path.name} cannot hold {listing(arrays)}. Name an .npz file, or a folder for one "
            "image a row."
        )
    else:
        raise InputError(f"Cannot write a table to {path.name}. End it in .csv, .tsv or .npz.")


def labelled_frame(data: Dataset) -> pd.DataFrame:
    """The scalar columns, led by the row labels unless those are just 0, 1, 2, ..."""
    frame = data.to_frame()
    if frame.index.equals(pd.RangeIndex(len(frame))):
        return frame
    names = ["row" if name in (None, "file_name") else name for name in frame.index.names]
    return frame.reset_index(names=[f"{name}_" if name in data else name for name in names])


def write_dataset(data: Dataset, path: Path) -> None:
    frame = labelled_frame(data)
    arrays = {name: data[name] for name in data.names if name not in frame}
    check_destination(path, {name: data.kind(name).name for name in arrays})
    if path.suffix.lower() == ".npz":
        columns: dict[str, Any] = {
            name: np.array(column.tolist()) for name, column in frame.items()
        }
        with replacing(path) as file:
            np.savez_compressed(file, **columns, **arrays)
    elif path.suffix:
        write_table(frame, path)
    else:
        (images,) = arrays.values()
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            folder = Path(scratch) / "images"
            folder.mkdir()
            files = [
                write_image(folder / f"{row:06d}", image).name for row, image in enumerate(images)
            ]
            write_table(
                frame.assign(file_name=files)[["file_name", *frame]], folder / "metadata.csv"
            )
            if path.exists():
                path.rmdir()
            folder.replace(path)
