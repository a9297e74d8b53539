"""`elsewise audit`: how a change moves a classifier's answers."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import elsewise as ew
from elsewise.cli.arguments import (
    DataOptions,
    DataPath,
    DeviceName,
    ModelPath,
    Seed,
    with_data_options,
)
from elsewise.cli.files import (
    check_answer_output,
    check_data,
    check_model,
    load_model,
    print_result,
    save_answer,
)
from elsewise.errors import InputError, check_known
from elsewise.io.files import check_exists


@with_data_options
def audit(
    data_options: DataOptions,
    model: ModelPath,
    data: DataPath,
    classifier: Annotated[
        str, typer.Option(help="FILE.py:NAME or MODULE:NAME, of a function or a torch module.")
    ],
    do: Annotated[list[str], typer.Option(help="NAME=VALUE, or +=, -=, *= a number. Repeatable.")],
    versus: Annotated[
        list[str] | None, typer.Option(help="What to compare with; by default, as observed.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="A column to give each subgroup of.")] = None,
    image: Annotated[str | None, typer.Option(help="What it reads, if there are several.")] = None,
    threshold: Annotated[float | None, typer.Option(help="An output decides above this.")] = None,
    level: Annotated[float, typer.Option(help="Of the intervals.")] = 0.9,
    out: Annotated[
        list[Path] | None,
        typer.Option(
            help="A .csv or .tsv table; or a .png, .svg or .pdf of the cases. Repeatable."
        ),
    ] = None,
    seed: Seed = 0,
    device: DeviceName = "auto",
) -> None:
    """Measure how a change to the images of DATA moves a classifier.

    Example: elsewise audit scans.safetensors scans --classifier mine.py:predict --do scanner=B
    """
    check_model(model)
    check_data(data)
    for path in out or ():
        check_answer_output(path, model, data)
    function = _imported(classifier)

    from elsewise.cli.parsing import parse_settings

    fitted = load_model(model, device)
    answer = ew.audit(
        fitted,
        data_options.cases_for(fitted, data),
        function,
        parse_settings(do, fitted.kinds),
        parse_settings(versus or (), fitted.kinds, "--versus"),
        by=by,
        image=image,
        threshold=threshold,
        level=level,
        seed=seed,
    )
    for path in out or ():
        save_answer(answer.table, answer.plot_cases, path)
    print_result(answer, *out or ())


def _imported(text: str) -> Any:
    source, _, name = text.rpartition(":")
    if not source:
        raise InputError(f"Cannot read --classifier {text!r}. Write it like mine.py:predict.")
    if not source.endswith(".py"):
        sys.path.append("")
        try:
            return pkgutil.resolve_name(text)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot import --classifier {text}: {error}.") from error
    check_exists(path := Path(source).expanduser())
    sys.path.append(str(path.parent))
    check_known([name], names := runpy.run_path(str(path)), path.name)
    return names[name]
