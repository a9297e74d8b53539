"""Each row's chance of being in an arm of a study, given its covariates."""

import numpy as np

from elsewise.randomness import numpy_generator, random_subset
from elsewise.stats.stacking import stacking_weights

_FOLDS, _MAX_TRAINING_ROWS = 5, 20_000


def propensity(x: np.ndarray, is_in_arm: np.ndarray, unit_of_row: np.ndarray) -> np.ndarray:
    """Cross-fitted: a blend of logistic regression, boosted trees and the arm's plain share.

    The blend is the one that predicts left-out rows best (van der Laan et al. 2007), so a
    randomised arm gets next to constant weights. Folds keep a unit's rows together, and do not
    depend on a seed.
    """
    # These take a second to import, and most questions never come here.
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    guesses = np.full((len(x), 3), is_in_arm.mean())
    if not x.shape[1] or is_in_arm.all():
        return guesses[:, 0]
    x = 3 * np.arcsinh((x - x.mean(0)) / np.maximum(x.std(0), 1e-300) / 3)
    fold_of_row = _folds(is_in_arm, unit_of_row)
    for fold in np.unique(fold_of_row):
        is_left_out, train = fold_of_row == fold, np.flatnonzero(fold_of_row != fold)
        train = train[random_subset(len(train), _MAX_TRAINING_ROWS)]
        if len(np.unique(is_in_arm[train])) < 2:
            continue
        trees = HistGradientBoostingClassifier(
            max_iter=int(np.clip(len(train) // 20, 20, 80)),
            max_depth=3,
            l2_regularization=5,
            max_bins=63,
            early_stopping=False,
        )
        for column, learner in enumerate([LogisticRegression(max_iter=1000), trees], 1):
            learner.fit(x[train], is_in_arm[train])
            guesses[is_left_out, column] = learner.predict_proba(x[is_left_out])[:, 1]
    return guesses @ stacking_weights(guesses - is_in_arm[:, None])


def _folds(is_in_arm: np.ndarray, unit_of_row: np.ndarray) -> np.ndarray:
    """Units are shuffled, and dealt out by their share in the arm, so each fold has some of it."""
    shares = np.bincount(unit_of_row, is_in_arm) / np.bincount(unit_of_row)
    order = np.lexsort((numpy_generator(0, "folds").random(len(shares)), shares))
    return (order.argsort() % _FOLDS)[unit_of_row]
