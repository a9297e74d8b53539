"""Fit one mechanism for each distinct (variable, parents) family."""

import copy
import hashlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from elsewise.data.dataset import Dataset, warn_of_guessed_kinds
from elsewise.data.kinds import Kind
from elsewise.data.large_arrays import row_slices
from elsewise.diagnostics import MissingDataWarning, warn
from elsewise.errors import InputError, check_count, check_known, listing
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.base import Rows
from elsewise.mechanisms.catalogue import SAVEABLE, default_mechanism
from elsewise.progress import progress_bar
from elsewise.randomness import derived_seed, seeded
from elsewise.scm.engine.support import Support
from elsewise.training.checkpoint import Checkpoint
from elsewise.training.distributed import Workers
from elsewise.training.splits import Splitter
from elsewise.training.trainer import Trainer, share_of

_MIN_ROWS = 5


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
                    f"variables, but {name!r} is {kind.name}. Choose another mechanism, or "
                    "declare another kind."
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


@dataclass
class FitOptions:
    """As for `SCM.fit`. The clock starts when they are made."""

    seed: int = 0
    time_limit: float | None = None
    groups: str | None = None
    steps: int | None = None
    checkpoint: str | Path | None = None
    workers: Workers = field(default_factory=Workers.launched)

    def __post_init__(self) -> None:
        self.deadline = deadline_after(self.time_limit)
        if self.steps is not None:
            check_count(self.steps, "steps")


def fit_families(
    data: Dataset,
    kinds: Mapping[str, Kind],
    plans: Mapping[Family, tuple[Mechanism | None, int]],
    options: FitOptions,
) -> dict[Family, Fitted]:
    """Each plan is a mechanism (None for the default) and how many replicates of it to make.

    Every check of the input comes before any training.
    """
    codes = {name: kind.encode(name, data[name]) for name, kind in kinds.items()}
    splitter, rows = Splitter(data, options.groups, options.seed), _usable_rows(data, codes, plans)
    mechanisms, counts = {}, {family: count for family, (_, count) in plans.items()}
    for family, (template, _) in plans.items():
        mechanisms[family] = built(template, family, kinds, derived_seed(options.seed, 0))
        mechanisms[family].check_rows(rows[family])
    recipe = [(family, type(own).__name__, counts[family]) for family, own in mechanisms.items()]
    settings = [own.settings for own in mechanisms.values() if type(own).__name__ in SAVEABLE]
    arrays = [*codes.values(), splitter.group, *(own.positions for own in rows.values())]
    trainer = _trainer(options, (recipe, settings, kinds), arrays)
    deadline = options.deadline - trainer.checkpoint.earlier_seconds
    # Light mechanisms go first and take what they need; heavy ones share the rest.
    queue = sorted(plans, key=lambda family: mechanisms[family].is_heavy)
    costs = [20 * counts[family] if mechanisms[family].is_heavy else 1 for family in queue]
    fitted = {}
    with progress_bar("Fitting mechanisms") as report:
        for position, family in enumerate(queue):
            own, own_end = rows.pop(family), share_of(deadline, costs[position:])
            with seeded(options.seed, family):
                support = Support.of(own, {name: kinds[name] for name in family.parents})
            replicates = _replicates(
                trainer, mechanisms[family], own, splitter, counts[family], own_end, str(position)
            )
            fitted[family] = Fitted(list(replicates), len(own), support)
            report(len(fitted) / len(queue))
    return fitted


def _trainer(options: FitOptions, model: object, arrays: Iterable[np.ndarray]) -> Trainer:
    workers, identity = options.workers, ""
    if options.checkpoint is not None or workers.count > 1:
        digest = hashlib.sha256(repr((model, int(options.seed), options.steps)).encode())
        for array in arrays:
            for rows in row_slices(array):
                digest.update(np.ascontiguousarray(array[rows]).data)
        identity = digest.hexdigest()
    if not workers.all_agree(identity):
        raise InputError(
            "The processes under torchrun train one model together, but their data, graph or seed "
            "differ. Give each the same, or start them without torchrun."
        )
    return Trainer(workers, Checkpoint(options.checkpoint, identity, workers), options.steps)


def _replicates(
    trainer: Trainer,
    first: Mechanism,
    rows: Rows,
    splitter: Splitter,
    count: int,
    deadline: float,
    key: str,
) -> Iterator[Mechanism]:
    """`first`, fitted; then its bootstrap replicates."""
    family = Family(first.name, tuple(first.parent_kinds))
    train, held_out = splitter.split(rows, first.is_heavy)
    for member in range(count):
        own_end = share_of(deadline, [1] * (count - member)) if first.is_heavy else deadline
        with seeded(splitter.seed, family, "fit", member):
            if not member:
                trainer.fit(mechanism := first, train, held_out, own_end, f"{key}.0")
            elif first.is_heavy:
                kinds = {first.name: first.kind, **first.parent_kinds}
                mechanism = built(first, family, kinds, derived_seed(splitter.seed, member))
                resample = splitter.resample(train, member)
                trainer.fit(mechanism, resample, held_out, own_end, f"{key}.{member}")
            else:
                with torch.no_grad():
                    (mechanism := copy.deepcopy(first)).refit(splitter.resample(rows, member))
                trainer.workers.align(mechanism)
        yield mechanism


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
        if len(positions) < _MIN_ROWS:
            raise InputError(
                f"{family.name!r} has {len(positions)} usable rows and needs {_MIN_ROWS}: rows "
                "where it and its parents are present, and no experiment set it."
            )
        rows[family] = Rows(
            codes[family.name], {name: codes[name] for name in family.parents}, positions
        )
    if gaps := [f"{name} {np.sum(~seen)}" for name, seen in present.items() if not seen.all()]:
        warn(
            MissingDataWarning(
                f"Missing cells: {', '.join(gaps)}. Each mechanism is fitted on the rows where its "
                "variable and parents are all present (see .rows_used). That is biased if a value's "
                "absence depends on the variable being modelled or on its effects."
            )
        )
    return rows
