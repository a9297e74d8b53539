"""Observations with experiments on latent variables, from a file or an image folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Volume
from elsewise.data.large_arrays import npz_entry
from elsewise.errors import InputError, listing
from elsewise.io.cells import blank_out
from elsewise.io.readers import read, reading
from elsewise.io.reading_options import ReadingOptions

_NO_CONDITIONS = "For latent variables, --condition applies only to an .h5ad file. Leave it out."


def read_experiments(path: Path, **options: Any) -> Dataset:
    """The observation as "x" or "image", and a column of set values for each latent variable."""
    if options.get("kinds"):
        raise InputError("Latent variables are real numbers, so --kind does not apply to them.")
    if path.suffix.lower() == ".h5ad":
        return read(path, **options)
    if path.is_dir():
        data = read(path, **options)
        if isinstance(data.kind("image"), Volume):
            raise InputError(
                f"{path.name} holds volumes. Latent variables are found from vectors or 2-D "
                "images: export one slice a case, or measure features."
            )
        if data.condition is not None:
            raise InputError(_NO_CONDITIONS)
        values = data.to_frame()
        if options.get("intervened") is None:
            was_set = values.notna()
        else:
            was_set = data.intervened[list(values)]
        return Dataset(values.where(was_set), arrays={"image": data["image"]}, intervened=was_set)
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"Latent variables need an .npz or .h5ad file, or a folder, not {path.name}."
        )
    options.pop("kinds", None)
    if options.pop("condition", None) is not None:
        raise InputError(_NO_CONDITIONS)
    if options.pop("intervened", None) or options.pop("control", None):
        raise InputError(f"{path.name} has its own array of targets. Leave --intervened out.")
    reading_options = ReadingOptions(**options)
    reading_options.allow_only(["missing"], path, "an NPZ file")
    return _read_npz_experiments(path, reading_options.missing)


def _read_npz_experiments(path: Path, missing: tuple[str, ...]) -> Dataset:
    with reading(path), np.load(path, allow_pickle=False) as file:
        key = "x" if "x" in file else "image"
        if absent := [name for name in (key, "names", "intervened") if name not in file]:
            raise InputError(
                f"{path.name} lacks {listing(absent)}. It needs x or image, names and intervened, "
                "and may have values."
            )
        x, names, mask = npz_entry(path, key), file["names"].astype(str).ravel(), file["intervened"]
        values = file.get("values", np.full(mask.shape, np.nan))
    if not mask.shape == values.shape == (*x.shape[:1], len(names)):
        raise InputError(
            f"In {path.name}, intervened {mask.shape} and values {values.shape} must have one row "
            f"for each of the {x.shape[:1]} observations and one column for each of the "
            f"{len(names)} names."
        )
    was_set = pd.DataFrame(mask, columns=names)
    return Dataset(
        blank_out(pd.DataFrame(values, columns=names), missing).where(mask != 0),
        arrays={"x" if x.ndim == 2 else "image": x},
        intervened=was_set,
    )


def read_latent_cases(path: Path, **options: Any) -> Dataset:
    """Cases for a latent model: a file made for discovery, or any other with the observation."""
    if path.suffix.lower() == ".npz":
        with reading(path), np.load(path, allow_pickle=False) as file:
            if "names" in file:
                return read_experiments(path, **options)
    data = read(path, **options)
    values = data.to_frame()
    if path.is_dir() and options.get("intervened") is None:
        # Empty cells mark the convention of discovery; a full column is one of readings.
        was_set = values.notna() & values.isna().any()
        return Dataset(
            values, arrays={"image": data["image"]}, intervened=was_set, kinds=options.get("kinds")
        )
    return data
