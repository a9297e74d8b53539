"""Each variable's best straight line in x, for an x that is no clean mixture of the variables."""

import numpy as np
from sklearn.linear_model import RidgeCV

from elsewise.latent.unmixing.experiments import Experiments
from elsewise.latent.unmixing.recovery import POOR_QUALITY, Recovery, poor_recovery


def regression_recovery(experiments: Experiments) -> Recovery:
    """Every variable must have varying known values. All its error is of unknown form."""
    x, latents = experiments.sensors.astype(float), len(experiments.names)
    centre, scale = x.mean(0), np.where(x.std(0) > 0, x.std(0), np.inf)
    encoder = experiments.linear_encoder(np.zeros((len(centre), latents)), centre)
    recovery = Recovery.of_nothing(encoder, latents)
    for node, values in enumerate(experiments.values.T):
        known = ~np.isnan(values)
        rows, truth = (x[known] - centre) / scale, values[known]
        ridge = RidgeCV(np.logspace(-6, 3, 10)).fit(rows, truth)
        # Its score is the mean squared error of rows that are left out.
        explained = float(np.clip(1 + ridge.best_score_ / truth.var(), 1e-6, 1))
        # Undo the regression to the mean, so that the error is independent of the truth.
        line = ridge.coef_ / max(explained, POOR_QUALITY**2)
        encoder.matrix[:, node] = line / scale
        encoder.offset[node] = truth.mean() - rows.mean(0) @ line - centre @ (line / scale)
        recovery.unexplained[node] = recovery.error[node, node] = np.var(rows @ line - truth)
        recovery.quality[node] = explained**0.5
        if recovery.quality[node] < POOR_QUALITY:
            recovery.obstacles[node] = poor_recovery(experiments.names[node], explained**0.5)
    recovery.has_units = recovery.is_encoded = recovery.identified
    recovery.hides_confounding = bool(recovery.obstacles)
    return recovery
