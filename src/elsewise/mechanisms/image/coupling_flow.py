"""The reference image flow of the deep SCM literature, with an exact likelihood."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Generator, Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError
from elsewise.mechanisms.image.base import ArrayMechanism
from elsewise.mechanisms.image.predictor import training_steps
from elsewise.mechanisms.image.verdicts import Verdict
from elsewise.mechanisms.registry import register
from elsewise.networks.encoders import hidden_matrices
from elsewise.networks.invertible import Autoregressive, Coupling
from elsewise.stats.transforms import normal_log_density
from elsewise.training.budget import Budget
from elsewise.training.stage import Stage

_LARGEST_SIZE = 32 * 32 * 3
_LOGIT_MARGIN = 1e-5
# Keeps whitening from blowing up what never varies, such as the sum of a category's indicators.
_LEAST_VARIANCE = 0.02


@register("CouplingFlow", version=3)
class CouplingFlow(ArrayMechanism):
    """Logit, eight affine couplings, then one autoregressive layer, all steered by the parents.

    For whole-number pixels `log_prob` is the exact density at the centre of their bins.

    Args:
        conditional_couplings: False is the published form, whose couplings do not see the parents.
            It takes far longer to tell the effects of correlated parents apart.

    >>> data = ew.Dataset(patients[["age"]], arrays={"panel": patients[["dose", "pressure"]]})
    >>> scm = ew.SCM("age -> panel", {"panel": ew.mechanisms.CouplingFlow()}).fit(data, steps=10)
    >>> scm.counterfactual(data[:3], {"age": 60})["panel"].shape
    (3, 2)
    """

    kinds = ("image", "vector")
    residual_size = 0
    whitening: Tensor

    def __init__(self, conditional_couplings: bool = True) -> None:
        if not isinstance(conditional_couplings, bool):
            raise InputError(
                f"conditional_couplings must be True or False, not {conditional_couplings!r}."
            )
        super().__init__(conditional_couplings=conditional_couplings)

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        if self.size > _LARGEST_SIZE:
            raise InputError(
                f"{name!r} has {self.size} values a row; CouplingFlow takes at most "
                f"{_LARGEST_SIZE}, as its weights grow with the square. Use FlowMatching."
            )
        self.code_size = self.size
        self.uses_logit = kind.dtype in ("uint8", "bool")
        context = self.features.size if self.settings["conditional_couplings"] else 0
        self.couplings = nn.ModuleList(
            Coupling(self.shape, layer % 2, context) for layer in range(8)
        )
        self.autoregressive = Autoregressive(self.size, self.features.size)
        self.register_buffer("whitening", torch.eye(self.features.plain_size))

    def start(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        super().start(train, held_out, budget)
        # Gradient descent is slow to tell the effects of correlated parents apart.
        columns = self.features.of(train.at_most(50_000))
        variances, directions = torch.linalg.eigh(columns.T @ columns / len(columns))
        self.whitening.copy_(
            directions / variances.clamp(min=_LEAST_VARIANCE).sqrt() @ directions.T
        )

    @classmethod
    def migrate(
        cls, version: int, settings: dict[str, Any], weights: dict[str, Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The `settings` and `weights` of `version` 1, which did not whiten, or 2."""
        if version == 2:
            shares, others = weights["edit_scores"][:, :1], len(Verdict._fields) - 1
            scores = nn.functional.pad(shares, (0, others), value=torch.nan)
            return settings, weights | {"edit_scores": scores}
        unused = {f"standardise.{key}" for key in ("weights", "limits", "leftover", "pose")}
        kept = {key.removeprefix("standardise."): weights[key] for key in weights.keys() - unused}
        scalar_parents = len(weights.get("predictor.centre", ()))
        return {"conditional_couplings": False} | settings, kept | {
            "whitening": torch.eye(len(weights["features.centre"])),
            "edit_scores": torch.full((scalar_parents, 2), torch.nan),
        }

    def generator_stages(self, rows: int) -> list[Stage]:
        steps = training_steps(rows, 30, 32)
        modules = nn.ModuleList([self.features, self.couplings, self.autoregressive])
        matrices = hidden_matrices(self.couplings)
        return [Stage(self.loss, modules, steps, 32, 1e-3, matrices, heavy=True, name="flow")]

    def loss(self, rows: Rows) -> Tensor:
        return (
            -self._log_density(self._dequantised(rows.value, rows.generator), rows.parents)
            / self.size
        )

    def _context(self, parents: Parents, count: int) -> Tensor:
        plain, learned = self.features(parents, count).tensor_split([len(self.whitening)], 1)
        return torch.cat([plain @ self.whitening, learned], 1)

    def _to_noise(self, value: Tensor, parents: Parents) -> tuple[Tensor, Tensor]:
        context = self._context(parents, len(value))
        scaling = self.scaling
        if self.uses_logit:
            step = (1 - 2 * _LOGIT_MARGIN) / (self.kind.high + 1)
            share = (scaling.channels_first(value).float() + 0.5) * step + _LOGIT_MARGIN
            x = share.logit()
            log_determinant = (math.log(step) - (share * (1 - share)).log()).flatten(1).sum(1)
        else:
            x, log_determinant = scaling(value), scaling.log_determinant()
        for coupling in self.couplings:
            x, change = coupling(x, context)
            log_determinant = log_determinant + change
        noise, change = self.autoregressive(x.flatten(1), context)
        return noise, log_determinant + change

    def _encode(self, value: Tensor, parents: Parents) -> Tensor:
        return self._to_noise(value, parents)[0]

    def _decode(self, noise: Tensor, parents: Parents) -> Tensor:
        context = self._context(parents, len(noise))
        x = self.autoregressive.inverse(noise, context)
        x = x.reshape(len(x), *self.shape)
        for coupling in reversed(self.couplings):
            x = coupling.inverse(x, context)  # type: ignore[operator]
        if not self.uses_logit:
            return self.scaling.inverse(x)
        share = (torch.sigmoid(x) - _LOGIT_MARGIN) / (1 - 2 * _LOGIT_MARGIN)
        return self.scaling.users_layout(share * (self.kind.high + 1) - 0.5)

    def _log_density(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        noise, log_determinant = self._to_noise(value, parents)
        return normal_log_density(noise).sum(1) + log_determinant
