"""What a screen needs before its variables can be unmixed: batches, and cells that escaped."""

import numpy as np
import pandas as pd
from scipy import linalg, special

_ROUNDS, _MIN_ESCAPED, _MIN_GAIN, _MAX_OVERLAP = 25, 0.02, 12.0, 0.4


def batch_offsets(x: np.ndarray, batch: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(batches, D), by least squares beside an effect for each set of `targets`.

    Where a batch holds one experiment only, the two cannot be parted, and the experiment keeps it.
    """
    table = pd.crosstab(batch, targets).to_numpy(float)
    by_batch, by_target = (group_sums(x, group) for group in (batch, targets))
    shares = table / table.sum(0)
    gram = np.diag(table.sum(1)) - shares @ table.T
    inverse = linalg.pinvh(gram, atol=1e-6, rtol=0)
    offsets = inverse @ (by_batch - shares @ by_target)
    return offsets - table.sum(1) @ offsets / len(x)


def group_sums(x: np.ndarray, group: np.ndarray) -> np.ndarray:
    return np.stack([x[group == own].sum(0, dtype=float) for own in range(group.max() + 1)])


def without_escapes(
    was_set: np.ndarray, values: np.ndarray, y: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Rows that an experiment of unknown value failed to change count as not set."""
    was_set, count = was_set.copy(), was_set.sum(1)
    for node in np.flatnonzero(np.isnan(values).all(0)):
        rows = np.flatnonzero(was_set[:, node] & (count == 1))
        was_set[rows, node] = ~_escaped(y[count == 0], y[rows], generator)
    return was_set


def _escaped(controls: np.ndarray, rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Which of an experiment's `rows` it failed to change.

    They are a mixture of the controls' normal distribution and a free one, which EM fits. Each row
    is drawn by its posterior, as cutting at a half would bias both parts.
    """
    if min(len(controls), len(rows)) < 10 * (rows.shape[1] + 2):
        return np.zeros(len(rows), bool)
    root = np.linalg.cholesky(np.cov(controls.T) + 1e-10 * np.diag(controls.var(0) + rows.var(0)))
    white = linalg.solve_triangular(root, (rows - controls.mean(0)).T, lower=True).T
    as_control = -(white**2).sum(1) / 2

    def as_changed(weights: np.ndarray) -> np.ndarray:
        centred = white - weights @ white / weights.sum()
        covariance = (centred.T * weights) @ centred / weights.sum() + 1e-6 * np.eye(len(root))
        own = np.linalg.cholesky(covariance)
        squares = (linalg.solve_triangular(own, centred.T, lower=True) ** 2).sum(0)
        return -squares / 2 - np.log(own.diagonal()).sum()

    alone = changed = as_changed(np.ones(len(rows)))
    share, posterior = 0.3, np.zeros(len(rows))
    for _ in range(_ROUNDS):
        posterior = special.expit(as_control - changed + special.logit(share))
        share = float(posterior.mean())
        if not _MIN_ESCAPED < share < 1 - 5 * len(root) / len(rows):
            return np.zeros(len(rows), bool)
        changed = as_changed(1 - posterior)
    mixed = np.logaddexp(as_control + np.log(share), changed + np.log1p(-share))
    # The free part can follow chance in each of its directions.
    is_clear = (mixed - alone).sum() > _MIN_GAIN + 2 * len(root)
    # Where the two parts overlap much, a skewed or curved experiment looks like a mixture too.
    is_clear &= np.mean(posterior * (1 - posterior)) < _MAX_OVERLAP * share * (1 - share)
    return is_clear & (generator.random(len(rows)) < posterior)
