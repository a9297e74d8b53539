"""A Dataset to a file or folder that `read` opens."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from elsewise.data.dataset import Dataset, labelled_frame
from elsewise.data.kinds import Image, Kind, Volume
from elsewise.errors import InputError, listing
from elsewise.extras import require
from elsewise.io.files import check_new_folder, check_writable
from elsewise.io.image_files import write_image
from elsewise.io.nifti_files import fits_nifti, write_nifti
from elsewise.io.npz_files import write_npz
from elsewise.io.tables import write_table


def check_destination(path: Path, arrays: Mapping[str, Kind]) -> None:
    """`arrays` has the kinds of the vectors, images and volumes that are to be written."""
    ending = path.suffix.lower()
    is_one_image = len(arrays) == 1 and all(_fits_one_file(kind) for kind in arrays.values())
    if ending == ".npz" or (ending in (".csv", ".tsv") and not arrays):
        check_writable(path)
    elif not ending and is_one_image:
        check_new_folder(path)
        if any(isinstance(kind, Volume) for kind in arrays.values()):
            require("nibabel", "files")
    elif arrays:
        raise InputError(
            f"{path.name} cannot hold {listing(arrays)}. Name an .npz file, or a folder for one "
            "image or volume a row."
        )
    else:
        raise InputError(f"Cannot write a table to {path.name}. End it in .csv, .tsv or .npz.")


def _fits_one_file(kind: Kind) -> bool:
    return isinstance(kind, Image) or (isinstance(kind, Volume) and fits_nifti(kind.shape))


def write_dataset(data: Dataset, path: Path) -> None:
    frame = labelled_frame(data)
    arrays = {name: data[name] for name in data.names if name not in frame}
    check_destination(path, {name: data.kind(name) for name in arrays})
    if path.suffix.lower() == ".npz":
        volumes = [name for name in arrays if isinstance(data.kind(name), Volume)]
        write_npz(path, frame, arrays, volumes, data.affine)
    elif path.suffix:
        write_table(frame, path)
    else:
        (images,) = arrays.values()
        write = write_image if data.affine is None else partial(write_nifti, affine=data.affine)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            folder = Path(scratch) / "images"
            folder.mkdir()
            files = [write(folder / f"{row:06d}", image).name for row, image in enumerate(images)]
            write_table(
                frame.assign(file_name=files)[["file_name", *frame]], folder / "metadata.csv"
            )
            if path.exists():
                path.rmdir()
            folder.replace(path)
