"""Every form of `do`, checked and turned into one."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Angle, Kind
from elsewise.data.rows import as_tensor
from elsewise.errors import InputError, check_known, spelt_as_in
from elsewise.mechanisms.distributions import UserDistribution, is_distribution

Do = Mapping[str, Any]
"""Name to a constant, one value a row, a function, a distribution, or None to release it."""


class Intervention:
    """What `do` asks of one variable, for the input rows `index`."""

    def __init__(self, name: str, kind: Kind, setting: Any, index: pd.Index) -> None:
        self.name, self.kind, self.row_count = name, kind, len(index)
        self.distribution = UserDistribution(setting) if is_distribution(setting) else None
        self.function = setting if callable(setting) and self.distribution is None else None
        self.answers: Tensor | None = None
        if self.distribution is not None:
            self._check_shape(self.distribution.shape, self.row_count, "The distribution for")
        elif self.function is None:
            self.codes = self._encoded(_aligned(name, setting, index), self.row_count)

    def apply(self, rows: Tensor, draws: Tensor, natural: Tensor, generator: Generator) -> Tensor:
        """The values for entries of these input `rows` and `draws`, in place of `natural`."""
        if self.answers is not None:
            return self.answers[rows, draws]
        if self.function is None and self.distribution is None:
            return self.codes[rows]
        _, draw_of_entry, sizes = draws.unique_consecutive(return_inverse=True, return_counts=True)
        if self.distribution is None:
            return torch.cat([self._called(draw) for draw in natural.split(sizes.tolist())])
        if self.distribution.shape == self.kind.shape:
            return self._encoded(self.distribution.sample(len(rows), generator), len(rows))
        for_all_rows = self.distribution.sample(len(sizes), generator)
        return self._encoded(for_all_rows[draw_of_entry.numpy(), rows.numpy()], len(rows))

    def called_on(self, natural: Tensor) -> "Intervention":
        """A twin that remembers what the function makes of `natural`, shaped (rows, draws, ...)."""
        twin = copy.copy(self)
        answers = [draw if draw.isnan().all() else self._called(draw) for draw in natural.unbind(1)]
        twin.answers = torch.stack(answers, 1)
        return twin

    def _called(self, natural: Tensor) -> Tensor:
        assert self.function is not None
        if self.kind.has_labels or isinstance(self.kind, Angle):
            given = np.asarray(self.kind.decode(natural.numpy()))
        else:
            given = natural.numpy().astype(np.float64)
        return self._encoded(self.function(given), len(natural))

    def _encoded(self, setting: Any, count: int) -> Tensor:
        values = setting.detach().cpu().numpy() if isinstance(setting, Tensor) else setting
        values = np.asarray(values, dtype=object if self.kind.has_labels else None)
        self._check_shape(values.shape, count, "do for")
        codes = as_tensor(self.kind.encode(self.name, values.reshape(-1, *self.kind.shape)))
        if codes.isnan().any():
            raise InputError(
                f"do sets {self.name!r} to a missing value. Give a value for every row."
            )
        return codes.expand(count, *self.kind.shape)

    def _check_shape(self, shape: tuple[int, ...], count: int, what: str) -> None:
        if shape not in (self.kind.shape, (count, *self.kind.shape)):
            one = f"of shape {self.kind.shape}" if self.kind.shape else "for all rows"
            raise InputError(
                f"{what} {self.name!r} has shape {shape}. Give one value {one}, "
                f"or one for each of the {count} rows."
            )


def sole_code(action: Intervention) -> int | None:
    """The code of the one label that it gives every row, if it does."""
    if action.function or action.distribution or action.codes.diff().any():
        return None
    return int(action.codes[0])


class DrawnFrom(Intervention):
    """A draw among `codes`, for each entry."""

    def __init__(self, name: str, kind: Kind, codes: list[float], index: pd.Index) -> None:
        self.choices = torch.tensor(codes, dtype=torch.float64)
        is_fixed = not self.choices.diff().any()
        places = torch.distributions.Categorical(torch.ones(len(codes)))
        setting = kind.decode(np.array(codes))[0] if is_fixed else places
        super().__init__(name, kind, setting, index)

    def apply(self, rows: Tensor, draws: Tensor, natural: Tensor, generator: Generator) -> Tensor:
        return self.choices[torch.randint(len(self.choices), rows.shape, generator=generator)]


Interventions = Mapping[str, Intervention | None]


def parse_do(do: Do | None, kinds: Mapping[str, Kind], index: pd.Index) -> Interventions:
    if do is not None and not isinstance(do, Mapping):
        raise InputError(f"do must map names to values, such as {{'dose': 2}}, not {do!r}.")
    do = {spelt_as_in(name, kinds): setting for name, setting in (do or {}).items()}
    check_known(do, kinds, "the graph")
    return {
        name: None if setting is None else Intervention(name, kinds[name], setting, index)
        for name, setting in do.items()
    }


def _aligned(name: str, setting: Any, index: pd.Index) -> Any:
    is_reordered = isinstance(setting, pd.Series) and not setting.index.equals(index)
    if is_reordered and len(setting) == len(index) and setting.index.isin(index).all():
        raise InputError(
            f"The Series for {name!r} has the data's row labels in another order. Pass "
            ".loc[data.index] to match by label, or .to_numpy() to match by position."
        )
    return setting
