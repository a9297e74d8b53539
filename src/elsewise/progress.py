"""Progress bars, on a terminal or in a notebook and nowhere else."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. Nested bars share one display."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield lambda share: None
        return
    with ExitStack() as stack:
        if (display := _display.get()) is None:
            label = TextColumn("{task.description}", markup=False)
            columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
            display = stack.enter_context(
                Progress(*columns, console=console, transient=True, refresh_per_second=4)
            )
            stack.callback(_display.reset, _display.set(display))
        task = display.add_task(description, total=1)
        stack.callback(display.remove_task, task)
        yield lambda share: display.update(task, completed=share)
