"""Writing a file whole or not at all."""

import os
import uuid
from pathlib import Path

from elsewise.errors import InputError


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination before any long work is spent on it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder {path.parent} is missing or read-only.")


def write_atomically(path: Path, content: bytes) -> None:
    check_writable(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
