"""A Dataset to a file or folder that `read` opens."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from elsewise.data.dataset import Dataset, labelled_frame
from elsewise.data.kinds import Image, Kind
from elsewise.errors import InputError, listing
from elsewise.io.files import check_new_folder, check_writable, replacing
from elsewise.io.image_files import write_image
from elsewise.io.tables import write_table


def check_destination(path: Path, arrays: Mapping[str, Kind]) -> None:
    """`arrays` has the kinds of the vectors and images that are to be written."""
    ending = path.suffix.lower()
    is_one_image = len(arrays) == 1 and all(isinstance(kind, Image) for kind in arrays.values())
    if ending == ".npz" or (ending in (".csv", ".tsv") and not arrays):
        check_writable(path)
    elif not ending and is_one_image:
        check_new_folder(path)
    elif arrays:
        raise InputError(
            f"{path.name} cannot hold {listing(arrays)}. Name an .npz file, or a folder for one "
            "image a row."
        )
    else:
        raise InputError(f"Cannot write a table to {path.name}. End it in .csv, .tsv or .npz.")


def write_dataset(data: Dataset, path: Path) -> None:
    frame = labelled_frame(data)
    arrays = {name: data[name] for name in data.names if name not in frame}
    check_destination(path, {name: data.kind(name) for name in arrays})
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
