"""A Morpho-MNIST folder: IDX images and labels beside a table of attributes."""

import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from elsewise.errors import InputError, check_known

_IMAGES = "-images-idx3-ubyte.gz"


def splits_in(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(_IMAGES) for path in folder.glob(f"*{_IMAGES}"))


def read_morphomnist(
    folder: Path, split: str | None, read_table: Callable[[Path], pd.DataFrame]
) -> tuple[pd.DataFrame, np.ndarray]:
    """The attributes with `digit`, and the images. "test" is another name for "t10k"."""
    splits = splits_in(folder)
    split = split or ("train" if "train" in splits else splits[0])
    if split == "test" and split not in splits:
        split = "t10k"
    check_known([split], splits, f"the splits of {folder}")
    images = _read_idx(folder / f"{split}{_IMAGES}")
    digits = _read_idx(folder / f"{split}-labels-idx1-ubyte.gz")
    frame = read_table(folder / f"{split}-morpho.csv")
    if not len(frame) == len(digits) == len(images):
        raise InputError(
            f"The {split!r} files in {folder} disagree: {len(images)} images, {len(digits)} labels "
            f"and {len(frame)} rows of attributes."
        )
    if "index" in frame:
        frame = frame.sort_values("index").drop(columns="index").reset_index(drop=True)
    return frame.assign(digit=digits.astype(np.int64)), images


def _read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    if content[:3] != b"\0\0\x08":
        raise InputError(f"{path} is not an IDX file of bytes. Download it again.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()
