"""`elsewise demo`: a whole example, from data to a page."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

from elsewise.cli.arguments import DeviceName
from elsewise.errors import check_known
from elsewise.io.files import check_writable


def demo(
    which: Annotated[str, typer.Argument(help="digits or latent.")] = "digits",
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("elsewise-demo"),
    time_limit: Annotated[float, typer.Option(help="A ceiling on fitting, in seconds.")] = 170,
    rows: Annotated[int, typer.Option(min=50, help="How many images to train on.")] = 4800,
    device: DeviceName = "auto",
) -> None:
    """Make digit images, fit a model, and write it with a page of counterfactuals.

    Example: elsewise demo latent --out elsewise-demo
    """
    check_known([which], ("digits", "latent"), "the demos")
    (out := out.expanduser()).mkdir(parents=True, exist_ok=True)
    check_writable(out / f"{which}.html")
    page = importlib.import_module(f"elsewise.demo.{which}").run(out, time_limit, rows, device)
    typer.echo(f"Open {page}")
