"""The command line. Heavy imports wait inside the commands, so that `--help` is quick."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

import elsewise as ew
from elsewise.errors import InputError, MissingExtra

app = typer.Typer(
    help="Causal what-if questions on images and tables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DataPath = Annotated[
    Path, typer.Argument(metavar="DATA", help="A table, NPZ file or image folder.")
]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A file written by `fit`.")]
Seed = Annotated[int, typer.Option(help="Seeds every random choice.")]
TimeLimit = Annotated[float | None, typer.Option(help="A ceiling on fitting, in seconds.")]


@dataclass
class Reading:
    """The options of every command that reads DATA."""

    intervened: Annotated[str | None, typer.Option(help="The column of each row's targets.")] = None
    kind: Annotated[
        list[str] | None, typer.Option(help="NAME=KIND, NAME=LOW:HIGH or 'NAME=A<B<C'.")
    ] = None
    split: Annotated[str | None, typer.Option(help="The part of a folder, such as train.")] = None
    missing: Annotated[list[str] | None, typer.Option(help="A further word for missing.")] = None
    decimal: Annotated[str | None, typer.Option(help="The decimal mark: . or ,")] = None
    encoding: Annotated[str, typer.Option(help="Of a text file.")] = "utf-8-sig"
    sheet: Annotated[str | None, typer.Option(help="Of a workbook.")] = None
    metadata: Annotated[str, typer.Option(help="An image folder's table.")] = "metadata.csv"
    file_column: Annotated[str, typer.Option(help="Its column of file names.")] = "file_name"
    resize: Annotated[int | None, typer.Option(help="Make every image a square of this side.")] = (
        None
    )

    def read(self, path: Path) -> "ew.Dataset":
        from elsewise.options import parse_kinds

        options = {**vars(self), "missing": self.missing or ()}
        return ew.read(path, kinds=parse_kinds(options.pop("kind") or ()), **options)


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Register a command whose first parameter gathers the `Reading` options."""
    own, shared = (
        list(inspect.signature(source).parameters.values()) for source in (command, Reading)
    )

    @functools.wraps(command)
    def run(**options: Any) -> None:
        command(
            Reading(**{field.name: options.pop(field.name) for field in fields(Reading)}), **options
        )

    run.__signature__ = inspect.Signature(own[1:] + shared)  # type: ignore[attr-defined]
    return app.command()(run)


def _check_output(out: Path, *inputs: Path) -> None:
    from elsewise.data.files import check_writable

    if any(out.resolve() == path.resolve() for path in inputs):
        raise InputError(f"--out {out} would overwrite an input. Choose another name.")
    if out.suffix:
        check_writable(out)


def _load_model(path: Path) -> Any:
    return ew.load(path)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("elsewise-demo"),
    time_limit: Annotated[float, typer.Option(help="A ceiling on fitting, in seconds.")] = 170,
    rows: Annotated[int, typer.Option(min=50, help="How many images to train on.")] = 4800,
) -> None:
    """Make digit images, fit a model, and write it with a page of counterfactuals.

    Example: elsewise demo --out elsewise-demo
    """
    from elsewise.demo import digits

    typer.echo(f"Open {digits.run(out, time_limit, rows)}")


@reads_data
def fit(
    reading: Reading,
    data: DataPath,
    graph: Annotated[
        str, typer.Option(help="Such as 'a -> b; a, b -> c', or a DOT, GML or CSV file.")
    ],
    out: Annotated[Path, typer.Option(help="The model file to write.")],
    time_limit: TimeLimit = None,
    ensemble: Annotated[int, typer.Option(help="Members, for parameter uncertainty.")] = 1,
    groups: Annotated[str | None, typer.Option(help="A column whose rows stay together.")] = None,
    seed: Seed = 0,
) -> None:
    """Fit a structural causal model.

    Example: elsewise fit cars.csv --graph "weight, year -> mpg" --out cars.safetensors
    """
    from elsewise.data.files import check_writable

    _check_output(out, data)
    check_writable(out)
    model = ew.SCM(graph).fit(
        reading.read(data), seed=seed, time_limit=time_limit, ensemble=ensemble, groups=groups
    )
    model.save(out)
    typer.echo(f"{model!r}\nSaved to {out}")


@reads_data
def whatif(
    reading: Reading,
    model: ModelPath,
    data: DataPath,
    do: Annotated[list[str], typer.Option(help="NAME=VALUE, or +=, -=, *= a number. Repeatable.")],
    draws: Annotated[int | None, typer.Option(help="Answers for each row.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .csv, .tsv or .npz file, or a folder for images.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Say what each row of DATA would have been. Without --out, prints CSV.

    Example: elsewise whatif cars.safetensors cars.csv --do weight-=500 --out lighter.csv
    """
    from elsewise.data.tables import table_text
    from elsewise.data.writers import check_destination, labelled_frame, write_dataset
    from elsewise.options import parse_settings

    fitted = _load_model(model)
    settings = parse_settings(do, fitted.kinds)
    arrays = {name: kind.name for name, kind in fitted.kinds.items() if kind.is_array}
    if out is not None:
        _check_output(out, model, data)
        check_destination(out, arrays)
    result = fitted.counterfactual(reading.read(data), settings, draws=draws, seed=seed)
    if (smallest := result.effective_sample_size.min()) < float("inf"):
        typer.echo(
            f"Missing values were inferred; smallest effective sample size {smallest:.0f}.",
            err=True,
        )
    if out is not None:
        write_dataset(result, out)
        typer.echo(f"Saved {len(result):,} rows to {out}")
        return
    typer.echo(table_text(labelled_frame(result)), nl=False)
    if arrays:
        typer.echo(f"Add --out FOLDER or --out FILE.npz to keep {', '.join(arrays)}.", err=True)


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            app()
        except (InputError, MissingExtra, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(2)
