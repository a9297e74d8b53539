"""A page, written to a file."""

from collections.abc import Iterable
from pathlib import Path

from elsewise.display.html import Displayable, page_html
from elsewise.io.files import write_atomically


def write_page(path: str | Path, title: str, lead: str, parts: Iterable[Displayable]) -> None:
    write_atomically(Path(path), page_html(title, lead, parts).encode())
