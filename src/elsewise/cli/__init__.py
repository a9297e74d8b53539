"""The command line."""

from elsewise.cli.commands import main

__all__ = ["main"]
