"""What the learned mechanisms for single values share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents
from elsewise.mechanisms.base import Mechanism
from elsewise.networks.encoders import perceptron
from elsewise.networks.features import ParentFeatures, is_embedded
from elsewise.randomness import building_layers, torch_generator
from elsewise.training.stage import Stage

MAX_ROWS_AT_ONCE = 50_000
"""Whole-batch fits use a random subset of a longer table."""

_MAX_UNPOOLED_LEVELS = 20


class CorrectedMechanism(Mechanism):
    """A simple form fitted first, and a network on top that stays zero unless it proves itself.

    Attributes:
        pooled: The number of levels of each categorical parent that has many. Each level adds an
            effect, and the effects are drawn towards each other. These are not in `features`.
    """

    min_rows_to_correct: ClassVar[int] = 100
    added_in_version_2: ClassVar[tuple[str, ...]] = ()
    _may_pool = True

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        may_pool = self._may_pool and not any(map(is_embedded, parents.values()))
        self.pooled = {
            parent: len(its_kind.labels)
            for parent, its_kind in parents.items()
            if may_pool and not its_kind.is_ordered and len(its_kind.labels) > _MAX_UNPOOLED_LEVELS
        }
        self.features = ParentFeatures(
            {parent: parents[parent] for parent in parents if parent not in self.pooled}
        )
        self.network = None
        if self.features.size:
            self.network = perceptron(self.features.size, 32, self.correction_size, zero=True)

    @classmethod
    def migrate(
        cls, version: int, settings: dict[str, Any], weights: dict[str, Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        # What version 1 lacks depends on the parents' kinds, which only a built mechanism knows.
        return settings, weights

    def load_state_dict(self, state_dict: Mapping[str, Any], *more: Any, **options: Any) -> Any:
        """Version 1 pooled no category, and answers as before with the newer parts left idle."""
        if self.pooled and len(state_dict.get("features.centre", ())) > self.features.plain_size:
            self._may_pool = False
            with building_layers(torch_generator(0)):
                self.build(self.name, self.kind, self.parent_kinds)
        idle = {
            name: tensor
            for name, tensor in self.state_dict().items()
            if name.startswith(self.added_in_version_2)
        }
        if idle.keys().isdisjoint(state_dict):
            state_dict = {**idle, **state_dict}
        return super().load_state_dict(state_dict, *more, **options)

    @property
    def correction_size(self) -> int:
        raise NotImplementedError

    @property
    def is_corrected(self) -> bool:
        return self.network is not None and bool(self.network[-1].weight.any())  # type: ignore[operator]

    def pooled_codes(self, parents: Parents) -> list[Tensor]:
        return [parents[name].long() for name in self.pooled]

    def correction(self, parents: Parents, count: int) -> Tensor | None:
        """Float64 of shape (count, correction_size), or None where it is all zero."""
        if self.network is None or not (self.training or self.is_corrected):
            return None
        chunks = self.features(parents, count).split(MAX_ROWS_AT_ONCE)
        return torch.cat([self.network(chunk) for chunk in chunks]).double()

    def stages(self, rows: int) -> list[Stage]:
        if self.network is None or (rows < self.min_rows_to_correct and not self.features.embedded):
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
