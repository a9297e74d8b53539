"""The experiments behind a table: which rows belong together, and what was done to them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from elsewise.data.conditions import conditions_from_targets, distinct_rows
from elsewise.errors import InputError

INTERVENTIONS = ("auto", "hard", "soft")
MIN_GROUP_ROWS = 10
"""Fewer rows than this say too little about a variance or a slope of their own."""
# A score's cost grows with the groups, and random targets can make thousands of them.
_MAX_TARGETED_GROUPS = 100


@dataclass
class ExperimentalDesign:
    """N rows of d variables in G groups. A group is one condition's rows with one set of targets.

    Rows whose set of targets is rare join the untargeted group of their condition.

    Attributes:
        interventions: "auto", "hard" or "soft".
        is_named: Whether the user named the conditions. If not, they follow from the targets.
        was_set: (N, d) the cells that experiments set.
        group: (N,) each row's.
        is_target: (G, d) whether the group's rows were set.
        left_out: (N, d) the cells that say nothing of their own variable's equation.
        references: (d,) the group that shows each equation unchanged, or -1 if none does.
        given: The conditions by the variables, true where a row of the condition was set.
        members: (conditions, G) which groups have rows of each condition.
    """

    interventions: str
    is_named: bool
    was_set: np.ndarray
    group: np.ndarray
    is_target: np.ndarray
    left_out: np.ndarray
    references: np.ndarray
    given: pd.DataFrame
    members: np.ndarray

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        is_discrete: np.ndarray,
        intervened: pd.DataFrame,
        condition: pd.Series | None,
        interventions: str,
    ) -> "ExperimentalDesign":
        was_set = intervened.to_numpy()
        named = conditions_from_targets(intervened) if condition is None else condition
        label, labels = pd.factorize(named)
        if condition is not None and len(labels) > len(values) / 2:
            raise InputError(
                f"The condition {condition.name!r} has {len(labels):,} labels in {len(values):,} "
                "rows, like an ID. Name a column of experiments or batches."
            )
        group, is_target = _groups(was_set, 0 * label if condition is None else label)
        sizes = np.bincount(group)
        by_group = pd.DataFrame(values).groupby(group)
        # A variable that is constant in a group was set there, whether or not anyone said so.
        is_constant = (by_group.max() == by_group.min()).to_numpy()
        is_telling = (sizes >= MIN_GROUP_ROWS)[:, None] & (is_target | ~is_discrete)
        is_cut = is_constant & (is_telling | is_constant.all(0))
        if interventions != "soft":
            is_cut |= is_target & (is_target.all(0) | (interventions == "hard"))
        left_out = is_cut[group] | (was_set & ~is_target[group])

        has_rows = pd.DataFrame(~left_out).groupby(group).any().to_numpy()
        ranks = np.argsort(_most_typical_first(by_group, sizes, is_target.sum(1) > 0))
        costs = np.where(has_rows, ranks[:, None] + len(sizes) * is_target, np.inf)
        references = np.where(has_rows.any(0), costs.argmin(0), -1)
        members = np.zeros((len(labels), len(sizes)), bool)
        members[label, group] = True
        given = intervened.groupby(label).any().set_axis(pd.Index(list(labels), name=named.name))
        return cls(
            interventions,
            is_named=condition is not None,
            was_set=was_set,
            group=group,
            is_target=is_target,
            left_out=left_out,
            references=references,
            given=given,
            members=members,
        )

    @classmethod
    def pooled(cls, was_set: np.ndarray) -> "ExperimentalDesign":
        """One group, in which every experiment is hard and changes nothing but its targets."""
        rows, variables = was_set.shape
        return cls(
            "hard",
            is_named=False,
            was_set=was_set,
            group=np.zeros(rows, int),
            is_target=np.zeros((1, variables), bool),
            left_out=was_set,
            references=np.zeros(variables, int),
            given=pd.DataFrame(was_set.any(0, keepdims=True)),
            members=np.ones((1, 1), bool),
        )

    @property
    def count(self) -> int:
        return len(self.is_target)

    @property
    def is_reference(self) -> np.ndarray:
        """(d, G) `references` as a mask."""
        return np.arange(self.count) == self.references[:, None]

    def by_condition(self, changed: np.ndarray) -> pd.DataFrame:
        """From (G, d) probabilities of a change to those of the conditions, by their labels."""
        highest = np.array([changed[groups].max(0) for groups in self.members])
        return self.given.astype(float).clip(lower=highest)

    def tells_apart(self) -> np.ndarray:
        """(d, d) whether enough rows have one of the two variables set, and not the other."""
        numbers, patterns = distinct_rows(self.was_set | self.left_out)
        alone = (patterns.T * np.bincount(numbers).astype(float)) @ ~patterns
        return alone + alone.T >= MIN_GROUP_ROWS

    @cached_property
    def rows_for(self) -> np.ndarray:
        """(d, G) how many of each group's rows tell of each variable's equation."""
        return pd.DataFrame(~self.left_out).groupby(self.group).sum().to_numpy().T


def _groups(was_set: np.ndarray, condition: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pattern, patterns = distinct_rows(was_set)
    cell, _ = pd.factorize(condition * len(patterns) + pattern)
    sizes = np.bincount(cell, was_set.any(1))
    is_kept = np.argsort(np.argsort(-sizes, kind="stable")) < _MAX_TARGETED_GROUPS
    is_kept &= sizes >= MIN_GROUP_ROWS
    group, _ = pd.factorize(condition * (len(patterns) + 1) + (pattern + 1) * is_kept[cell])
    _, firsts = np.unique(group, return_index=True)
    return group, was_set[firsts] & is_kept[cell[firsts], None]


def _most_typical_first(
    by_group: "pd.api.typing.DataFrameGroupBy", sizes: np.ndarray, has_targets: np.ndarray
) -> np.ndarray:
    """Groups without targets, and among those the nearest to all rows in means and spreads.

    Each experiment moves a few variables away from the control, so the control is the medoid.
    """
    spreads = by_group.std(ddof=0).to_numpy()
    typical = sizes @ spreads / sizes.sum()
    typical = np.where(typical > 0, typical, np.inf)
    places = np.hstack([by_group.mean().to_numpy() / typical, np.log(spreads / typical + 0.05)])
    distances = np.array([sizes @ np.abs(places - place).sum(1) for place in places])
    return np.lexsort(((distances / sizes.sum()).round(6), has_targets))
