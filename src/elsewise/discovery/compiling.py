"""How discovery's inner loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call, to run without the interpreter's lock, and cache on disk if we can."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:
        # Numba can write neither beside the source nor in a home folder. A shared temporary
        # folder would not do, because its cache holds code that it loads and runs.
        return numba.njit(function, nogil=True)
