"""The devices, precision and processes that networks train on, through Lightning Fabric."""

import functools
import logging
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from elsewise.training.devices import CPU, Device, is_under_torchrun, resolved_device

if TYPE_CHECKING:
    from lightning_fabric import Fabric

Value = TypeVar("Value")


def best_precision(device: torch.device = CPU) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Emulated bfloat16 is slower than float32, so only native support counts."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
        return "bf16-mixed" if is_native else "16-mixed"
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if is_native else "32-true"


@functools.cache
def _fabric(count: int, device: torch.device, precision: Any) -> "Fabric":
    # A fit without networks, in one process, never waits for this import.
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import MixedPrecision, Precision
    from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
    from lightning_fabric.strategies import DDPStrategy, SingleDeviceStrategy

    arithmetic = Precision() if precision == "32-true" else MixedPrecision(precision, device.type)
    if count == 1:
        # The strategy places the tensors. It needs no launch, in which Fabric's CUDA accelerator
        # would change the current GPU.
        return Fabric(
            accelerator="cpu",
            strategy=SingleDeviceStrategy(device),
            devices=1,
            plugins=[LightningEnvironment(), arithmetic],
        )
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    logger = logging.getLogger("lightning_fabric")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        fabric = Fabric(
            accelerator="cuda" if device.type == "cuda" else "cpu",
            # Each process reads only its entry. A user's loss need not reach every weight.
            strategy=DDPStrategy(parallel_devices=[device] * here, find_unused_parameters=True),
            devices=1,
            num_nodes=count // here,
            plugins=[TorchElasticEnvironment(), arithmetic],
        )
        fabric.launch()
    finally:
        logger.setLevel(level)
    return fabric


@dataclass(frozen=True)
class Workers:
    """This process with its device and, if `count` is above one, the others in the same fit."""

    count: int = 1
    device: torch.device = field(default_factory=resolved_device)

    @classmethod
    def launched(cls, device: Device = "auto") -> "Workers":
        """All that `torchrun` started."""
        count = int(os.environ["WORLD_SIZE"]) if is_under_torchrun() else 1
        return cls(count, resolved_device(device))

    @property
    def fabric(self) -> "Fabric":
        with self.communicating():
            return _fabric(self.count, self.device, best_precision(self.device))

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"]) if self.count > 1 else 0

    def warm_up(self) -> None:
        """Import Fabric and start the device, before the time left is divided among stages."""
        torch.zeros(1, device=self.fabric.device)

    def communicating(self) -> AbstractContextManager[Any]:
        """Processes talk through their current GPUs. The user's is put back afterwards."""
        needs_gpu = self.count > 1 and self.device.type == "cuda"
        return torch.cuda.device(self.device) if needs_gpu else nullcontext()

    def of_first(self, value: Value) -> Value:
        """The first process's value, so that all take the same decision."""
        if self.count == 1:
            return value
        with self.communicating():
            return self.fabric.broadcast(value)

    def all_agree(self, value: object) -> bool:
        return not self.any(self.of_first(value) != value)

    def any(self, holds: bool) -> bool:
        """Whether it holds in any process."""
        if self.count == 1:
            return holds
        with self.communicating():
            return bool(self.fabric.all_reduce(torch.tensor(int(holds)), reduce_op="sum"))

    def align(self, module: nn.Module) -> None:
        """Give every process the first one's weights."""
        if self.count > 1:
            weights = {key: value.cpu() for key, value in module.state_dict().items()}
            module.load_state_dict(self.of_first(weights))


class PlainFabric:
    """Fabric's calls for a small model on the CPU, which should not wait for Fabric's import."""

    device = CPU
    autocast = nullcontext

    def setup(
        self, module: nn.Module, optimiser: Optimizer, **_: Any
    ) -> tuple[nn.Module, Optimizer]:
        return module, optimiser

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_gradients(self, module: nn.Module, _: Optimizer, **options: Any) -> Tensor:
        return nn.utils.clip_grad_norm_(module.parameters(), **options, foreach=True)
