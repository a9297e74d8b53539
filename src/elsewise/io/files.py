"""Checks on paths, and writing a file whole or not at all. It imports no heavy library."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from elsewise.errors import InputError

GRAPH_ENDINGS = (".dot", ".gv", ".gml", ".dagitty", ".csv", ".tsv")


def check_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination before any long work is spent on it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    _check_parent(path)


def check_new_folder(path: Path) -> None:
    """Likewise for a folder that is to be made, or that is empty."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not empty. Name a new folder.")
    _check_parent(path)


def _check_parent(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder {path.parent} is missing or read-only.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is on the disk."""
    check_writable(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
