"""A data set with some of its parts replaced."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.errors import spelt_as_in


def rebuilt(
    data: Dataset,
    frame: pd.DataFrame | None = None,
    intervened: pd.DataFrame | None = None,
    kinds: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
) -> Dataset:
    """`kinds` adds to the declared ones, and `names` renames. A `frame` may hold the condition."""
    names, frame = names or {}, data.to_frame() if frame is None else frame
    scalars = set(data.to_frame())
    arrays = {name: data[name] for name in data.names if name not in scalars}
    declared = {name: data.kind(name) for name in (*frame, *arrays) if data.is_declared(name)}
    declared |= {name: data.kind(name) for name in arrays} | dict(kinds or {})
    mask = data.intervened if intervened is None else intervened
    condition = data.condition
    if condition is not None and condition.name not in frame:
        frame = frame.assign(**{str(condition.name): condition.array})
    else:
        condition = None
    return Dataset(
        frame.rename(columns=names),
        arrays={names.get(name, name): array for name, array in arrays.items()},
        intervened=mask.filter(
            items=[name for name in mask if name in frame or name not in scalars]
        ).rename(columns=names),
        kinds={names.get(name, name): kind for name, kind in declared.items()},
        affine=data.affine,
        condition=None if condition is None else str(condition.name),
    )


def named_like(data: Dataset, known: Collection[str]) -> Dataset:
    """With each accented name composed, or decomposed, as it is in `known`."""
    spellings = {name: spelt_as_in(name, known) for name in data.names if not name.isascii()}
    names = {name: other for name, other in spellings.items() if other not in data}
    return rebuilt(data, names=names) if names else data
