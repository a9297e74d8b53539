"""Which device networks run on, and how much it can hold."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

import torch

from elsewise.errors import InputError

Device = str | torch.device
CPU = torch.device("cpu")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Each size factor, and the bytes of memory that it needs.
_SIZE_FACTORS = {2: 0, 4: 20e9, 8: 60e9}


def without_autocast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a fit or a query, which must not take on the precision of the caller's own work."""

    @functools.wraps(function)
    def exact(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with ExitStack() as stack:
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            return function(*arguments, **options)

    return exact


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def resolved_device(device: Device = "auto") -> torch.device:
    """The user's `device=`, checked, and with an index so that it means the same in any thread."""
    if isinstance(device, str) and device == "auto":
        return _default_gpu() if torch.cuda.is_available() else CPU
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(
            f"device must be 'auto' or a PyTorch device, such as 'cpu' or 'cuda:1', not {device!r}."
        ) from None
    if chosen.type == "cpu":
        return CPU
    if chosen == torch.device("cuda") and torch.cuda.is_available():
        chosen = _default_gpu()
    try:
        trial = torch.zeros(1, dtype=torch.float64, device=chosen)
        trial.cpu()
    # Each backend has its own way to say that it is absent.
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"The device '{chosen}' is absent here, or cannot hold float64 ({reason}). Choose "
            "another, such as 'cpu', or leave device out."
        ) from error
    return trial.device


def size_factor(device: Device) -> int:
    """How many times a CPU's width, batch or query size suits `device`: 1, 2, 4 or 8."""
    device = torch.device(device)
    if device.type == "cpu":
        return 1
    memory = total_memory(device)
    return max(factor for factor, needed in _SIZE_FACTORS.items() if memory >= needed)


def total_memory(device: torch.device) -> int:
    """In bytes, or 0 if PyTorch cannot tell. Free memory would change a fit from run to run."""
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return properties(device).total_memory if properties else 0


def _default_gpu() -> torch.device:
    if is_under_torchrun():
        # A scheduler may show each process only the GPU that is meant for it.
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # Asking would start CUDA, which a fit without networks does not need.
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
