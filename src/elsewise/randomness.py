"""Seeded randomness that leaves the caller's generators alone."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derived_seed(seed: int, *labels: object) -> int:
    """A seed of its own for each purpose, so that adding one does not disturb the others."""
    return zlib.crc32(repr((int(seed), *labels)).encode())


@contextmanager
def seeded(seed: int, *labels: object) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(derived_seed(seed, *labels))
        if devices:
            torch.cuda.manual_seed(derived_seed(seed, *labels))
        yield
