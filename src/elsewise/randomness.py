"""Random generators, made from a seed and passed down to whatever draws."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from elsewise.errors import InputError

# Discovery on a table never waits for PyTorch, so the functions that need it import it.
if TYPE_CHECKING:
    import torch

_global_generator_lock = threading.RLock()


def derived_seed(seed: int, *labels: object) -> int:
    """A seed of its own for each purpose, so that adding one does not disturb the others."""
    try:
        whole = int(seed)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"seed must be a whole number, such as 0, not {seed!r}.") from None
    return zlib.crc32(repr((whole, *labels)).encode())


def numpy_generator(seed: int, *labels: object) -> np.random.Generator:
    """Never `default_rng(seed)` itself, whose stream may be the one that made the user's data."""
    return np.random.default_rng(derived_seed(seed, *labels))


def random_subset(total: int, count: int, seed: int = 0) -> np.ndarray:
    """At most `count` of the positions below `total`, in order.

    Never every k-th row or the first few: tables are often sorted, or repeat a design.
    """
    if total <= count:
        return np.arange(total)
    return np.sort(numpy_generator(seed, "subset").choice(total, count, replace=False))


def torch_generator(seed: int, *labels: object) -> "torch.Generator":
    """It draws on the CPU, so that a seed means the same on every device."""
    import torch

    return torch.Generator().manual_seed(derived_seed(seed, *labels))


@contextmanager
def as_global(generator: "torch.Generator | None") -> Iterator["torch.Generator"]:
    """Let code that takes no generator draw from this one, and yield the stand-in.

    PyTorch's layers, dropout and distributions draw from its global generator, and so may users'
    mechanisms. One thread at a time borrows it, and leaves it as it was.
    """
    import torch

    if generator is None or generator is torch.default_generator:
        yield torch.default_generator
        return
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with _global_generator_lock, torch.random.fork_rng(gpus):
        torch.default_generator.set_state(generator.get_state())
        if gpus:
            torch.cuda.manual_seed(zlib.crc32(generator.get_state().numpy().tobytes()))
        yield torch.default_generator
        generator.set_state(torch.default_generator.get_state())


@contextmanager
def building_layers(generator: "torch.Generator") -> Iterator[None]:
    """Our layers start from `generator`, and in float32 whatever the user's default dtype is."""
    import torch

    with as_global(generator):
        users_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(users_dtype)
