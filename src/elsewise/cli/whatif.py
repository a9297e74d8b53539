"""`elsewise whatif`: counterfactuals for the rows of a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from elsewise.cli.arguments import (
    DataOptions,
    DataPath,
    DeviceName,
    ModelPath,
    Seed,
    with_data_options,
)
from elsewise.cli.files import check_data, check_model, check_output, load_model
from elsewise.errors import InputError


@with_data_options
def whatif(
    data_options: DataOptions,
    model: ModelPath,
    data: DataPath,
    do: Annotated[list[str], typer.Option(help="NAME=VALUE, or +=, -=, *= a number. Repeatable.")],
    draws: Annotated[int | None, typer.Option(help="Answers for each row.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv, .tsv, .npz or .h5ad file, or a folder for images."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="Of a folder's files: png, tiff, nifti or dicom.")
    ] = None,
    tile: Annotated[
        bool, typer.Option("--tile", help="Edit images larger than the model's, patch by patch.")
    ] = False,
    seed: Seed = 0,
    device: DeviceName = "auto",
) -> None:
    """Say what each row of DATA would have been. Without --out, prints CSV.

    Example: elsewise whatif cars.safetensors cars.csv --do weight-=500 --out lighter.csv
    """
    check_model(model)
    check_data(data)
    if out is not None:
        check_output(out, model, data, is_folder=not out.suffix)

    from elsewise.cli.parsing import parse_settings
    from elsewise.data.dataset import labelled_frame
    from elsewise.io.tables import table_text
    from elsewise.io.writers import check_destination, with_targets_listed, write

    fitted = load_model(model, device)
    settings = parse_settings(do, fitted.kinds)
    cases = data_options.cases_for(fitted, data)
    kinds = {name: cases.kind(name) for name in cases.names if name not in cases.to_frame()}
    arrays = kinds | {name: kind for name, kind in fitted.kinds.items() if kind.is_array}
    if out is not None:
        check_destination(out, arrays, format)
    elif format is not None:
        raise InputError("--format needs --out, the folder to write.")
    result: Any = fitted.counterfactual(cases, settings, draws=draws, seed=seed, tile=tile)
    if (smallest := result.effective_sample_size.min()) < float("inf"):
        typer.echo(
            f"Missing values were inferred; smallest effective sample size {smallest:.0f}.",
            err=True,
        )
    if out is not None:
        write(result, out, format)
        typer.echo(f"Saved {len(result):,} rows to {out}")
        return
    typer.echo(table_text(labelled_frame(with_targets_listed(result))), nl=False)
    if arrays:
        typer.echo(f"Add --out FOLDER or --out FILE.npz to keep {', '.join(arrays)}.", err=True)
