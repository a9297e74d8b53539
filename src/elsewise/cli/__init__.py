"""The command line, with one module a command.

Heavy imports wait inside the commands, so that `--help` and a wrong path are answered at once.
"""

from elsewise.cli.program import app, main

__all__ = ["app", "main"]
