"""`elsewise explore`: the interactive page."""

import contextlib
from typing import Annotated

import typer

from elsewise.cli.arguments import DataOptions, DataPath, DeviceName, ModelPath, with_data_options
from elsewise.cli.files import check_data, check_model, load_model
from elsewise.extras import require


@with_data_options
def explore(
    data_options: DataOptions,
    model: ModelPath,
    data: DataPath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8642,
    device: DeviceName = "auto",
) -> None:
    """Serve a page, on this machine only, that changes a case of DATA as you move sliders.

    Example: elsewise explore elsewise-demo/digits.safetensors elsewise-demo/digits.npz
    """
    check_model(model)
    check_data(data)
    for module in ("fastapi", "uvicorn"):
        require(module, "explore")
    from elsewise.explorer.server import serve
    from elsewise.explorer.session import Session

    fitted = load_model(model, device)
    session = Session(fitted, data_options.cases_for(fitted, data), model.name)
    with contextlib.suppress(KeyboardInterrupt):
        serve(session, port, lambda address: typer.echo(f"Open {address} (Ctrl-C stops it)"))
