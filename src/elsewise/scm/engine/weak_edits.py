"""Where a query changes a parent that barely acts on an image or a volume."""

import math
from collections.abc import Sequence

from elsewise.diagnostics import WeakEditWarning, warn
from elsewise.mechanisms.image.achieved_edits import AchievedEdit
from elsewise.mechanisms.image.base import ArrayMechanism
from elsewise.scm.engine.individuals import Individuals
from elsewise.scm.engine.worlds import World


class WeakEdits:
    """Gathers them over one query, so that each edge warns once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], AchievedEdit] = {}

    def note(self, individuals: Sequence[Individuals], worlds: Sequence[World]) -> None:
        for cases, world in zip(individuals, worlds, strict=True):
            for name, mechanism in cases.equations.items():
                if not (isinstance(mechanism, ArrayMechanism) and mechanism.kind.spatial_axes):
                    continue
                is_edited = world.is_recomputed[name] & cases.factual.usable(name)
                for parent, achieved in mechanism.achieved_edits().items():
                    is_changed = world.values[parent] != cases.factual.values[parent]
                    if achieved.is_weak and (is_edited & is_changed).any():
                        self._found.setdefault((parent, name), achieved)

    def warn(self) -> None:
        for (parent, name), achieved in self._found.items():
            if math.isnan(achieved.share):
                message = (
                    f"{parent!r} barely acts on {name!r}: on held-out cases, changing it made "
                    f"{achieved.movement:.1%} of the difference between two cases. Either it has "
                    "no visible effect, or the fit missed it and needs more time or rows."
                )
            else:
                message = (
                    f"{parent!r} barely acts on {name!r}: on held-out cases, its edits achieved "
                    f"{achieved.share:.0%} of the real change. Fit for longer, or on more rows."
                )
            warn(WeakEditWarning(message, [parent, name]))
