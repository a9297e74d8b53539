"""A Dataset to a file or folder that `read` opens."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import pandas as pd

from elsewise.data.conditions import NO_TARGET, conditions_from_targets
from elsewise.data.dataset import Dataset, labelled_frame, with_columns
from elsewise.data.kinds import Image, Kind, Vector, Volume
from elsewise.errors import InputError, listing
from elsewise.extras import require
from elsewise.io.files import check_new_folder, check_writable, replacing_path
from elsewise.io.image_files import write_image
from elsewise.io.image_folder import KINDS_FILE
from elsewise.io.nifti_files import fits_nifti, write_nifti
from elsewise.io.npz_files import write_npz
from elsewise.io.tables import write_table


def check_destination(path: Path, arrays: Mapping[str, Kind]) -> None:
    """`arrays` has the kinds of the vectors, images and volumes that are to be written."""
    ending = path.suffix.lower()
    is_one_image = len(arrays) == 1 and all(_fits_one_file(kind) for kind in arrays.values())
    if ending == ".npz" or (ending in (".csv", ".tsv") and not arrays):
        check_writable(path)
    elif ending == ".h5ad" and [isinstance(kind, Vector) for kind in arrays.values()] == [True]:
        check_writable(path)
        require("anndata", "cells")
    elif not ending and is_one_image:
        check_new_folder(path)
        if any(isinstance(kind, Volume) for kind in arrays.values()):
            require("nibabel", "files")
    elif arrays:
        raise InputError(
            f"{path.name} cannot hold {listing(arrays)}. Name an .npz file, an .h5ad file for one "
            "vector a row, or a folder for one image or volume a row."
        )
    else:
        raise InputError(f"Cannot write a table to {path.name}. End it in .csv, .tsv or .npz.")


def with_targets_listed(data: Dataset) -> Dataset:
    """With a column `intervened`, as `read` takes it, if experiments set anything."""
    if not data.intervened.any(axis=None) or "intervened" in data:
        return data
    targets = conditions_from_targets(data.intervened).replace(NO_TARGET, "")
    return with_columns(data, {"intervened": targets.array})


def write_dataset(data: Dataset, path: Path) -> None:
    """Where the format has room, it keeps the kinds that were declared."""
    columns = data.to_frame()
    arrays = {name: data[name] for name in data.names if name not in columns}
    check_destination(path, {name: data.kind(name) for name in arrays})
    kinds = {name: data.kind(name).to_json() for name in data.names if data.is_declared(name)}
    data = with_targets_listed(data)
    frame = labelled_frame(data)
    if path.suffix.lower() == ".h5ad":
        with replacing_path(path) as scratch:
            data.to_anndata().write_h5ad(scratch)
    elif path.suffix.lower() == ".npz":
        volumes = [name for name in arrays if isinstance(data.kind(name), Volume)]
        write_npz(path, frame, arrays, volumes, data.affine, kinds)
    elif path.suffix:
        write_table(frame, path)
    else:
        with replacing_path(path) as folder:
            _write_folder(folder, frame, data, *arrays)
            scalars = {name: kind for name, kind in kinds.items() if name not in arrays}
            (folder / KINDS_FILE).write_text(json.dumps(scalars), encoding="utf-8")


def _write_folder(folder: Path, frame: pd.DataFrame, data: Dataset, name: str) -> None:
    write = write_image if data.affine is None else partial(write_nifti, affine=data.affine)
    folder.mkdir()
    files = [write(folder / f"{row:06d}", image).name for row, image in enumerate(data[name])]
    write_table(frame.assign(file_name=files)[["file_name", *frame]], folder / "metadata.csv")


def _fits_one_file(kind: Kind) -> bool:
    return isinstance(kind, Image) or (isinstance(kind, Volume) and fits_nifti(kind.shape))
