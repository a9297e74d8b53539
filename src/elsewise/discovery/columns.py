"""A table, checked and standardised for discovery."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special, stats

from elsewise.data.conditions import distinct_rows
from elsewise.data.dataset import Dataset
from elsewise.data.guesses import warn_of_guessed_kinds
from elsewise.data.kinds import Categorical, OrderedLabels
from elsewise.diagnostics import MissingDataWarning, warn
from elsewise.discovery.design import ExperimentalDesign
from elsewise.errors import InputError, listing

_MIN_ROWS = 5
_MAX_MULTINOMIAL_LEVELS = 7
_STRONG_SKEW = 1.5
_MAX_COLUMNS = 1000


@dataclass
class Columns:
    """Complete rows of the scalar variables, sorted by name so that their order cannot matter.

    Attributes:
        values: (N, d) numbers, or positions among the levels that occur.
        is_discrete: A category, or an ordinal with few levels.
        error: The share of each variance that is error of measurement, where that is known.
    """

    names: list[str]
    values: np.ndarray
    design: ExperimentalDesign
    is_category: np.ndarray
    is_discrete: np.ndarray
    error: np.ndarray | None = None

    @classmethod
    def of(cls, data: Dataset, names: list[str], interventions: str) -> "Columns":
        names = sorted(names)
        kinds = {name: data.kind(name) for name in names}
        warn_of_guessed_kinds(data, kinds)
        values = np.column_stack([kind.encode(name, data[name]) for name, kind in kinds.items()])
        complete = ~np.isnan(values).any(1)
        if complete.sum() < _MIN_ROWS:
            raise InputError(
                f"Discovery needs {_MIN_ROWS} complete rows, and has {complete.sum()}. Leave "
                "out the emptiest columns."
            )
        if not complete.all():
            incomplete = np.array(names)[np.isnan(values).any(0)]
            warn(
                MissingDataWarning(
                    f"Discovery uses the {complete.sum():,} complete rows of {len(values):,}; "
                    f"{listing(incomplete)} have missing cells.",
                    incomplete,
                )
            )
        values = values[complete]
        constant = np.array(names)[np.ptp(values, axis=0) == 0]
        if constant.size:
            raise InputError(
                f"{listing(constant)} is constant, so it tells nothing of causes. Leave it out."
            )
        for column, kind in zip(values.T, kinds.values(), strict=True):
            if isinstance(kind, OrderedLabels) and kind.is_numeric:
                column[:] = np.array(kind.labels)[column.astype(int)]
        is_category = np.array([isinstance(kind, Categorical) for kind in kinds.values()])
        has_few_levels = [
            0 < len(kind.labels) <= _MAX_MULTINOMIAL_LEVELS for kind in kinds.values()
        ]
        is_discrete = is_category | has_few_levels
        condition = None if data.condition is None else data.condition[complete]
        intervened = data.intervened[names][complete]
        if is_discrete.all() and condition is None and interventions == "auto":
            # A table that may change freely takes with it all that the experiment says of edges.
            interventions = "hard"
        design = ExperimentalDesign.of(values, is_discrete, intervened, condition, interventions)
        columns = cls(names, values, design, is_category, is_discrete)
        columns._refuse_redundancy()
        return columns

    def level_codes(self) -> np.ndarray:
        return np.column_stack(
            [np.unique(column, return_inverse=True)[1] for column in self.values.T]
        )

    def blocks(self, ranked: np.ndarray) -> list[np.ndarray]:
        """Unit-variance columns for each variable. `ranked` ones become normal scores."""
        blocks = []
        for column, is_category, is_ranked in zip(
            self.values.T, self.is_category, ranked, strict=True
        ):
            if is_category:
                # In an order that the labels have no part in.
                levels, firsts, counts = np.unique(column, return_index=True, return_counts=True)
                indicators = (column[:, None] == levels[np.lexsort((firsts, -counts))][1:]) * 1.0
                blocks.append(np.linalg.qr(indicators - indicators.mean(0))[0] * len(column) ** 0.5)
            else:
                if is_ranked:
                    column = special.ndtri((stats.rankdata(column) - 0.5) / len(column))
                blocks.append(((column - column.mean()) / column.std())[:, None])
        return blocks

    def skewed(self) -> tuple[np.ndarray, np.ndarray]:
        """Which are strongly skewed, and which of those also pile up against an edge.

        Judged within the commonest condition, because interventions skew a column too.
        """
        pattern, patterns = distinct_rows(self.design.left_out)
        condition = self.design.group * len(patterns) + pattern
        rows = condition == np.bincount(condition).argmax()
        values = self.values[rows] if rows.sum() >= 30 else self.values
        spread = values.std(0)
        standard = (values - values.mean(0)) / np.where(
            spread > 1e-12 * self.values.std(0), spread, np.inf
        )
        skew = (standard**3).mean(0)
        edge, low, high = np.quantile(standard * np.sign(skew), [0.002, 0.1, 0.9], axis=0)
        skewed = (np.abs(skew) > _STRONG_SKEW) & ~self.is_discrete
        return skewed, skewed & (low - edge < 0.15 * (high - low))

    def _refuse_redundancy(self) -> None:
        """A variable that others determine exactly has no noise, and no direction to find."""
        if self.is_discrete.all():
            patterns: dict[bytes, str] = {}
            for name, column in zip(self.names, self.values.T, strict=True):
                _, first, level = np.unique(column, return_index=True, return_inverse=True)
                if (twin := patterns.setdefault(first[level].tobytes(), name)) != name:
                    raise InputError(f"{listing([twin, name])} are duplicates. Leave one out.")
            return
        widths = [
            len(np.unique(column)) - 1 if is_category else 1
            for column, is_category in zip(self.values.T, self.is_category, strict=True)
        ]
        if sum(widths) > _MAX_COLUMNS:
            widest = self.names[int(np.argmax(widths))]
            raise InputError(
                f"The variables have over {_MAX_COLUMNS} levels in all; {widest!r} has most. "
                "Merge some."
            )
        columns = np.hstack(self.blocks(np.zeros(len(widths), bool)))
        correlation, owners = columns.T @ columns / len(columns), np.repeat(self.names, widths)
        if len(columns) > len(owners) + 1:
            sizes, directions = linalg.eigh(correlation, subset_by_index=(0, 0))
            tied = (np.abs(directions[:, 0]) > 1e-4) & (sizes[0] < 1e-12)
        else:
            tied = (np.abs(correlation) > 1 - 1e-12).sum(0) > 1
        if tied.any():
            raise InputError(
                f"{listing(np.unique(owners[tied]))} are duplicates or collinear: one follows "
                "exactly from the others. Leave one out."
            )
