"""The state of an unfinished fit, kept on disk so that it can go on."""

import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from elsewise.diagnostics import FileWarning, warn
from elsewise.errors import InputError
from elsewise.io.files import check_writable
from elsewise.io.model_file import Saved, read_saved, write_saved
from elsewise.training.distributed import Workers

SECONDS_BETWEEN_WRITES = 10.0

Tensors = dict[str, Tensor]


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{key}": tensor for key, tensor in tensors.items()}


def unprefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    start = f"{prefix}/"
    return {
        key.removeprefix(start): tensor for key, tensor in tensors.items() if key.startswith(start)
    }


class Checkpoint:
    """Named states in one file, which only the first process reads and writes.

    Args:
        path: Without one, nothing is kept.
        identity: Of the data and options. A file from any other fit is refused.

    Attributes:
        earlier_seconds: What earlier runs spent on the work that the file holds.
    """

    def __init__(
        self, path: str | Path | None = None, identity: str = "", workers: Workers | None = None
    ) -> None:
        workers = workers or Workers()
        self.path = Path(path).expanduser() if path is not None and not workers.rank else None
        self.identity, self.tensors, self.earlier_seconds = identity, Tensors(), 0.0
        self.started = self.written = time.monotonic()
        refusal = None
        try:
            self._read()
        except InputError as error:
            refusal = str(error)
        refusal, self.tensors, self.earlier_seconds = workers.of_first(
            (refusal, self.tensors, self.earlier_seconds)
        )
        if refusal:
            raise InputError(refusal)

    @property
    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() - self.written > SECONDS_BETWEEN_WRITES

    def get(self, key: str) -> Tensors:
        return unprefixed(key, self.tensors)

    def put(self, key: str, state: Mapping[str, Tensor], *, at_once: bool = False) -> None:
        """Replace everything under `key`. The file follows when it is due."""
        if self.path is None:
            return
        kept = {
            name: tensor for name, tensor in self.tensors.items() if not name.startswith(f"{key}/")
        }
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
        self.tensors = kept | prefixed(key, copies)
        if self.is_due or (at_once and self.path.exists()):
            self._write(self.path)

    def _read(self) -> None:
        if self.path is None:
            return
        check_writable(self.path)
        if self.path.exists():
            try:
                saved = read_saved(self.path)
            except InputError as error:
                raise InputError(
                    f"{self.path} is damaged, or is no checkpoint that this version can resume. "
                    "Delete or move it to start the fit afresh."
                ) from error
            if saved.description.get("identity") != self.identity:
                raise InputError(
                    f"{self.path} is not a checkpoint of this fit: the data, graph or options "
                    "differ. Repeat the earlier fit to resume it, or move that file away."
                )
            self.tensors = {key: torch.tensor(array) for key, array in saved.arrays.items()}
            self.earlier_seconds = saved.description["seconds"]

    def _write(self, path: Path) -> None:
        seconds = self.earlier_seconds + time.monotonic() - self.started
        description = {"type": "Checkpoint", "identity": self.identity, "seconds": seconds}
        arrays = {key: tensor.numpy() for key, tensor in self.tensors.items()}
        try:
            write_saved(path, Saved(description, arrays))
        except (OSError, InputError) as error:
            warn(
                FileWarning(
                    f"Cannot write the checkpoint {path} ({error}). The fit goes on without it."
                )
            )
        self.written = time.monotonic()
