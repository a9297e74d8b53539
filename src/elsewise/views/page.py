"""A page, written to a file."""

from collections.abc import Iterable
from pathlib import Path

from elsewise.io.files import write_atomically
from elsewise.rendering.html import Displayable, page_html


def write_page(path: str | Path, title: str, lead: str, parts: Iterable[Displayable]) -> None:
    write_atomically(Path(path), page_html(title, lead, parts).encode())
