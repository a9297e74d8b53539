"""The command line. Heavy imports wait inside the commands, so that `--help` is quick."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

import elsewise as ew
from elsewise.errors import InputError, MissingExtra, check_known
from elsewise.extras import require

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

    def read(self, path: Path, reader: Callable[..., "ew.Dataset"] | None = None) -> "ew.Dataset":
        from elsewise.cli.options import parse_kinds

        options = {**vars(self), "missing": self.missing or ()}
        return (reader or ew.read)(path, kinds=parse_kinds(options.pop("kind") or ()), **options)

    def cases_for(self, model: Any, path: Path) -> "ew.Dataset":
        from elsewise.io.experiment_files import read_latent_cases

        return self.read(path, read_latent_cases if hasattr(model, "hidden") else None)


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


def _check_output(out: Path, *inputs: Path, is_file: bool = True) -> None:
    from elsewise.io.files import check_writable

    if any(out.resolve() == path.resolve() for path in inputs):
        raise InputError(f"--out {out} would overwrite an input. Choose another name.")
    if is_file:
        check_writable(out)


def _report(result: object, *saved: Path) -> None:
    """Called after saving, so that a closed pipe loses nothing."""
    typer.echo("\n".join([repr(result), *(f"Saved {path}" for path in saved)]))


def _load_model(path: Path) -> Any:
    loaded = ew.load(path)
    if type(loaded) is ew.GraphPosterior:
        raise InputError(
            f"{path} holds graphs, not a fitted model. Run: elsewise fit DATA --graph {path} "
            "--out MODEL"
        )
    return getattr(loaded, "model", loaded)


@app.command()
def demo(
    which: Annotated[str, typer.Argument(help="digits or latent.")] = "digits",
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("elsewise-demo"),
    time_limit: Annotated[float, typer.Option(help="A ceiling on fitting, in seconds.")] = 170,
    rows: Annotated[int, typer.Option(min=50, help="How many images to train on.")] = 4800,
) -> None:
    """Make digit images, fit a model, and write it with a page of counterfactuals.

    Example: elsewise demo latent --out elsewise-demo
    """
    check_known([which], ("digits", "latent"), "the demos")
    typer.echo(
        f"Open {importlib.import_module(f'elsewise.demo.{which}').run(out, time_limit, rows)}"
    )


@reads_data
def fit(
    reading: Reading,
    data: DataPath,
    graph: Annotated[
        str,
        typer.Option(
            help="Such as 'a -> b; a, b -> c'; a DOT, GML or CSV file; or a saved posterior."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The model file to write.")],
    time_limit: TimeLimit = None,
    ensemble: Annotated[int, typer.Option(help="Members, for parameter uncertainty.")] = 1,
    groups: Annotated[str | None, typer.Option(help="A column whose rows stay together.")] = None,
    steps: Annotated[int | None, typer.Option(help="Training steps for each image.")] = None,
    seed: Seed = 0,
) -> None:
    """Fit a structural causal model. If it is interrupted, the same command resumes it.

    Example: elsewise fit cars.csv --graph "weight, year -> mpg" --out cars.safetensors
    """
    from elsewise.training.distributed import Workers

    is_file = os.path.isfile(graph)  # noqa: PTH113 (a long graph is too long for Path.is_file)
    _check_output(out, data, *[Path(graph)] * is_file)
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    options: dict[str, Any] = {"seed": seed, "time_limit": time_limit, "groups": groups}
    options |= {"steps": steps, "checkpoint": checkpoint}
    if checkpoint.exists():
        typer.echo(f"Resuming from {checkpoint}", err=True)
    if graph.lower().endswith(".safetensors") or (is_file and not Path(graph).suffix):
        if not isinstance(posterior := ew.load(graph), ew.GraphPosterior):
            raise InputError(
                f"{graph} holds a fitted model, not graphs. Give a file from `discover`."
            )
        model: Any = posterior.fit(reading.read(data), **options)
    else:
        model = ew.SCM(graph).fit(reading.read(data), ensemble=ensemble, **options)
    # Under torchrun all processes hold the same model, and the first one writes it.
    if not Workers.launched().rank:
        model.save(out)
        checkpoint.unlink(missing_ok=True)
        _report(model, out)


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
    from elsewise.cli.options import parse_settings
    from elsewise.io.tables import table_text
    from elsewise.io.writers import check_destination, labelled_frame, write_dataset

    fitted = _load_model(model)
    settings = parse_settings(do, fitted.kinds)
    arrays = {name: kind.name for name, kind in fitted.kinds.items() if kind.is_array}
    if out is not None:
        _check_output(out, model, data, is_file=False)
        check_destination(out, arrays)
    result = fitted.counterfactual(
        reading.cases_for(fitted, data), settings, draws=draws, seed=seed
    )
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


@reads_data
def discover(
    reading: Reading,
    data: DataPath,
    latent: Annotated[
        bool, typer.Option("--latent", help="Find hidden variables behind vectors or images.")
    ] = False,
    out: Annotated[
        list[Path] | None,
        typer.Option(
            help=(
                "Repeatable: .csv for edges; .png, .dot or .gml for the best graph; .html; else "
                "the posterior."
            )
        ),
    ] = None,
    method: Annotated[
        str, typer.Option(help="auto, exact, mcmc, bcd-nets or decoder-bcd.")
    ] = "auto",
    score: Annotated[str, typer.Option(help="auto, linear or nonlinear.")] = "auto",
    transform: Annotated[
        str, typer.Option(help="auto ranks skewed columns; none leaves them.")
    ] = "auto",
    required: Annotated[str, typer.Option(help="Edges, such as 'a -> b'.")] = "",
    forbidden: Annotated[str, typer.Option(help="Edges, such as 'b -> a'.")] = "",
    tiers: Annotated[
        str, typer.Option(help="Earliest first, such as 'age, sex; dose; outcome'.")
    ] = "",
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Repeatable.")
    ] = None,
    equal_variances: Annotated[
        bool, typer.Option("--equal-variances", help="Assume one noise variance.")
    ] = False,
    mixing: Annotated[str, typer.Option(help="With --latent: auto, linear or neural.")] = "auto",
    time_limit: TimeLimit = None,
    seed: Seed = 0,
) -> None:
    """Find the probable causal graphs.

    Example: elsewise discover cells.csv --intervened target --out graphs.safetensors
    """
    from elsewise.io.experiment_files import read_experiments
    from elsewise.views.exports import export_posterior

    for path in out or ():
        _check_output(path, data)
    if latent and (required or forbidden or tiers or equal_variances):
        raise InputError("--latent takes no --required, --forbidden, --tiers or --equal-variances.")
    if not latent and (mixing != "auto" or time_limit):
        raise InputError("--mixing and --time-limit apply only with --latent.")
    rows = reading.read(data, read_experiments if latent else None)
    check_known(ignore or (), rows.names, "the data")
    rows = rows[[name for name in rows.names if name not in (ignore or ())]]
    shared: dict[str, Any] = {"method": method, "score": score, "seed": seed}
    found: ew.GraphPosterior
    if latent:
        values = rows.to_frame()
        found = ew.discover_latent(
            rows[rows.names[-1]],
            intervened=rows.intervened[list(values)],
            values=values,
            mixing=mixing,
            time_limit=time_limit,
            **shared,
        )
    else:
        levels = [
            [name.strip() for name in tier.split(",")] for tier in tiers.split(";") if tier.strip()
        ]
        found = ew.discover(
            rows,
            transform=transform,
            required=required,
            forbidden=forbidden,
            tiers=levels,
            equal_variances=equal_variances,
            **shared,
        )
    for path in out or ():
        export_posterior(found, path)
    _report(found, *(out or ()))


@reads_data
def check(
    reading: Reading,
    model: ModelPath,
    data: DataPath,
    out: Annotated[Path | None, typer.Option(help="The HTML report to write.")] = None,
    seed: Seed = 0,
) -> None:
    """Test a model on rows that it was not fitted on.

    Example: elsewise check cars.safetensors other-cars.csv --out report.html
    """
    if out is not None:
        _check_output(out, model, data)
    fitted = _load_model(model)
    report = ew.check(fitted, reading.cases_for(fitted, data), seed=seed)
    if out is not None:
        report.save(out)
    _report(report, *([out] if out else ()))


@reads_data
def explore(
    reading: Reading,
    model: ModelPath,
    data: DataPath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8642,
) -> None:
    """Serve a page, on this machine only, that changes a case of DATA as you move sliders.

    Example: elsewise explore elsewise-demo/digits.safetensors elsewise-demo/digits.npz
    """
    for module in ("fastapi", "uvicorn"):
        require(module, "explore")
    from elsewise.explorer.server import serve
    from elsewise.explorer.session import Session

    fitted = _load_model(model)
    session = Session(fitted, reading.cases_for(fitted, data), model.name)
    with contextlib.suppress(KeyboardInterrupt):
        serve(session, port, lambda address: typer.echo(f"Open {address} (Ctrl-C stops it)"))


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            app()
        except (InputError, MissingExtra, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(2)
