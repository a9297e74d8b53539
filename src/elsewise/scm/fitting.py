"""Fit one mechanism for each distinct (variable, parents) family."""

import copy
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from elsewise.data.dataset import Dataset, warn_of_guessed_kinds
from elsewise.data.kinds import Kind
from elsewise.errors import InputError, check_known, listing, warn
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.base import Rows
from elsewise.mechanisms.catalogue import default_mechanism
from elsewise.progress import progress_bar
from elsewise.randomness import derived_seed, numpy_generator, seeded
from elsewise.scm.support import Support
from elsewise.scm.training import fit_mechanism

_FEWEST_ROWS = 5


class Family(NamedTuple):
    name: str
    parents: tuple[str, ...]


@dataclass
class Fitted:
    """A family's mechanism, then its bootstrap replicates; and what it was trained on."""

    replicates: list[Mechanism]
    rows_used: int
    support: Support | None


def frozen_kinds(
    data: Dataset, names: Iterable[str], chosen: Mapping[str, Mechanism]
) -> dict[str, Kind]:
    kinds = {}
    for name in names:
        kind = data.kind(name)
        if name in chosen and kind.name not in chosen[name].kinds:
            wanted = chosen[name].kinds[0]
            if data.is_declared(name) or not kind.is_numeric or wanted in ("image", "vector"):
                raise InputError(
                    f"{type(chosen[name]).__name__} models {listing(chosen[name].kinds)} "
                    "variables, "
                    f"but {name!r} is {kind.name}. Choose another mechanism, or declare another "
                    "kind."
                )
            kind = Dataset(data[[name]].to_frame(), kinds={name: wanted}).kind(name)
        kinds[name] = kind
    warn_of_guessed_kinds(data, kinds)
    return kinds


def missing_rows(codes: np.ndarray) -> np.ndarray:
    """An array's entry is missing whole or not at all, so its first value tells."""
    return np.isnan(codes) if codes.ndim == 1 else missing_rows(codes[:, 0])


def deadline_after(time_limit: float | None) -> float:
    if time_limit is not None and not (
        isinstance(time_limit, int | float | np.number) and time_limit > 0
    ):
        raise InputError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    return time.monotonic() + (time_limit or math.inf)


def checked_choices(
    mechanisms: Mapping[str, Mechanism], names: Iterable[str]
) -> dict[str, Mechanism]:
    check_known(mechanisms, names, "the graph")
    for name, mechanism in mechanisms.items():
        if not isinstance(mechanism, Mechanism):
            raise InputError(
                f"The mechanism for {name!r} must be an instance from elsewise.mechanisms, such "
                f"as LinearGaussian() or Function(function, noise), not {mechanism!r}."
            )
    return dict(mechanisms)


def fit_families(
    data: Dataset,
    kinds: Mapping[str, Kind],
    plans: Mapping[Family, tuple[Mechanism | None, int]],
    *,
    seed: int,
    deadline: float,
    groups: str | None,
) -> dict[Family, Fitted]:
    """Each plan is a mechanism (None for the default) and how many replicates of it to make.

    Every check of the input comes before any training.
    """
    codes = {name: kind.encode(name, data[name]) for name, kind in kinds.items()}
    splitter, rows, mechanisms = Splitter(data, groups, seed), _usable_rows(data, codes, plans), {}
    for family, (template, _) in plans.items():
        mechanisms[family] = built(template, family, kinds, derived_seed(seed, 0))
        mechanisms[family].check_rows(rows[family])
    # Light mechanisms go first and take what they need; heavy ones share the rest.
    queue = sorted(plans, key=lambda family: mechanisms[family].is_heavy)
    costs = {
        family: 20 * plans[family][1] if mechanisms[family].is_heavy else 1 for family in queue
    }
    fitted = {}
    with progress_bar("Fitting mechanisms") as report:
        for family in queue:
            now = time.monotonic()
            allowance = (deadline - now) * costs[family] / sum(costs.values())
            del costs[family]
            own = rows.pop(family)
            with seeded(seed, family):
                support = Support.of(own, {name: kinds[name] for name in family.parents})
            replicates = _replicates(
                mechanisms[family], own, splitter, plans[family][1], now, allowance
            )
            fitted[family] = Fitted(list(replicates), len(own), support)
            report(len(fitted) / len(queue))
    return fitted


def _replicates(
    first: Mechanism, rows: Rows, splitter: "Splitter", count: int, start: float, allowance: float
) -> Iterator[Mechanism]:
    """`first`, fitted; then its bootstrap replicates."""
    family = Family(first.name, tuple(first.parent_kinds))
    train, held_out = splitter.split(rows, first.is_heavy)
    for member in range(count):
        deadline = start + allowance * ((member + 1) / count if first.is_heavy else 1)
        with seeded(splitter.seed, family, "fit", member):
            if not member:
                fit_mechanism(mechanism := first, train, held_out, deadline)
            elif first.is_heavy:
                kinds = {first.name: first.kind, **first.parent_kinds}
                mechanism = built(first, family, kinds, derived_seed(splitter.seed, member))
                fit_mechanism(mechanism, splitter.resample(train, member), held_out, deadline)
            else:
                with torch.no_grad():
                    (mechanism := copy.deepcopy(first)).refit(splitter.resample(rows, member))
        yield mechanism


class Splitter:
    """Held-out rows and bootstrap resamples, which never part the rows of a group."""

    def __init__(self, data: Dataset, groups: str | None, seed: int) -> None:
        self.seed = seed
        self.group = np.arange(len(data))
        if groups is not None:
            check_known([groups], data.names, "the data, but is named by groups")
            self.group = pd.factorize(data[groups])[0]
            if (self.group < 0).any():
                raise InputError(f"The groups column {groups!r} has missing cells. Fill them.")
        self.group_count = self.group.max(initial=0) + 1
        self.rank = numpy_generator(seed, "split").permutation(self.group_count)[self.group]

    def split(self, rows: Rows, is_heavy: bool) -> tuple[Rows, Rows]:
        ranks = self.rank[rows.positions]
        wanted = min(len(rows) // 10, 500) if is_heavy else min(len(rows) * 15 // 100, 5000)
        last = np.partition(ranks, max(wanted - 1, 0))[max(wanted - 1, 0)]
        held_out = ranks < last if last == ranks.max() else ranks <= last
        if not held_out.any():
            raise InputError(
                "All rows of a variable are in one group, so none can be held out. Check groups."
            )
        return rows[~held_out], rows[held_out]

    def resample(self, rows: Rows, member: int) -> Rows:
        generator = numpy_generator(self.seed, "resample", member)
        while True:
            copies = generator.poisson(1, self.group_count)[self.group[rows.positions]]
            if np.count_nonzero(copies) >= min(len(rows), 3):
                return rows[np.repeat(np.arange(len(rows)), copies)]


def built(
    template: Mechanism | None, family: Family, kinds: Mapping[str, Kind], seed: int = 0
) -> Mechanism:
    mechanism = default_mechanism(kinds[family.name]) if template is None else template.unfitted()
    with seeded(seed, family, "build"):
        mechanism.build(
            family.name, kinds[family.name], {name: kinds[name] for name in family.parents}
        )
    return mechanism


def _usable_rows(
    data: Dataset, codes: Mapping[str, np.ndarray], families: Iterable[Family]
) -> dict[Family, Rows]:
    present = {name: ~missing_rows(column) for name, column in codes.items()}
    was_set = data.intervened
    rows = {}
    for family in families:
        usable = np.logical_and.reduce([present[name] for name in (family.name, *family.parents)])
        positions = np.flatnonzero(usable & ~was_set[family.name].to_numpy())
        if len(positions) < _FEWEST_ROWS:
            raise InputError(
                f"{family.name!r} has {len(positions)} usable rows and needs {_FEWEST_ROWS}: rows "
                "where it and its parents are present, and no experiment set it."
            )
        rows[family] = Rows(
            codes[family.name], {name: codes[name] for name in family.parents}, positions
        )
    if gaps := [f"{name} {np.sum(~seen)}" for name, seen in present.items() if not seen.all()]:
        warn(
            f"Missing cells: {', '.join(gaps)}. Each mechanism is fitted on the rows where its "
            "variable and parents are all present (see .rows_used). That is biased if a value's "
            "absence depends on the variable being modelled or on its effects."
        )
    return rows
