"""Where a guess about a variable's kind could change the answer, or has proved wrong."""

import unicodedata
from collections.abc import Mapping

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.data.kind_inference import quantity_in_text
from elsewise.data.kinds import MAX_COLOUR_CHANNELS, Image, Kind, OrderedLabels
from elsewise.diagnostics import KindWarning, warn
from elsewise.errors import listing


def warn_of_guessed_kinds(data: Dataset, kinds: Mapping[str, Kind]) -> None:
    """Say where a guess about a kind could change the answer."""
    guessed = {
        name: kind for name, kind in kinds.items() if name in data and not data.is_declared(name)
    }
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
