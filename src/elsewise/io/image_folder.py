"""A folder of images beside a table that names them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from elsewise.data.kinds import Kind
from elsewise.data.large_arrays import allocate
from elsewise.errors import InputError, check_count, listing
from elsewise.io.image_files import image_endings, read_image, resized
from elsewise.progress import progress_bar

LONGEST_SIDE = 1024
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
        if path.name.lower().endswith(endings) and not any(part[0] == "." for part in path.parts)
    ]
    return pd.DataFrame(rows, columns=["file_name", "label"])


def saved_kinds(folder: Path) -> dict[str, Any]:
    """Those that Elsewise wrote beside its results."""
    if not (path := folder / KINDS_FILE).is_file():
        return {}
    saved = json.loads(path.read_text(encoding="utf-8"))
    return {name: Kind.from_json(kind) for name, kind in saved.items()}


def listed_paths(folder: Path, names: pd.Index) -> list[Path]:
    paths = [folder / str(name).replace("\\", "/") for name in names]
    if absent := [name for name, path in zip(names, paths, strict=True) if not path.is_file()]:
        raise InputError(
            f"{folder} lacks the listed files {listing(absent)}. Add them, or remove their rows."
        )
    return paths


def read_images(paths: list[Path], resize: int | tuple[int, ...] | None) -> np.ndarray:
    """All images in one array, which is mapped from a temporary file when it is large."""
    size = None if resize is None else _checked_size(resize)
    images = None
    with progress_bar("Reading images") as report:
        for position, path in enumerate(paths):
            pixels = read_image(path)
            pixels = resized(pixels, *size) if size else pixels
            if images is None:
                _check_side(max(pixels.shape[:2]), f"{path.name} has")
                images = allocate((len(paths), *pixels.shape), pixels.dtype)
            _check_alike(paths[0], images[0], path, pixels)
            images[position] = pixels
            report(position / len(paths))
    assert images is not None
    return images


def resized_images(images: np.ndarray, resize: int | tuple[int, ...]) -> np.ndarray:
    size = _checked_size(resize)
    result = allocate((len(images), *size, *images.shape[3:]), images.dtype)
    for position, pixels in enumerate(images):
        result[position] = resized(pixels, *size)
    return result


def _checked_size(resize: int | tuple[int, ...]) -> tuple[int, int]:
    """The height and width."""
    sides = np.ravel(resize).tolist()
    if len(sides) not in (1, 2):
        raise InputError(f"resize must be one side or (height, width), not {resize!r}.")
    for side in sides:
        check_count(side, "resize")
        _check_side(side, "resize asks for")
    return sides[0], sides[-1]


def _check_side(side: int, subject: str) -> None:
    if side > LONGEST_SIDE:
        raise InputError(
            f"{subject} a side of {side} pixels; the limit is {LONGEST_SIDE}. Use a smaller "
            "resize= (--resize)."
        )


def _check_alike(first_path: Path, first: np.ndarray, path: Path, pixels: np.ndarray) -> None:
    if (first.shape, first.dtype) != (pixels.shape, pixels.dtype):
        remedy = "Convert them to one colour mode and depth."
        if first.shape[:2] != pixels.shape[:2]:
            remedy = "Bring them to one size with resize= (--resize)."
        raise InputError(
            f"{first_path.name} is {first.shape} {first.dtype}, but {path.name} is {pixels.shape} "
            f"{pixels.dtype}. {remedy}"
        )
