"""Seeded randomness that leaves the caller's generators alone."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def derived_seed(seed: int, *labels: object) -> int:
    """A seed of its own for each purpose, so that adding one does not disturb the others."""
    return zlib.crc32(repr((int(seed), *labels)).encode())


def numpy_generator(seed: int, *labels: object) -> np.random.Generator:
    """Never `default_rng(seed)` itself, whose stream may be the one that made the user's data."""
    return np.random.default_rng(derived_seed(seed, *labels))


@contextmanager
def seeded(seed: int, *labels: object) -> Iterator[None]:
    import torch  # Discovery on a table never waits for it.

    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(derived_seed(seed, *labels))
        if devices:
            torch.cuda.manual_seed(derived_seed(seed, *labels))
        yield
