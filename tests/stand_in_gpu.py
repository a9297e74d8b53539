"""A GPU's rules without a GPU.

Inside `stand_in_gpu()`, a tensor that is sent to `GPU` stays in the CPU's memory, and its storage
is tagged. What CUDA would refuse then raises `DeviceError`. It covers the calling thread only, and
computes in float32.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 1), torch.device("cpu")

# These take one tensor's values, shape or place from another, wherever that is.
MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
# Elsewhere, a single number on the CPU counts as a Python number.
TAKE_NO_NUMBERS = {"cat", "stack"}


class DeviceError(AssertionError):
    """Not a RuntimeError, which the code under test may catch."""


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def tagged(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().is_on_gpu = True
    return result


def wants_gpu(device):
    device = torch.device(device)
    if device.type != "cpu" and device != GPU:
        raise DeviceError(f"{device} is not the device that was asked for, {GPU}.")
    return device == GPU


def moved(tensor, to_gpu, dtype=None, copy=False, **options):
    copy = copy or to_gpu != is_on_gpu(tensor)
    result = tensor.to(dtype=dtype or tensor.dtype, copy=copy, **options)
    return tagged(result) if to_gpu else result


def to(tensor, *arguments, copy=False, **options):
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor):
        to_gpu = is_on_gpu(arguments[0])
    else:
        to_gpu = is_on_gpu(tensor) if device is None else wants_gpu(device)
    return moved(tensor, to_gpu, dtype, copy, memory_format=layout or torch.preserve_format)


def attribute(name, tensor, value):
    if name == "device" and is_on_gpu(tensor):
        return GPU
    if name in ("is_cuda", "is_cpu"):
        return is_on_gpu(tensor) == (name == "is_cuda")
    return tagged(value) if name == "grad" and is_on_gpu(tensor) else value


def check_together(name, arguments, options):
    """For a call that has some tensor on the GPU."""
    if name in ("numpy", "__array__") and not options.get("force"):
        raise DeviceError("A tensor on the GPU cannot become a NumPy array.")
    if options.get("generator") is not None:
        raise DeviceError(f"{name} on the GPU cannot draw from a generator on the CPU.")
    if name in ("__getitem__", "__setitem__"):
        indices = list(tensors_in(arguments[1]))
        if not is_on_gpu(arguments[0]) and any(is_on_gpu(at) and at.ndim for at in indices):
            raise DeviceError("A tensor on the CPU cannot take indices on the GPU.")
        # Indices may be on the CPU, and to fill a slice is to copy.
        if name == "__getitem__" or not any(at.ndim for at in indices):
            return
        arguments = arguments[0], arguments[2]
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "fill_"
    for position, tensor in enumerate(tensors_in([arguments, *options.values()])):
        is_written = is_in_place and position == 0
        is_number = tensor.ndim == 0 and name not in TAKE_NO_NUMBERS and not is_written
        if not (is_on_gpu(tensor) or is_number):
            raise DeviceError(f"{name} got tensors on both the GPU and the CPU.")


class GpuRules(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name == "__get__":
            value = function(*arguments)
            return attribute(function.__self__.__name__, arguments[0], value)
        if name == "to":
            return to(*arguments, **options)
        if name == "cpu":
            return moved(arguments[0], to_gpu=False)
        if name == "type_as":
            return to(*arguments)
        if name in ("__set__", "_parse_to", "device"):
            return function(*arguments, **options)
        if options.get("device") is not None:
            to_gpu = wants_gpu(options["device"])
            if to_gpu:
                check_together(name, (), options)
            result = function(*arguments, **options | {"device": CPU})
            # Unlike the other factories, it may return what it was given.
            if name in ("as_tensor", "asarray"):
                return moved(result, to_gpu)
            return tagged(result) if to_gpu else result
        inputs = list(tensors_in([arguments, *options.values()]))
        if not any(map(is_on_gpu, inputs)):
            return function(*arguments, **options)
        if name not in MAY_MIX:
            check_together(name, arguments, options)
        result = function(*arguments, **options)
        follows_first = name in MAY_MIX or name in ("__getitem__", "fill_")
        return result if follows_first and not is_on_gpu(inputs[0]) else tagged(result)


@contextmanager
def stand_in_gpu(gigabytes=8):
    """Yields the device to pass as `device=`. Its memory decides `size_factor`."""
    with (
        mock.patch("elsewise.training.distributed.best_precision", return_value="32-true"),
        mock.patch("elsewise.training.devices.total_memory", return_value=gigabytes * 10**9),
        GpuRules(),
    ):
        yield GPU
