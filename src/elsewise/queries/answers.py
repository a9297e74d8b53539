"""What a question returns."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import pandas as pd

from elsewise.diagnostics import Diagnostics, recording
from elsewise.errors import spelt_as_in
from elsewise.training.devices import without_autocast

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", bound="Answer")


@dataclass
class Answer:
    """The answer to a question.

    Attributes:
        title: The question, in words.
        table: With the columns estimate, low and high.
        level: The probability that the truth lies between low and high.
        is_curve: Whether the table's rows are points along one quantity.
        diagnostics: The warnings that answering gave.
    """

    title: str
    table: pd.DataFrame
    level: float
    is_curve: bool = False
    diagnostics: Diagnostics = ()

    def plot(self) -> "Figure":
        """Draw the estimates with their intervals.

        Returns:
            A Matplotlib figure.

        >>> ew.dose_response(model, patients, "pressure", "dose").plot().savefig("curve.png")
        """
        from elsewise.display.answers import draw_answer

        return draw_answer(self.title, self.table, self.level, self.is_curve)

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.4g}".format, max_rows=40)
        return f"{self.title}, with {100 * self.level:g}% intervals\n{table}"

    def _repr_html_(self) -> str:
        from elsewise.display.answers import answer_html

        return answer_html(self.title, self.table, self.plot())


def with_diagnostics(question: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It also spells the variables that the question names as the model does."""

    @without_autocast
    @functools.wraps(question)
    def asked(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        given = inspect.signature(question).bind(*arguments, **options)
        known = getattr(given.arguments["model"], "kinds", ())
        for key in given.arguments.keys() & {"outcome", "treatment", "by"}:
            if given.arguments[key] is not None:
                given.arguments[key] = spelt_as_in(given.arguments[key], known)
        with recording() as diagnostics:
            answer = question(*given.args, **given.kwargs)
        answer.diagnostics = tuple(diagnostics)
        return answer

    return asked
