"""A mechanism's settings as plain data, for a file."""

import inspect
import math
from typing import Any

import numpy as np
import torch

from elsewise.mechanisms.base import Mechanism

# JSON has no such values, so each is saved as {tag: content}.
_DECODERS = {
    "float": float,
    "tuple": lambda items: tuple(map(from_json, items)),
    "dict": lambda pairs: {from_json(key): from_json(value) for key, value in pairs},
    "array": lambda parts: np.array(from_json(parts[1]), parts[0]),
    "tensor": lambda array: torch.from_numpy(from_json(array)),
}
CODE = {"code": None}
"""Stands for a function, or any other object that only the user's program can make."""


def constructor_settings(mechanism: Mechanism) -> dict[str, Any]:
    """Every argument of the call that made it, by name, defaults included."""
    arguments, options = mechanism._constructor_call
    signature = inspect.signature(mechanism.__init__)  # type: ignore[misc]
    bound = signature.bind(*arguments, **options)
    bound.apply_defaults()
    settings: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_catch_all = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        settings |= value if is_catch_all else {name: value}
    return settings


def constructed(cls: type[Mechanism], settings: dict[str, Any]) -> Mechanism:
    """The reverse of `constructor_settings`."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    options, arguments = dict(settings), []
    has_star = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments += options.pop(parameter.name, ())
        elif parameter.kind is parameter.POSITIONAL_ONLY or (
            has_star and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ):
            arguments.append(options.pop(parameter.name))
    return cls(*arguments, **options)


def to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return to_json(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [to_json(item) for item in value]
    if type(value) is tuple:
        return {"tuple": to_json(list(value))}
    if type(value) is dict:
        return {"dict": [to_json(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, to_json(value.tolist())]}
    if isinstance(value, torch.Tensor):
        return {"tensor": to_json(value.numpy(force=True))}
    return CODE


def from_json(saved: Any) -> Any:
    if isinstance(saved, list):
        return [from_json(item) for item in saved]
    if isinstance(saved, dict):
        ((tag, content),) = saved.items()
        return _DECODERS[tag](content) if tag != "code" else NotImplemented
    return saved


def holds_code(saved: Any) -> bool:
    if isinstance(saved, dict):
        return saved == CODE or holds_code(list(saved.values()))
    return isinstance(saved, list) and any(map(holds_code, saved))
