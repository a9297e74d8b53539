"""The devices, precision and processes that networks train on, through Lightning Fabric."""

import functools
import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from lightning_fabric import Fabric

Value = TypeVar("Value")


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_precision() -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Emulated bfloat16 is slower than float32, so only native support counts."""
    if torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if is_native else "16-mixed"
    return "bf16-mixed" if torch.cpu._is_avx512_bf16_supported() else "32-true"


@functools.cache
def _fabric(count: int, precision: Any) -> "Fabric":
    # A fit without networks, in one process, never waits for this import.
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
    from lightning_fabric.strategies import DDPStrategy

    here = int(os.environ["LOCAL_WORLD_SIZE"]) if count > 1 else 1
    logger = logging.getLogger("lightning_fabric")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        fabric = Fabric(
            accelerator=best_device().type,
            # A user's loss need not reach every weight.
            strategy=DDPStrategy(find_unused_parameters=True) if count > 1 else "auto",
            devices=here,
            num_nodes=count // here,
            precision=precision,
            plugins=TorchElasticEnvironment() if count > 1 else LightningEnvironment(),
        )
        fabric.launch()
    finally:
        logger.setLevel(level)
    return fabric


@dataclass(frozen=True)
class Workers:
    """This process and, if `count` is above one, the others that run the same fit."""

    count: int = 1

    @classmethod
    def launched(cls) -> "Workers":
        """All that `torchrun` started."""
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        return cls(int(os.environ["WORLD_SIZE"]) if under_torchrun else 1)

    @property
    def fabric(self) -> "Fabric":
        return _fabric(self.count, best_precision())

    @property
    def rank(self) -> int:
        return self.fabric.global_rank if self.count > 1 else 0

    def of_first(self, value: Value) -> Value:
        """The first process's value, so that all take the same decision."""
        return self.fabric.broadcast(value) if self.count > 1 else value

    def all_agree(self, value: object) -> bool:
        return not self.any(self.of_first(value) != value)

    def any(self, holds: bool) -> bool:
        """Whether it holds in any process."""
        if self.count == 1:
            return holds
        return bool(self.fabric.all_reduce(torch.tensor(int(holds)), reduce_op="sum"))

    def align(self, module: nn.Module) -> None:
        """Give every process the first one's weights."""
        if self.count > 1:
            weights = {key: value.cpu() for key, value in module.state_dict().items()}
            module.load_state_dict(self.of_first(weights))


class PlainFabric:
    """Fabric's calls for a small model on the CPU, which should not wait for Fabric's import."""

    device = torch.device("cpu")
    autocast = nullcontext

    def setup(self, module: nn.Module, optimiser: Optimizer) -> tuple[nn.Module, Optimizer]:
        return module, optimiser

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_gradients(self, module: nn.Module, _: Optimizer, **options: Any) -> Tensor:
        return nn.utils.clip_grad_norm_(module.parameters(), **options, foreach=True)
