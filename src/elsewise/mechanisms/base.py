"""The protocol that every mechanism follows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.mechanisms.scalar.transforms import normal_log_density

Parents = Mapping[str, Tensor]
"""Name to codes: float64 of shape (n,) for scalars, the user's own layout and range for arrays."""

Autocast = Callable[[], AbstractContextManager[Any]]


def as_tensor(codes: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(codes, dtype=np.result_type(codes.dtype, np.float32)))


def take(parents: Parents, rows: Any) -> dict[str, Tensor]:
    return {name: value[rows] for name, value in parents.items()}


@dataclass
class Rows:
    """Some rows of one variable and its parents. Columns are copied only when they are used."""

    column: np.ndarray
    parent_columns: Mapping[str, np.ndarray]
    positions: np.ndarray
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @cached_property
    def value(self) -> Tensor:
        return as_tensor(self.column[self.positions]).to(self.device)

    @cached_property
    def parents(self) -> dict[str, Tensor]:
        return {name: self.parent(name) for name in self.parent_columns}

    def parent(self, name: str) -> Tensor:
        return as_tensor(self.parent_columns[name][self.positions]).to(self.device)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Any) -> "Rows":
        return replace(self, positions=self.positions[rows])

    def __add__(self, other: "Rows") -> "Rows":
        return replace(self, positions=np.concatenate([self.positions, other.positions]))

    def at_most(self, count: int) -> "Rows":
        """An evenly spread subset."""
        return self[np.linspace(0, len(self) - 1, min(count, len(self))).astype(int)]

    def batches(self, size: int) -> Iterator["Rows"]:
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass
class Stage:
    """One run of gradient descent, for the trainer to carry out.

    Attributes:
        loss: One figure a row.
        steps: The budget when there is no time limit.
        matrices: Hidden weight matrices, which get orthogonalised (Muon) updates.
        share: Of the mechanism's time, relative to its other stages.
        heavy: A network that gains from an accelerator and from any time that the user allows.
        must_prove: Undo the stage unless it clearly lowers the held-out loss.
        criterion: What to judge held-out rows by, if not `loss`.
        prepare: Makes the rows to train on and to hold out, from the real ones. It is also given
            the steps, the stage's deadline, and the context for fast arithmetic.
        conclude: Sets what later stages need, from held-out rows and before a deadline.
    """

    loss: Callable[[Rows], Tensor]
    module: nn.Module
    steps: int
    batch_size: int
    learning_rate: float
    matrices: Sequence[Tensor] = ()
    share: float = 1.0
    heavy: bool = False
    must_prove: bool = False
    criterion: Callable[[Rows], Tensor] | None = None
    prepare: Callable[[Rows, Rows, int, float, Autocast], tuple[Rows, Rows]] | None = None
    conclude: Callable[[Rows, float], None] | None = None


class Mechanism(nn.Module):
    """How one variable follows from its parents and its own noise.

    The constructor takes settings only, and hands them all on to this one.
    `build` makes the parameters once the kinds are known;
    the trainer then calls `start`, runs each of `stages`, and calls `finish`.
    """

    kinds: ClassVar[tuple[str, ...]] = ()
    """The kinds that it can model. A guessed numeric kind gives way to the first."""

    density_caveat: ClassVar[str | None] = None
    """What `log_prob` is, where it is not exact."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def unfitted(self) -> Self:
        return type(self)(**self.settings)

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        self.name, self.kind, self.parent_kinds = name, kind, dict(parents)

    @property
    def is_heavy(self) -> bool:
        return any(kind.is_array for kind in (self.kind, *self.parent_kinds.values()))

    def check_rows(self, rows: Rows) -> None:
        """Refuse rows that it cannot learn from, before any mechanism trains."""

    def start(self, train: Rows, held_out: Rows, deadline: float) -> None:
        """Set what needs no gradient descent. `deadline` is on the `time.monotonic` clock."""

    def stages(self, rows: int) -> list[Stage]:
        return []

    def finish(self, train: Rows, held_out: Rows, deadline: float) -> None:
        """Set what depends on the trained networks."""

    def refit(self, rows: Rows) -> None:
        """Move a fitted mechanism to a resample of its rows. Heavy ones are trained anew."""

    def sample_noise(self, count: int) -> Tensor:
        return torch.randn(count, dtype=torch.float64)

    def noise_log_prob(self, noise: Tensor) -> Tensor:
        return normal_log_density(noise).reshape(len(noise), -1).sum(1)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        raise NotImplementedError

    def quantile(self, normal: Tensor, parents: Parents) -> Tensor:
        """A fresh value, steered by one standard normal a row, for inference to search over."""
        return self.generate(normal, parents)

    def abduct(self, value: Tensor, parents: Parents) -> Tensor:
        """Noise that gives `value` from `parents`: a posterior draw where several would."""
        raise NotImplementedError

    @property
    def can_carry(self) -> bool:
        return False

    def carry(self, value: Tensor, parents: Parents, new_parents: Parents) -> Tensor:
        """A shortcut for `abduct` and then `generate`. It is used only if `can_carry`."""
        raise NotImplementedError

    def is_ambiguous(self, value: Tensor, parents: Parents) -> Tensor:
        """The rows where `abduct` has to draw."""
        return torch.zeros(len(value), dtype=torch.bool)

    def log_prob(self, value: Tensor, parents: Parents) -> Tensor:
        raise NotImplementedError

    def loss(self, rows: Rows) -> Tensor:
        return -self.log_prob(rows.value, rows.parents)

    def evidence(self, value: Tensor) -> Callable[[Tensor, Parents], Tensor]:
        """The log likelihood of candidate parents for some of `value`'s rows, up to a constant."""
        return lambda rows, parents: self.log_prob(value[rows], parents)


def clearly_lower(losses: Tensor, baseline: Tensor, standard_errors: float = 2.5) -> bool:
    """A paired test on per-row losses."""
    gain = (baseline - losses).double()
    return len(gain) > 2 and bool(gain.mean() > standard_errors * gain.std() / len(gain) ** 0.5)
