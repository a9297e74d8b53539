"""The `elsewise` program: its commands, and how it shows warnings and errors."""

import signal
import sys
import warnings

import typer

from elsewise.cli.audit import audit
from elsewise.cli.check import check
from elsewise.cli.demo import demo
from elsewise.cli.discover import discover
from elsewise.cli.effect import effect
from elsewise.cli.explore import explore
from elsewise.cli.fit import fit
from elsewise.cli.messages import with_flags
from elsewise.cli.whatif import whatif
from elsewise.errors import InputError, MissingExtra

app = typer.Typer(
    help="Causal what-if questions on images and tables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, fit, whatif, effect, audit, discover, check, explore):
    app.command()(command)


def main() -> None:
    # A kill then unwinds like Ctrl-C, which removes a half-written result.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(
            f"Warning: {with_flags(message)}", err=True
        )
        try:
            app()
        except (InputError, MissingExtra, OSError) as error:
            typer.echo(f"Error: {with_flags(error)}", err=True)
            sys.exit(2)
