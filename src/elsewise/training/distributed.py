"""The devices, precision and processes that networks train on, through Lightning Fabric."""

import functools
import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn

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

    here = int(os.environ["LOCAL_WORLD_SIZE"]) if count > 1 else 1
    logger = logging.getLogger("lightning_fabric")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        fabric = Fabric(
            accelerator=best_device().type,
            strategy="ddp" if count > 1 else "auto",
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

    def autocast(self) -> AbstractContextManager[Any]:
        return self.fabric.autocast()

    def of_first(self, value: Value) -> Value:
        """The first process's value, so that all take the same decision."""
        return self.fabric.broadcast(value) if self.count > 1 else value

    def all_agree(self, value: object) -> bool:
        differs = torch.tensor(float(self.of_first(value) != value))
        self.average([differs])
        return not differs

    def align(self, module: nn.Module) -> None:
        """Give every process the first one's weights."""
        if self.count > 1:
            weights = {key: value.cpu() for key, value in module.state_dict().items()}
            module.load_state_dict(self.of_first(weights))

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place. The networks are small, so one message for everything is the fastest."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten().to(self.fabric.device) for tensor in tensors])
            flat = self.fabric.strategy.all_reduce(flat, reduce_op="mean")
            parts = flat.split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))
