"""The files that commands read and write. The checks here load no heavy library."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import elsewise as ew
from elsewise.errors import InputError
from elsewise.io.files import (
    check_exists,
    check_new_folder,
    check_replaces_its_like,
    check_writable,
    replacing,
)

_TABLES, _PICTURES = (".csv", ".tsv"), (".png", ".svg", ".pdf")


def check_data(path: Path) -> None:
    check_exists(path.expanduser())


def check_model(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no model file {path}. Check the path.")


def check_output(out: Path, *inputs: Path, is_folder: bool = False, form: str = "") -> None:
    """`form` is "model" or "page" for a result whose name may have any ending."""
    for path in inputs if out.exists() else ():
        if out.samefile(path) or (out.is_file() and path.resolve() in out.resolve().parents):
            raise InputError(f"--out {out} would overwrite an input. Choose another name.")
    if form:
        check_replaces_its_like(out, form)
    if is_folder:
        check_new_folder(out)
    else:
        check_writable(out)


def check_answer_output(out: Path, *inputs: Path) -> None:
    if out.suffix.lower() not in (*_TABLES, *_PICTURES):
        raise InputError(f"--out must end in .csv, .tsv, .png, .svg or .pdf, unlike {out}.")
    check_output(out, *inputs)


def save_answer(table: Any, plot: Callable[[], Any], out: Path) -> None:
    from elsewise.io.tables import write_table

    if (suffix := out.suffix.lower()) in _PICTURES:
        with replacing(out) as file:
            plot().savefig(file, format=suffix[1:])
    else:
        names = [name or "group" for name in table.index.names]
        write_table(table.reset_index(names=names, allow_duplicates=True), out)


def load_model(path: Path, device: str) -> Any:
    loaded = ew.load(path, device=device)
    if type(loaded) is ew.GraphPosterior:
        raise InputError(
            f"{path} holds graphs, not a fitted model. Run: elsewise fit DATA --graph {path} "
            "--out MODEL"
        )
    return getattr(loaded, "model", loaded)


def print_result(result: object, *saved: Path) -> None:
    """Called after saving, so that a closed pipe loses nothing."""
    typer.echo("\n".join([repr(result), *(f"Saved {path}" for path in saved)]))
