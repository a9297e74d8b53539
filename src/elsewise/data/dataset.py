"""Rows of scalars, vectors and images, with the cells that experiments set."""

import contextlib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from elsewise.data.kind_inference import array_kind, column_kind
from elsewise.data.kinds import Kind, OrderedLabels
from elsewise.data.large_arrays import take_rows
from elsewise.diagnostics import KindWarning, warn
from elsewise.errors import InputError, check_known, listing


class Dataset:
    """A table whose variables may also be vectors or images.

    Args:
        frame: The scalar columns.
        arrays: Name to array with one entry a row: (n, D), (n, H, W) or (n, H, W, C).
        intervened: Boolean frame over some variables, true where an experiment set the value.
        kinds: Name to "real", "positive", "count", "categorical", "ordinal", "vector", "image",
            a (low, high) pair or an `Ordinal`. Inferred where absent.

    >>> data = Dataset(pd.DataFrame({"dose": [0.5, 1.5]}), arrays={"scan": np.zeros((2, 8, 8))})
    >>> data[:1]["scan"].shape
    (1, 8, 8)
    """

    def __init__(
        self,
        frame: pd.DataFrame | None = None,
        *,
        arrays: Mapping[str, Any] | None = None,
        intervened: pd.DataFrame | None = None,
        kinds: Mapping[str, Any] | None = None,
    ) -> None:
        self._arrays = {name: _as_array(name, array) for name, array in (arrays or {}).items()}
        if frame is None:
            if not self._arrays:
                raise InputError("A Dataset needs a frame, arrays or both.")
            frame = pd.DataFrame(index=range(len(next(iter(self._arrays.values())))))
        if not isinstance(frame, pd.DataFrame):
            raise InputError(
                f"Expected a Dataset or a DataFrame, not {type(frame).__name__}. "
                "For a file, use ew.read(path)."
            )
        self._frame = frame.rename(columns=str)
        names = pd.Index(self.names)
        if names.has_duplicates:
            raise InputError(
                f"The name {listing(names[names.duplicated()])} is used twice. Rename one."
            )
        for name, array in self._arrays.items():
            if len(array) != len(frame):
                raise InputError(f"{name!r} has {len(array)} entries for {len(frame)} rows.")
        self._intervened = checked_mask(intervened, frame.index)
        check_known(self._intervened.columns, self.names, "the data, but is in intervened")
        self._declared = dict(kinds or {})
        check_known(self._declared, self.names, "the data, but is in kinds")
        self._kinds: dict[str, Kind] = {}
        for name in self._declared:
            if not isinstance(self._declared[name], Kind):
                self.kind(name).encode(name, self[name])

    @property
    def names(self) -> list[str]:
        return [*self._frame.columns, *self._arrays]

    @property
    def index(self) -> pd.Index:
        return self._frame.index

    @property
    def intervened(self) -> pd.DataFrame:
        """True where an experiment set the value, with a column for every variable."""
        return self._intervened.reindex(columns=self.names, fill_value=False)

    def kind(self, name: str) -> Kind:
        """The declared or inferred kind. A subset of rows keeps the kinds of the whole."""
        check_known([name], self.names, "the data")
        if name not in self._kinds:
            declared = self._declared.get(name)
            if name in self._arrays:
                self._kinds[name] = array_kind(name, self._arrays[name], declared)
            else:
                self._kinds[name] = column_kind(name, self._frame[name], declared)
        return self._kinds[name]

    def is_declared(self, name: str) -> bool:
        """Whether the kind was stated, in `kinds` or by a pandas Categorical, and not guessed."""
        return name in self._declared or (
            name in self._frame and self._frame[name].dtype == "category"
        )

    def to_frame(self) -> pd.DataFrame:
        """The scalar columns, with the row index."""
        return self._frame.copy()

    def __len__(self) -> int:
        return len(self._frame)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, key: Any) -> Any:
        """An array for a name; a Dataset for a list of names, or for rows by position."""
        if isinstance(key, str):
            check_known([key], self.names, "the data")
            return self._arrays[key] if key in self._arrays else self._frame[key].to_numpy()
        if isinstance(key, list) and key and all(isinstance(name, str) for name in key):
            check_known(key, self.names, "the data")
            return self._subset(slice(None), key)
        if not isinstance(key, slice):
            key = np.arange(len(self))[np.atleast_1d(key) if np.size(key) else slice(0)]
        return self._subset(key, self.names)

    def _subset(self, rows: Any, names: list[str]) -> "Dataset":
        subset = Dataset(
            self._frame[[name for name in names if name in self._frame]].iloc[rows],
            arrays={
                name: take_rows(self._arrays[name], rows) for name in names if name in self._arrays
            },
            intervened=self._intervened.filter(items=names).iloc[rows],
        )
        subset._declared = {name: kind for name, kind in self._declared.items() if name in names}
        for name in names:
            # A column with no usable kind is an error only once a model asks for it.
            with contextlib.suppress(InputError):
                subset._kinds[name] = self.kind(name)
        return subset

    def describe_kinds(self) -> dict[str, str]:
        described = {}
        for name in self.names:
            try:
                described[name] = str(self.kind(name))
            except InputError as error:
                described[name] = f"unusable: {error}"
            if name in self._intervened and self._intervened[name].any():
                described[name] += f", set by experiment in {self._intervened[name].sum():,} rows"
        return described

    def _repr_html_(self) -> str:
        from elsewise.views.notebook import dataset_html

        return dataset_html(self)

    def __repr__(self) -> str:
        lines = [f"  {name}: {kind}" for name, kind in self.describe_kinds().items()]
        return "\n".join([f"Dataset of {len(self):,} rows", *lines])


Data: TypeAlias = Dataset | pd.DataFrame


def as_dataset(data: Data) -> Dataset:
    if data is None:
        raise InputError("Expected a Dataset or a DataFrame, not None.")
    return data if isinstance(data, Dataset) else Dataset(data)


def warn_of_guessed_kinds(data: Dataset, kinds: Mapping[str, Kind]) -> None:
    """Say where a guess about a kind could change the answer."""
    guessed = [
        name
        for name, kind in kinds.items()
        if isinstance(kind, OrderedLabels) and len(kind.labels) > 2 and not data.is_declared(name)
    ]
    if guessed:
        warn(
            KindWarning(
                f"Treating {listing(guessed)} as ordinal: whole numbers with few distinct values. "
                f"Say what they are with kinds=, such as kinds={{{guessed[0]!r}: 'categorical'}} "
                "(or 'ordinal', 'count', 'real').",
                guessed,
            )
        )
    for name, kind in kinds.items():
        spellings = pd.Index(
            [
                unicodedata.normalize("NFKC", str(label)).strip(" .").casefold()
                for label in kind.labels
            ]
        )
        if spellings.has_duplicates and not data.is_declared(name):
            alike = np.array(kind.labels, dtype=object)[spellings.duplicated(keep=False)]
            warn(
                KindWarning(
                    f"{name!r} has labels that differ only in case, spaces or a full stop: "
                    f"{listing(alike)}. They count as different categories; spell them alike if they "
                    "are one.",
                    [name],
                )
            )


def checked_mask(mask: pd.DataFrame | None, index: pd.Index) -> pd.DataFrame:
    """`mask` as booleans on `index`."""
    if mask is None:
        return pd.DataFrame(index=index)
    if not isinstance(mask, pd.DataFrame) or len(mask) != len(index):
        raise InputError(
            f"intervened must be a boolean DataFrame with one row for each of the {len(index)} "
            f"data rows and a column for each target, not {type(mask).__name__} "
            f"of shape {np.shape(mask)}."
        )
    if not mask.index.equals(index) and index.is_unique and mask.index.isin(index).all():
        raise InputError(
            "intervened has the data's row labels in another order. Align it first: "
            "intervened.loc[frame.index], or reset both indexes."
        )
    wrong = [
        name
        for name, column in mask.items()
        if column.dtype != bool and not column.isin([0, 1]).all()
    ]
    if wrong or mask.columns.has_duplicates:
        raise InputError(
            f"intervened must hold only true and false, once for each variable. "
            f"Correct {listing(wrong or mask.columns[mask.columns.duplicated()])}."
        )
    return mask.astype(bool).rename(columns=str).set_axis(index)


def mask_from_targets(targets: pd.Series, names: Iterable[str]) -> pd.DataFrame:
    """A mask from a column that lists each row's targets, joined by `+`."""
    known = list(names)
    cells = targets.astype(object).fillna("").astype(str)
    rows, listed = pd.factorize(cells)
    table = np.zeros((len(listed), len(known)), dtype=bool)
    for position, cell in enumerate(listed):
        parts = (
            [cell] if cell in known else [part.strip() for part in cell.split("+") if part.strip()]
        )
        check_known(parts, known, f"the data, but is listed in {targets.name!r}")
        table[position] = [name in parts for name in known]
    return pd.DataFrame(table[rows], index=targets.index, columns=known)


def _as_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"The entries of {name!r} differ in shape. Resize them to one.") from error
    if array.ndim not in (2, 3, 4) or array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
        raise InputError(
            f"{name!r} must be numbers shaped (n, D), (n, H, W) or (n, H, W, C), not {array.dtype} "
            f"shaped {array.shape}. Single values belong in the frame."
        )
    if array.ndim == 4 and array.shape[1] <= 4 < array.shape[3]:
        raise InputError(
            f"{name!r} has shape {array.shape}, which looks channels-first. "
            "Images are (n, H, W, C): use np.moveaxis(images, 1, -1)."
        )
    return array
