"""How Elsewise refuses bad input."""

import difflib
import math
import unicodedata
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the variable, the cause and the remedy.

    >>> try:
    ...     ew.SCM("a -> b -> a")
    ... except ew.InputError as error:
    ...     print(error)
    The graph has a cycle: a -> b -> a. Remove one of its edges.
    """


class MissingExtra(ImportError):
    """An optional dependency is not installed."""


def listing(items: Iterable[object], limit: int = 10) -> str:
    """The first few items, quoted where they are text."""
    shown = [repr(str(item)) if isinstance(item, str) else str(item) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def row_listing(rows: Iterable[object]) -> str:
    rows = list(rows)
    return f"{'row' if len(rows) == 1 else 'rows'} {listing(rows)}"


def normal_name(name: object) -> str:
    """A variable's name as text. An accent can be stored in two ways, and this composes it."""
    return unicodedata.normalize("NFC", str(name))


def spelt_as_in(name: object, known: Iterable[str]) -> str:
    """`normal_name`, unless `known` is from a saved model that stored the accent otherwise."""
    if (text := normal_name(name)).isascii():
        return text
    return next((other for other in known if normal_name(other) == text), text)


def unknown_name(name: object, known: Iterable[object], where: str) -> InputError:
    """The error for a name that is not among `known`, with the nearest one."""
    names = {str(candidate).casefold(): str(candidate) for candidate in known}
    nearest = difflib.get_close_matches(str(name).casefold(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    return InputError(f"{name!r} is not in {where}.{hint} Known: {listing(names.values(), 20)}.")


def check_known(names: Iterable[object], known: Iterable[object], where: str) -> None:
    candidates = known if isinstance(known, dict) else dict.fromkeys(known)
    for name in names:
        if not (isinstance(name, str) and name in candidates) and name not in list(candidates):
            raise unknown_name(name, candidates, where)


def check_count(value: object, name: str, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if value.__index__() > maximum:
        raise InputError(f"{name} can be at most {maximum:,}, not {value.__index__():,}.")


def check_level(level: float) -> None:
    if not (hasattr(level, "__float__") and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
