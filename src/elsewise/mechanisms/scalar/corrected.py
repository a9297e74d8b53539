"""What the learned mechanisms for single values share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents
from elsewise.mechanisms.base import Mechanism
from elsewise.networks.encoders import perceptron
from elsewise.networks.features import ParentFeatures
from elsewise.training.stage import Stage

MAX_ROWS_AT_ONCE = 50_000
"""Whole-batch fits use an evenly spread subset of a longer table."""


class CorrectedMechanism(Mechanism):
    """A simple form fitted first, and a network on top that stays zero unless it proves itself."""

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        self.features = ParentFeatures(parents)
        self.network = None
        if parents:
            self.network = perceptron(self.features.size, 32, self.correction_size, zero=True)

    @property
    def correction_size(self) -> int:
        raise NotImplementedError

    @property
    def is_corrected(self) -> bool:
        return self.network is not None and bool(self.network[-1].weight.any())  # type: ignore[operator]

    def correction(self, parents: Parents, count: int) -> Tensor | None:
        """Float64 of shape (count, correction_size), or None where it is all zero."""
        if self.network is None or not (self.training or self.is_corrected):
            return None
        chunks = self.features(parents, count).split(MAX_ROWS_AT_ONCE)
        return torch.cat([self.network(chunk) for chunk in chunks]).double()

    def stages(self, rows: int) -> list[Stage]:
        if self.network is None or (rows < 100 and not self.features.embedded):
            return []
        learned = torch.nn.ModuleList([self.features, self.network])
        if self.features.embedded:
            steps = min(4000, max(400, rows // 3))
            return [
                Stage(
                    self.loss,
                    learned,
                    steps,
                    batch_size=64,
                    learning_rate=2e-3,
                    heavy=True,
                    name="network",
                )
            ]
        steps = min(1500, max(400, rows // 5))
        return [
            Stage(
                self.loss,
                learned,
                steps,
                batch_size=256,
                learning_rate=1e-2,
                must_prove=True,
                name="correction",
            )
        ]
