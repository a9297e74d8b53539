"""Variables that move together, although an experiment on one leaves the other unmoved."""

from dataclasses import dataclass

import numpy as np

from elsewise.discovery.design import MIN_GROUP_ROWS
from elsewise.stats.least_squares import least_squares, residuals
from elsewise.stats.moments import centred

_NOTHING, _CLEAR = 3.0, 4.0
"""In standard errors."""
_LOWER_QUARTILE = 0.1015
"""Of a squared standard normal."""


@dataclass
class ExperimentalEvidence:
    """N rows of d variables.

    Attributes:
        values: (N, d) numbers.
        was_set: (N, d) the cells that experiments set.
        group: (N,) the rows of a group share a batch, and their targets.
    """

    values: np.ndarray
    was_set: np.ndarray
    group: np.ndarray

    def __post_init__(self) -> None:
        self._is_usual, self._is_single = (self.was_set.sum(1) == count for count in (0, 1))
        self._inflation = self._batch_inflation()

    @property
    def have_offsets(self) -> bool:
        return self._inflation > 1

    def _batch_inflation(self) -> float:
        """How far the experiments' means stray beyond chance, as a ratio of variances.

        Of two variables at most one moves the other, so half of the mean responses should be
        nothing. If hardly any is, the experiments have offsets of their own.
        """
        usual = self.values[self._is_usual]
        scores: list[float] = []
        for trial in np.flatnonzero(np.bincount(self.group[self._is_single]) >= MIN_GROUP_ROWS):
            is_trial = self._is_single & (self.group == trial)
            rows, is_unset = self.values[is_trial], ~self.was_set[is_trial].any(0)
            if len(usual) >= MIN_GROUP_ROWS:
                error = rows.var(0) / len(rows) + usual.var(0) / len(usual) + 1e-300
                scores.extend(((rows.mean(0) - usual.mean(0)) ** 2 / error)[is_unset])
        quartile = np.quantile(scores, 0.25) if scores else 0.0
        return 1 + max(float(quartile) - 1, 0) / _LOWER_QUARTILE

    def response(self, cause: int, effect: int) -> tuple[float, float] | None:
        """The slope that setting `cause` shows, and its variance, if it leaves `effect` unmoved.

        It is read both from the experiment's mean and from row to row within it.
        """
        is_usual, is_trial = self._is_usual, self.was_set[:, cause] & self._is_single
        if min(is_usual.sum(), is_trial.sum()) < MIN_GROUP_ROWS:
            return None
        usual, trials = (self.values[rows][:, [cause, effect]] for rows in (is_usual, is_trial))
        group = self.group[is_trial]
        responses = [_slope(*centred(trials, group).T)]
        # A batch moves the mean too, by about as much as the usual rows' batches differ.
        spread = centred(usual, self.group[is_usual])[:, 1].var()
        batches = usual[:, 1].var() - spread
        for trial in np.flatnonzero(np.bincount(group) >= MIN_GROUP_ROWS):
            rows = trials[group == trial]
            moved, response = rows.mean(0) - usual.mean(0)
            error = rows[:, 1].var() / len(rows) + spread / len(usual)
            error = max(error + 2 * batches, error * self._inflation)
            responses.append((response / (moved or 1e-100), error / (moved**2 + 1e-200)))
        estimates, variances = np.transpose(responses)
        if (estimates**2 > _NOTHING**2 * variances).any():
            return None
        precision = (1 / variances).sum()
        return (estimates / variances).sum() / precision, 1 / precision

    def unmoved(self) -> np.ndarray:
        """(d, d) whether the experiment on each variable leaves each other one unmoved."""
        found = np.zeros(2 * self.values.shape[1:], bool)
        for cause in np.flatnonzero(self.was_set.any(0)).tolist():
            found[cause] = [bool(self.response(cause, effect)) for effect in range(len(found))]
        return found

    def leaves_unmoved(self, cause: int, effect: int, given: np.ndarray) -> bool:
        """Whether setting `cause` clearly fails to do what its slope, `given`, predicts."""
        rows, response = self._is_usual, self.response(cause, effect)
        if response is None or rows.sum() < MIN_GROUP_ROWS * (2 + len(given)):
            return False
        # The experiment shows the total effect, in which paths may cancel. So must the slope.
        given = np.array([node for node in given.tolist() if self.response(cause, node)], int)
        usual = centred(self.values[rows][:, [cause, effect, *given]], self.group[rows])
        left, _ = residuals(usual[:, 2:], usual[:, :2])
        slope, variance = _slope(*left.T)
        return bool((slope - response[0]) ** 2 > _CLEAR**2 * (variance + response[1]))

    def share_a_cause(self, first: int, second: int, graph: np.ndarray) -> bool:
        """Whether they move together given their other parents, and neither moves the other."""
        given = np.setdiff1d(np.flatnonzero(graph[:, first] | graph[:, second]), [first, second])
        return self.leaves_unmoved(first, second, given) and self.leaves_unmoved(
            second, first, given
        )

    def refuted_edges(self, likely: np.ndarray, graph: np.ndarray) -> np.ndarray:
        """The `likely` edges whose cause's own experiment leaves the effect unmoved."""
        refuted = np.zeros_like(likely)
        for cause, effect in np.argwhere(likely & self.was_set.any(0, keepdims=True).T).tolist():
            given = np.setdiff1d(np.flatnonzero(graph[:, effect]), cause)
            refuted[cause, effect] = self.leaves_unmoved(cause, effect, given)
        return refuted

    def unconfirmed_edges(self, likely: np.ndarray) -> np.ndarray:
        found = np.zeros_like(likely)
        for effect in np.flatnonzero(likely.any(0)).tolist():
            parents = np.flatnonzero(likely[:, effect])
            found[self._unconfirmed_parents(effect, parents), effect] = True
        return found

    def _unconfirmed_parents(self, effect: int, parents: np.ndarray) -> np.ndarray:
        """Those that were set, and whose slope vanishes when only the experiments estimate it.

        That is two-stage least squares, with the groups and the set values as instruments. It also
        sees through a hidden cause that acts beside a true path.
        """
        rows = ~self.was_set[:, effect]
        group, values, was_set = self.group[rows], self.values[rows], self.was_set[rows]
        table = values[:, [effect, *parents]] - values[:, [effect, *parents]].mean(0)
        within = centred(table, group)
        assigned = centred(values * was_set, group)[:, was_set.any(0)]
        explained = table - within + assigned @ least_squares(assigned, within)
        y, x = explained[:, 0], explained[:, 1:]
        inverse = np.linalg.inv(x.T @ x + 1e-9 * np.eye(len(parents)))
        slopes = inverse @ x.T @ y
        # Batch offsets show as a misfit between groups, and then set the error.
        spare = len(np.unique(group)) - 1 + assigned.shape[1] - len(parents)
        misfit = ((y - x @ slopes) ** 2).sum() / max(spare, 1)
        variance = max((table[:, 0] - table[:, 1:] @ slopes).var(), misfit) * inverse.diagonal()
        is_set = was_set[:, parents].sum(0) >= MIN_GROUP_ROWS
        is_nothing = slopes**2 < _NOTHING**2 * variance
        gaps = slopes - least_squares(table[:, 1:], table[:, 0])
        return parents[is_set & is_nothing & (gaps**2 > slopes**2)]


def _slope(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """With its variance. Both are centred."""
    squares = float(x @ x)
    if squares < 1e-12 * len(x):
        return 0.0, 1e300
    slope = float(x @ y) / squares
    return slope, float(((y - slope * x) ** 2).mean()) / squares + 1e-300
