"""Self-contained HTML pages, in which users' text stays text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from elsewise.io.files import write_atomically
from elsewise.views.style import data_url


@dataclass
class Section:
    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    table: pd.DataFrame | None = None
    points: Sequence[str] = ()


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("elsewise.views"), autoescape=True)
_TEMPLATES.filters.update(data_url=data_url, cell=_cell)


def rendered(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def sections_html(sections: Sequence[Section]) -> str:
    """A fragment, for a notebook."""
    return rendered("sections.html", sections=sections)


def write_page(path: str | Path, title: str, lead: str, sections: Sequence[Section]) -> None:
    page = rendered("page.html", title=title, lead=lead, sections=sections)
    write_atomically(Path(path), page.encode())
