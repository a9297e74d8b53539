"""Pictures of answers."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from elsewise.queries.answers import Answer
from elsewise.views.style import BLUE, GREY, literal, panels

_MAX_LABELS = 30


def draw_answer(answer: Answer) -> Figure:
    table = answer.table
    if "variable" in table.index.names:
        table = table.loc[
            table.index.unique(0)[: max(1, _MAX_LABELS // table.index.unique(1).size)]
        ]
    is_crowded = len(table) > _MAX_LABELS and "variable" not in table.index.names
    figure, ((axes,),) = panels(
        1, 1, 6.4, 3.6 if answer.is_curve or is_crowded else 1.5 + 0.3 * len(table)
    )
    if answer.is_curve or is_crowded:
        table = (
            table.sort_index()
            if answer.is_curve
            else table.sort_values("estimate").reset_index(drop=True)
        )
        axes.fill_between(
            table.index, table["low"], table["high"], color=BLUE, alpha=0.2, linewidth=0
        )
        axes.plot(table["estimate"], color=BLUE)
        axes.set_xlabel(
            literal(table.index.name or "cases, from the smallest effect to the largest")
        )
    else:
        places = -np.arange(len(table))
        if "lower_bound" in table:
            axes.hlines(
                places,
                table["lower_bound"],
                table["upper_bound"],
                GREY,
                linewidth=12,
                alpha=0.4,
                label="bounds under any coupling",
            )
            axes.set_xlim(-0.02, 1.02)
            figure.legend(loc="outside lower right", frameon=False)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.hlines(places, table["low"], table["high"], BLUE, linewidth=2)
        axes.plot(table["estimate"], places, "o", color=BLUE)
        labels = [
            ": ".join(map(str, label)) if isinstance(label, tuple) else label
            for label in table.index
        ]
        axes.set_yticks(places, map(literal, labels))
        axes.set(ylim=(-len(table) + 0.4, 0.6), ylabel=literal(table.index.name or ""))
    figure.suptitle(
        literal(textwrap.fill(f"{answer.title} ({100 * answer.level:g}% intervals)", 70)), size=10
    )
    return figure
