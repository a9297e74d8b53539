"""Where a guess about a variable's kind could change the answer, or has proved wrong."""

import unicodedata
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.data.kind_inference import quantity_in_text
from elsewise.data.kinds import MAX_COLOUR_CHANNELS, Image, Kind, OrderedLabels, as_numbers
from elsewise.data.rebuilding import rebuilt
from elsewise.diagnostics import KindWarning, warn
from elsewise.errors import listing, row_listing


def without_negatives(data: Dataset, guessed: Collection[str]) -> Dataset:
    """For variables that were only guessed to be positive, a value below zero becomes zero."""
    raised = {}
    for name in (name for name in guessed if name in data):
        numbers = as_numbers(name, pd.Series(data[name]))
        if (is_below := (numbers < 0) & np.isfinite(numbers)).any():
            raised[name], rows = np.where(is_below, 0, numbers), data.index[is_below]
            message = (
                f"{name!r} is below zero in {row_listing(rows)} (down to {np.nanmin(numbers):g}). "
                "No training value was, so the model took it for positive, and reads those as "
                f"zero. If it can be negative, fit with kinds={{{name!r}: 'real'}}."
            )
            warn(KindWarning(message, [name], rows))
    return rebuilt(data, data.to_frame().assign(**raised)) if raised else data


def warn_of_guessed_kinds(data: Dataset, kinds: Mapping[str, Kind]) -> None:
    """Say where a guess about a kind could change the answer."""
    guessed = {name: kind for name, kind in kinds.items() if not data.is_declared(name)}
    ordinals = [
        name
        for name, kind in guessed.items()
        if isinstance(kind, OrderedLabels) and len(kind.labels) > 2
    ]
    if ordinals:
        message = (
            f"Treating {listing(ordinals)} as ordinal: whole numbers with few distinct values. "
            f"Say what they are with kinds=, such as kinds={{{ordinals[0]!r}: 'categorical'}} "
            "(or 'ordinal', 'count', 'real')."
        )
        warn(KindWarning(message, ordinals))
    for name, kind in guessed.items():
        if kind.has_labels:
            _warn_of_similar_labels(name, kind)
            if len(kind.labels) > 2 and (remedy := quantity_in_text(kind.labels)):
                message = (
                    f"Treating {name!r} as categories without an order, but it holds {remedy}, or "
                    f"declare kinds={{{name!r}: 'categorical'}}."
                )
                warn(KindWarning(message, [name]))
        elif isinstance(kind, Image):
            _warn_of_possible_volume(name, kind)


def _warn_of_similar_labels(name: str, kind: Kind) -> None:
    spellings = pd.Index(
        [unicodedata.normalize("NFKC", str(label)).strip(" .").casefold() for label in kind.labels]
    )
    if spellings.has_duplicates:
        alike = np.array(kind.labels, dtype=object)[spellings.duplicated(keep=False)]
        message = (
            f"{name!r} has labels that differ only in case, spaces or a full stop: "
            f"{listing(alike)}. They count as different categories; spell them alike if they "
            "are one."
        )
        warn(KindWarning(message, [name]))


def _warn_of_possible_volume(name: str, kind: Image) -> None:
    channels, height, width = kind.channels_first_shape
    if channels > MAX_COLOUR_CHANNELS:
        message = (
            f"Treating {name!r} as an image of {height}×{width} with {channels} channels. If it "
            "is a 3-D volume, its last axis is not modelled as space until you declare "
            f"kinds={{{name!r}: 'volume'}}. If those are channels, say so with "
            f"kinds={{{name!r}: 'image'}}."
        )
        warn(KindWarning(message, [name]))
