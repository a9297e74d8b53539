"""Regressions on some of the rows, which test what a score assumes."""

from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from elsewise.discovery.scores.splines import curves
from elsewise.stats.moments import centred

MAX_ROWS, MIN_ROWS = 5000, 80
_BINS = 5
_SIGNIFICANCE = 1e-4
# In nats a row. Splines that follow a true curve closely still leave some.
_NEGLIGIBLE_MISFIT = 0.005


def spread_rows(rows: int, count: int = MAX_ROWS) -> np.ndarray:
    """At most `count` positions, evenly spread."""
    return np.linspace(0, rows - 1, min(rows, count)).astype(int)


@dataclass
class Regressions:
    """Each has an intercept for every group.

    Attributes:
        blocks: Each variable's columns.
        group: (N,) each row's.
        is_usable: (N, d) the rows in which each variable follows its usual equation.
    """

    blocks: list[np.ndarray]
    group: np.ndarray
    is_usable: np.ndarray
    _curves: dict[int, np.ndarray] = field(default_factory=dict)

    def subset(self, rows: np.ndarray) -> "Regressions":
        blocks = [block[rows] for block in self.blocks]
        return Regressions(blocks, self.group[rows], self.is_usable[rows])

    def curves(self, variable: int) -> np.ndarray:
        if variable not in self._curves:
            column = self.blocks[variable][:, 0]
            is_curved = self.blocks[variable].shape[1] == 1 and np.ptp(column) > 0
            self._curves[variable] = curves(column) if is_curved else np.zeros((len(column), 0))
        return self._curves[variable]

    def features(self, variable: int, curved: bool) -> np.ndarray:
        block = self.blocks[variable]
        return np.hstack([block, self.curves(variable)]) if curved else block

    def residual(self, child: int, parents: np.ndarray, curved: bool = False) -> np.ndarray:
        """Of the child's first column, in its usable rows."""
        rows = self.is_usable[:, child]
        columns = [self.blocks[child][:, :1], *(self.features(node, curved) for node in parents)]
        table = centred(np.hstack(columns)[rows], self.group[rows])
        target, inputs = table[:, 0], table[:, 1:]
        return target - inputs @ least_squares(inputs, target)

    def misfit(self, graph: np.ndarray, children: np.ndarray, curved: bool) -> float:
        """The information that residuals share with parents, in nats a row; zero if it is chance.

        It is the mean over those of the `children` that have parents. χ² / 2n estimates it.
        """
        some, tests = self.subset(spread_rows(len(self.group), 4 * MAX_ROWS)), []
        for child in children:
            chi_square, degrees = some._dependence(child, np.flatnonzero(graph[:, child]), curved)
            if degrees:
                tests.append((chi_square, degrees, some.is_usable[:, child].sum()))
        if not tests:
            return 0.0
        chi_squares, all_degrees, rows = np.transpose(tests)
        nats = float(np.mean((chi_squares - all_degrees) / (2 * rows)))
        is_chance = stats.chi2.sf(chi_squares.sum(), all_degrees.sum()) > _SIGNIFICANCE
        return 0.0 if is_chance or nats < _NEGLIGIBLE_MISFIT else nats

    def has_gaussian_noise(self, graph: np.ndarray) -> bool:
        """By the skewness and the kurtosis of each variable's residuals."""
        some = self.subset(spread_rows(len(self.group)))
        return all(
            stats.normaltest(some.residual(child, np.flatnonzero(graph[:, child]))).pvalue
            > _SIGNIFICANCE
            for child in np.flatnonzero(some.is_usable.sum(0) >= MIN_ROWS).tolist()
        )

    def gains(self, graph: np.ndarray) -> tuple[float, float]:
        """What straight lines along `graph` explain, and what curves add, in nats a row."""
        squares = []
        for child in np.flatnonzero(graph.any(0) & (self.is_usable.sum(0) >= MIN_ROWS)).tolist():
            parents = np.flatnonzero(graph[:, child])
            fits = (parents[:0], False), (parents, False), (parents, True)
            squares.append([self.residual(child, *fit).var() + 1e-300 for fit in fits])
        alone, lines, bent = np.log(np.reshape(squares, (-1, 3))).sum(0) / 2
        return alone - lines, lines - bent

    def _dependence(self, child: int, parents: np.ndarray, curved: bool) -> tuple[float, float]:
        """Pearson's χ² of the residual against each parent, and its degrees of freedom.

        If the score's model is right, then noise of any shape is independent of the parents.
        """
        rows = self.is_usable[:, child]
        if rows.sum() < MIN_ROWS or not len(parents):
            return 0.0, 0.0
        group, residual = self.group[rows], self.residual(child, parents, curved)
        variances = np.bincount(group, residual**2) / np.maximum(np.bincount(group), 1)
        noise = _quantile_bins(residual / np.sqrt(variances[group] + 1e-300))
        chi_square = degrees = 0.0
        for parent in parents:
            level = _quantile_bins(centred(self.blocks[parent][rows, :1], group)[:, 0])
            table = np.bincount(level * _BINS + noise, minlength=_BINS**2).reshape(_BINS, _BINS)
            table = table[table.any(1)][:, table.any(0)]
            expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
            chi_square += ((table - expected) ** 2 / expected).sum()
            degrees += (table.shape[0] - 1) * (table.shape[1] - 1)
        return chi_square, degrees


def least_squares(inputs: np.ndarray, target: np.ndarray) -> np.ndarray:
    gram = inputs.T @ inputs + 1e-12 * max(len(inputs), 1) * np.eye(inputs.shape[1])
    return np.linalg.solve(gram, inputs.T @ target)


def _quantile_bins(values: np.ndarray) -> np.ndarray:
    # Rounding keeps ties from hanging on the units.
    ranks = stats.rankdata((values / (values.std() + 1e-300)).round(7))
    return ((ranks - 0.5) * _BINS / len(values)).astype(int)
