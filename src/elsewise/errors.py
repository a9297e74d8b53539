"""How Elsewise refuses bad input and voices doubt."""

import difflib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path

_PACKAGE_FOLDER = f"{Path(__file__).parent}{os.sep}"


class InputError(ValueError):
    """Bad input. The message names the variable, the cause and the remedy."""


class MissingExtra(ImportError):
    """An optional dependency is not installed."""


def warn(message: str) -> None:
    """Warn from the user's own line, however deep in the package the doubt arose."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    ours = [frame.f_code.co_filename.startswith(_PACKAGE_FOLDER) for frame in frames]
    level = len(ours) - ours[::-1].index(True)
    # torch.no_grad wraps some of our entry points.
    while level < len(frames) and frames[level].f_globals.get("__name__", "").startswith("torch."):
        level += 1
    warnings.warn(message, UserWarning, stacklevel=level + 1)


def listing(items: Iterable[object], limit: int = 10) -> str:
    """The first few items, quoted where they are text."""
    shown = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def unknown_name(name: object, known: Iterable[object], where: str) -> InputError:
    """The error for a name that is not among `known`, with the nearest one."""
    names = {str(candidate).casefold(): str(candidate) for candidate in known}
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    return InputError(f"{name!r} is not in {where}.{hint} Known: {listing(names.values(), 20)}.")


def check_known(names: Iterable[object], known: Iterable[object], where: str) -> None:
    candidates = list(known)
    for name in names:
        if name not in candidates:
            raise unknown_name(name, candidates, where)


def check_count(value: object, name: str, minimum: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
