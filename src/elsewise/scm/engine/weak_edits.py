"""Where a query changes a parent whose edits of an image or a volume are in doubt."""

from collections.abc import Sequence

from elsewise.diagnostics import WeakEditWarning, warn
from elsewise.mechanisms.image.verdicts import verdicts_of
from elsewise.scm.engine.individuals import Individuals
from elsewise.scm.engine.worlds import World


class WeakEdits:
    """Gathers them over one query, so that each edge warns once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], str] = {}

    def note(self, individuals: Sequence[Individuals], worlds: Sequence[World]) -> None:
        for cases, world in zip(individuals, worlds, strict=True):
            for name, mechanism in cases.equations.items():
                if not mechanism.kind.spatial_axes:
                    continue
                is_edited = world.is_recomputed[name] & cases.factual.usable(name)
                for parent, verdict in verdicts_of(mechanism).items():
                    is_changed = world.values[parent] != cases.factual.values[parent]
                    if verdict.doubt and (is_edited & is_changed).any():
                        self._found.setdefault((parent, name), verdict.doubt)

    def warn(self) -> None:
        for (parent, name), doubt in self._found.items():
            message = (
                f"Do not trust what {parent!r} does to {name!r} here: {doubt}. Unless it has no "
                "visible effect, fit for longer or on more rows."
            )
            warn(WeakEditWarning(message, [parent, name]))
