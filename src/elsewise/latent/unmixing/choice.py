"""Linear or neural unmixing, whichever the data calls for."""

import numpy as np

from elsewise.data.kinds import Image
from elsewise.diagnostics import AssumptionWarning, warn
from elsewise.latent.experiments import Experiments
from elsewise.latent.unmixing.encoder import Encoder
from elsewise.latent.unmixing.linear import linear_recovery
from elsewise.latent.unmixing.neural import check_has_values, held_out_rows, neural_recovery
from elsewise.latent.unmixing.projection import MAX_LINEAR_DIMENSIONS, Projection
from elsewise.latent.unmixing.recovery import Recovery
from elsewise.training.budget import Budget
from elsewise.training.distributed import Workers
from elsewise.training.trainer import Trainer

_IMAGE_ENCODER_SHARE, _VECTOR_ENCODER_SHARE = 0.25, 0.8
_LINEAR_MISFIT = 1e-3


def recover(
    experiments: Experiments,
    mixing: str,
    seed: int,
    budget: Budget,
    generator: np.random.Generator,
    workers: Workers,
) -> Recovery:
    linear = None
    if mixing == "linear" or (mixing == "auto" and experiments.x[0].size <= MAX_LINEAR_DIMENSIONS):
        projection = Projection.of(experiments)
        linear = linear_recovery(experiments, projection, generator)
        if _is_linear(experiments, projection, linear):
            return linear
        may_be_neural = experiments.varying().any() or isinstance(experiments.kind, Image)
        if mixing == "linear" or not may_be_neural:
            warn(
                AssumptionWarning(
                    "x does not look like a linear mixture of these variables plus sensor noise, "
                    "so the answer may be wrong. mixing='neural' can do better, given the varying "
                    "values that the experiments set.",
                    experiments.names,
                )
            )
            return linear
    check_has_values(experiments)
    held_out = held_out_rows(experiments, generator)
    share = _IMAGE_ENCODER_SHARE if experiments.kind.spatial_axes else _VECTOR_ENCODER_SHARE
    workers.warm_up()
    part = budget.part("encoder", share)
    neural = neural_recovery(experiments, held_out, seed, part, Trainer(workers))
    if linear is None:
        return neural
    linear_error = _held_out_error(linear.encoder, experiments, held_out, neural.is_encoded)
    neural_error = _held_out_error(neural.encoder, experiments, held_out, neural.is_encoded)
    return neural if neural_error < 0.9 * linear_error else linear


def _is_linear(experiments: Experiments, projection: Projection, linear: Recovery) -> bool:
    """Whether linear unmixing explains the set values up to sensor noise."""
    variances = linear.encoder(experiments.x).var(0)
    if (linear.unexplained > _LINEAR_MISFIT * variances).any():
        return False
    return not projection.has_surplus or bool((linear.quality**2 > 1 - _LINEAR_MISFIT).all())


def _held_out_error(
    encoder: Encoder, experiments: Experiments, held_out: np.ndarray, compared: np.ndarray
) -> float:
    """The squared error of the set values as a share of their variance, summed over variables."""
    truth = experiments.values[held_out][:, compared]
    estimates = encoder(experiments.x[held_out])[:, compared]
    return np.sum(np.nanmean((estimates - truth) ** 2, axis=0) / np.nanvar(truth, axis=0))
