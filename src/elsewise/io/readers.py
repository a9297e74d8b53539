"""`read`: a path to a Dataset."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from elsewise.data.conditions import NO_TARGET, mask_from_targets
from elsewise.data.dataset import Dataset
from elsewise.data.kind_inference import Guide, are_counts, declares_labels
from elsewise.data.kinds import Counts, Mask
from elsewise.diagnostics import DataWarning, warn
from elsewise.errors import InputError, check_known
from elsewise.io.anndata_files import EXPRESSION, read_h5ad
from elsewise.io.cells import Labels, blank_out
from elsewise.io.dicom_files import is_dicom
from elsewise.io.files import check_exists
from elsewise.io.image_files import resized
from elsewise.io.image_folder import (
    class_subfolders,
    file_column_of,
    find_metadata,
    listed_paths,
    saved_kinds,
)
from elsewise.io.image_stacks import checked_size, read_stack
from elsewise.io.morphomnist import read_morphomnist, splits_in
from elsewise.io.nifti_files import is_nifti
from elsewise.io.npz_files import read_npz
from elsewise.io.reading_options import PARQUET_ENDINGS, ReadingOptions, table_format
from elsewise.io.tables import TEXT_ENDINGS, WORKBOOK_ENDINGS


@dataclass
class _Contents:
    """`kinds` are those that the format itself states."""

    frame: pd.DataFrame
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    kinds: dict[str, Any] = field(default_factory=dict)
    affine: np.ndarray | None = None
    features: dict[str, list[str]] = field(default_factory=dict)


def read(
    path: str | Path,
    *,
    split: str | None = None,
    intervened: str | None = None,
    condition: str | None = None,
    kinds: Mapping[str, Any] | None = None,
    missing: Collection[str] = (),
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    metadata: str | Path = "metadata.csv",
    file_column: str | Mapping[str, str] = "file_name",
    resize: int | tuple[int, ...] | None = None,
    control: str | None = None,
    layer: str | None = None,
    not_missing: Collection[str] = (),
) -> Dataset:
    """Read CSV, Excel, Parquet, NPZ, AnnData, or a folder of images, volumes or Morpho-MNIST.

    An option that does not apply to the file at hand is refused.

    Args:
        path: The file or folder. A file's ending tells its format.
        split: Which part of a folder to read, such as "train".
        intervened: The column that lists each row's experimental targets, joined by `+`.
        condition: The column that says which experiment or batch each row is from. It is not a
            variable. It may be the same column as `intervened`.
        kinds: Name to kind, as for `Dataset`. The kinds of the other variables are inferred.
        missing: Words or numbers that mean missing in a column. In text tables and workbooks,
            an empty cell, NA, N/A, NaN, null and `?` always do.
        decimal: The decimal mark, "." or ",", where a text table or workbook alone cannot tell.
        encoding: The encoding of a text table that is not UTF-8.
        sheet: The sheet to read, in a workbook that has several.
        metadata: An image folder's table, with one row an image.
        file_column: That table's column of file names, which becomes the row index. For several
            arrays a row, each one's name to its column. A listed folder is a DICOM series.
        resize: The side, or (height, width), to bring every image of a folder to. For volumes,
            one side or three.
        control: A word in the `intervened` column that means no target, alone or as in "A+ctrl".
        layer: The layer of an .h5ad file to read in place of its X, or "raw".
        not_missing: Words such as "NA" that are labels in this table.

    Returns:
        A `Dataset`. A folder's images or volumes are its variable "image". Volumes are turned to
        RAS orientation, and the data's `affine` says where they lie. An .h5ad file's matrix is the
        vector "expression", and its column of targets stays a variable too.

    >>> pd.DataFrame({"dose": [0.5, "lost"], "visits": [3, 0]}).to_csv("trial.csv", index=False)
    >>> ew.read("trial.csv", missing=["lost"], kinds={"visits": "count"})
    Dataset of 2 rows
      dose: positive
      visits: count
    """
    path, kinds = Path(path).expanduser(), dict(kinds or {})
    labelled = {
        str(name): getattr(declared, "labels", ())
        for name, declared in kinds.items()
        if declares_labels(declared)
    }
    labelled |= {name: () for name in (intervened, condition) if name is not None}
    if control is not None and intervened is None:
        raise InputError("control needs intervened= (--intervened), the column that it occurs in.")
    # A fitted model's kinds guide the reading, but it need not have all its variables here.
    kinds = {name: declared for name, declared in kinds.items() if not isinstance(declared, Guide)}
    options = ReadingOptions(
        split=split,
        missing=_words(missing),
        not_missing=_words(not_missing),
        layer=layer,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        metadata=str(metadata),
        file_column=file_column,
        resize=resize,
    )
    with reading(path):
        if not path.is_dir():
            contents = _read_file(path, options, labelled)
        elif splits_in(path):
            contents = _read_morphomnist(path, options, labelled)
        else:
            contents = _read_image_folder(path, options, labelled, kinds)
            kinds = {name: kinds[name] for name in kinds if name not in contents.arrays}
    frame, arrays, kinds = contents.frame, contents.arrays, contents.kinds | kinds
    mask = None
    if intervened is not None:
        check_known([intervened], frame.columns, f"the columns of {path.name}")
        targets, words = frame[intervened], [*options.missing, *filter(None, [control])]
        variables = [
            name for name in (*frame.columns, *arrays) if name not in (condition, intervened)
        ]
        mask = mask_from_targets(targets, variables, words, allows_others=bool(contents.features))
        if condition == intervened or contents.features:
            frame[intervened] = targets.astype(object).fillna(control or NO_TARGET)
        else:
            frame = frame.drop(columns=intervened)
    elif "intervened" in frame and condition != "intervened":
        warn(
            DataWarning(
                f"{path.name} has a column 'intervened', which is read as ordinary data. If it "
                "lists each row's targets, pass intervened='intervened' (--intervened intervened)."
            )
        )
    return Dataset(
        frame,
        arrays=arrays,
        intervened=mask,
        kinds=kinds,
        affine=contents.affine,
        condition=condition,
        features=contents.features,
    )


def _words(given: Collection[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what file libraries raise into an InputError that names the file."""
    check_exists(path)
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _read_file(path: Path, options: ReadingOptions, labelled: Labels) -> _Contents:
    ending = path.suffix.lower()
    if path.name.lower().endswith((*TEXT_ENDINGS, *WORKBOOK_ENDINGS, *PARQUET_ENDINGS, ".jsonl")):
        allowed, form = table_format(path)
        options.allow_only(allowed, path, form)
        return _Contents(options.read_table(path, labelled))
    if ending == ".npz":
        options.allow_only(["missing"], path, "an NPZ file")
        frame, arrays, kinds, affine = read_npz(path)
        return _Contents(blank_out(frame, options.missing, labelled), arrays, kinds, affine)
    if ending == ".h5ad":
        options.allow_only(["missing", "layer"], path, "an AnnData file")
        frame, matrix, features = read_h5ad(path, options.layer)
        kinds = {EXPRESSION: Counts.name} if are_counts(matrix) else {}
        frame = blank_out(frame, options.missing, labelled)
        return _Contents(frame, {EXPRESSION: matrix}, kinds, features={EXPRESSION: features})
    if is_nifti(path) or is_dicom(path):
        raise InputError(
            f"{path.name} is one {'volume' if is_nifti(path) else 'DICOM file'}. List it in a "
            "metadata.csv beside it, under file_name, and read the folder."
        )
    raise InputError(f"Cannot read {path.name}. Save it as .csv, .xlsx, .parquet, .npz or .h5ad.")


def _read_morphomnist(path: Path, options: ReadingOptions, labelled: Labels) -> _Contents:
    allowed = ["split", "resize", "missing", "not_missing", "decimal", "encoding"]
    options.allow_only(allowed, path, "a Morpho-MNIST folder")
    read_table = partial(options.read_table, labelled=labelled)
    frame, images = read_morphomnist(path, options.split, read_table)
    if options.resize is not None:
        size = checked_size(options.resize, 2)
        images = np.stack([resized(image, *size) for image in images])
    return _Contents(frame, {"image": images}, {"digit": "categorical"})


def _read_image_folder(
    path: Path, options: ReadingOptions, labelled: Labels, declared: Mapping[str, Any]
) -> _Contents:
    folder, columns = path / (options.split or ""), options.file_columns
    table, saved = find_metadata(folder, options.metadata), saved_kinds(folder)
    written = [name for name, kind in saved.items() if kind.is_array]
    if written and options.file_column == "file_name":
        columns = {written[0]: "file_name"} | {name: file_column_of(name) for name in written[1:]}
    if table is None:
        options.allow_only(["split", "resize"], folder, "a folder with a subfolder for each class")
        frame, saved = class_subfolders(folder), {"label": "categorical"}
    else:
        allowed, form = table_format(table)
        options.allow_only([*allowed, "split", "metadata", "file_column", "resize"], table, form)
        known = {name: kind.labels for name, kind in saved.items() if kind.has_labels}
        frame = options.read_table(table, {**known, **labelled})
    spelt = {name.casefold().replace(" ", "_"): name for name in frame}
    frame = frame.rename(columns={spelt.get(one.casefold(), one): one for one in columns.values()})
    where = f"{options.metadata} (name its column of files with file_column=)"
    check_known(listed := list(columns.values()) or ["file_name"], frame.columns, where)
    paths = {name: listed_paths(folder, frame[column]) for name, column in columns.items()}
    frame = frame.set_index(listed[0]).drop(columns=listed[1:], errors="ignore")
    contents = _Contents(frame, kinds={name: saved[name] for name in saved if name in frame})
    masks = {name: Mask(kind.of) for name, kind in saved.items() if isinstance(kind, Mask)}
    first = None
    for name, files in paths.items():
        stack = read_stack(name, files, options.resize, declared.get(name, masks.get(name)), first)
        first = first or stack.first
        contents.arrays[name], contents.kinds[name] = stack.pixels, stack.kind
        contents.affine = stack.affine if contents.affine is None else contents.affine
    return contents
