"""The look that all figures share. None of them touches pyplot's global state."""

import base64
import io
from typing import Any

from matplotlib.figure import Figure

BLUE, ORANGE, GREY, INK = "#2563a8", "#d9772b", "#9aa3ad", "#1f2933"


class Picture(Figure):
    """A figure that shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        return png(self)


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """A figure, and its axes as a 2-D array. The sizes are inches for each panel."""
    figure = Picture(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: object) -> str:
    """Users' text, which Matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130)
    return content.getvalue()


def data_url(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(png(figure)).decode()
