"""Optional dependencies, loaded where they are used."""

import importlib
from types import ModuleType

from elsewise.errors import MissingExtra


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of the package's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"This needs {module.split('.')[0]}, from Elsewise's '{extra}' extra. "
            f'In a clone of Elsewise, run: pip install ".[{extra}]"'
        ) from error
