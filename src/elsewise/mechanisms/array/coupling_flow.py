"""The reference image flow of the deep SCM literature, with an exact likelihood."""

import math
from collections.abc import Mapping

import torch
from torch import Generator, Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError
from elsewise.mechanisms.array.base import ArrayMechanism
from elsewise.mechanisms.array.predictor import training_steps
from elsewise.mechanisms.registry import register
from elsewise.networks.invertible import Autoregressive, Coupling
from elsewise.networks.transforms import normal_log_density
from elsewise.training.stage import Stage

_LARGEST_SIZE = 32 * 32 * 3
_LOGIT_MARGIN = 1e-5


@register("CouplingFlow")
class CouplingFlow(ArrayMechanism):
    """Logit, eight affine couplings, then one autoregressive layer that sees the parents.

    For whole-number pixels `log_prob` is the exact density at the centre of their bins.

    >>> data = ew.Dataset(patients[["age"]], arrays={"panel": patients[["dose", "pressure"]]})
    >>> scm = ew.SCM("age -> panel", {"panel": ew.mechanisms.CouplingFlow()}).fit(data, steps=10)
    >>> scm.counterfactual(data[:3], {"age": 60})["panel"].shape
    (3, 2)
    """

    residual_size = 0

    def __init__(self) -> None:
        super().__init__()

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        if self.size > _LARGEST_SIZE:
            raise InputError(
                f"{name!r} has {self.size} values a row; CouplingFlow takes at most "
                f"{_LARGEST_SIZE}, as its weights grow with the square. Use FlowMatching."
            )
        self.code_size = self.size
        self.uses_logit = kind.dtype in ("uint8", "bool")
        self.couplings = nn.ModuleList(Coupling(self.shape, layer % 2) for layer in range(8))
        self.autoregressive = Autoregressive(self.size, self.features.size)

    def generator_stage(self, rows: int) -> Stage:
        steps = training_steps(rows, 30)
        return Stage(self.loss, self.generator_modules(), steps, 64, 1e-3, heavy=True, name="flow")

    def loss(self, rows: Rows) -> Tensor:
        return (
            -self._log_density(self._dequantised(rows.value, rows.generator), rows.parents)
            / self.size
        )

    def _to_noise(self, value: Tensor, parents: Parents) -> tuple[Tensor, Tensor]:
        scaling = self.standardise.scaling
        if self.uses_logit:
            step = (1 - 2 * _LOGIT_MARGIN) / (self.kind.high + 1)
            share = (scaling.channels_first(value).float() + 0.5) * step + _LOGIT_MARGIN
            x = share.logit()
            log_determinant = (math.log(step) - (share * (1 - share)).log()).flatten(1).sum(1)
        else:
            x, log_determinant = scaling(value), -scaling.spread.log().mean() * self.size
        for coupling in self.couplings:
            x, change = coupling(x)
            log_determinant = log_determinant + change
        noise, change = self.autoregressive(x.flatten(1), self.features(parents, len(x)))
        return noise, log_determinant + change

    def _encode(self, value: Tensor, parents: Parents) -> Tensor:
        return self._to_noise(value, parents)[0]

    def _decode(self, noise: Tensor, parents: Parents) -> Tensor:
        x = self.autoregressive.inverse(noise, self.features(parents, len(noise)))
        x = x.reshape(len(x), *self.shape)
        for coupling in reversed(self.couplings):
            x = coupling.inverse(x)  # type: ignore[operator]
        if not self.uses_logit:
            return self.standardise.scaling.inverse(x)
        share = (torch.sigmoid(x) - _LOGIT_MARGIN) / (1 - 2 * _LOGIT_MARGIN)
        return self.standardise.scaling.users_layout(share * (self.kind.high + 1) - 0.5)

    def _log_density(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        noise, log_determinant = self._to_noise(value, parents)
        return normal_log_density(noise).sum(1) + log_determinant
