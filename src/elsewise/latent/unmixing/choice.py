"""Linear or neural unmixing, whichever the data calls for."""

import numpy as np

from elsewise.data.kinds import Counts, Image
from elsewise.diagnostics import AssumptionWarning, warn
from elsewise.errors import InputError, listing
from elsewise.latent.unmixing.encoder import MAX_LINEAR_DIMENSIONS, Encoder
from elsewise.latent.unmixing.experiments import Experiments
from elsewise.latent.unmixing.linear import linear_recovery
from elsewise.latent.unmixing.neural import check_has_values, held_out_rows, neural_recovery
from elsewise.latent.unmixing.projection import Projection
from elsewise.latent.unmixing.recovery import POOR_QUALITY, Recovery
from elsewise.latent.unmixing.regression import regression_recovery
from elsewise.latent.unmixing.screens import screen_recovery, without_escapes
from elsewise.training.budget import Budget
from elsewise.training.distributed import Workers
from elsewise.training.trainer import Trainer

_IMAGE_ENCODER_SHARE, _VECTOR_ENCODER_SHARE = 0.25, 0.8
_LINEAR_MISFIT = 1e-3
_SENSORS_A_TARGET = 5


def recover(
    experiments: Experiments,
    mixing: str,
    seed: int,
    budget: Budget,
    generator: np.random.Generator,
    workers: Workers,
) -> tuple[Recovery, Experiments]:
    """With the experiments as they turned out: a row that escaped its own counts as not set."""
    has_values = not np.isnan(experiments.values).all()
    if isinstance(experiments.kind, Counts):
        if mixing == "neural" or has_values:
            raise InputError(
                "Counts are unmixed linearly, from targets alone. Drop mixing and values."
            )
        return screen_recovery(experiments, generator)
    linear = None
    if mixing == "linear" or (mixing == "auto" and experiments.kind.size <= MAX_LINEAR_DIMENSIONS):
        projection = Projection.of(experiments)
        is_wide = experiments.kind.size >= _SENSORS_A_TARGET * len(experiments.names)
        if (
            projection.has_surplus
            and is_wide
            and not has_values
            and not experiments.kind.spatial_axes
        ):
            return screen_recovery(experiments, generator)
        experiments = without_escapes(experiments, projection.y, generator)
        linear = linear_recovery(experiments, projection, generator)
        if _is_linear(experiments, projection, linear):
            return linear, experiments
        if experiments.varying().all() and experiments.kind.size > len(experiments.names):
            by_lines = regression_recovery(experiments)
            everywhere, all_of_them = np.ones(len(experiments.x), bool), experiments.varying()
            linear = min(
                (linear, by_lines),
                key=lambda one: _held_out_error(one.encoder, experiments, everywhere, all_of_them),
            )
        may_be_neural = experiments.varying().any() or isinstance(experiments.kind, Image)
        if mixing == "auto" and (beyond := _beyond_the_set_values(experiments, linear)):
            message = (
                f"Most rows have {listing(beyond)} outside the values that the experiments set, "
                "where a network could only guess. So x is read by straight lines, which fit it "
                "only roughly. Set them within their usual range too."
            )
            warn(AssumptionWarning(message, beyond))
            return linear, experiments
        if mixing == "linear" or not may_be_neural:
            warn(
                AssumptionWarning(
                    "x does not look like a linear mixture of these variables plus sensor noise, "
                    "so the answer may be wrong. mixing='neural' can do better, given the varying "
                    "values that the experiments set.",
                    experiments.names,
                )
            )
            return linear, experiments
    check_has_values(experiments)
    if experiments.anchors or experiments.preprocessing.batches:
        raise InputError("anchors and condition need linear mixing. Pass mixing='linear'.")
    held_out = held_out_rows(experiments, generator)
    share = _IMAGE_ENCODER_SHARE if experiments.kind.spatial_axes else _VECTOR_ENCODER_SHARE
    workers.warm_up()
    part = budget.part("encoder", share)
    neural = neural_recovery(experiments, held_out, seed, part, Trainer(workers))
    if linear is None:
        return neural, experiments
    linear_error = _held_out_error(linear.encoder, experiments, held_out, neural.is_encoded)
    neural_error = _held_out_error(neural.encoder, experiments, held_out, neural.is_encoded)
    return neural if neural_error < 0.9 * linear_error else linear, experiments


def _beyond_the_set_values(experiments: Experiments, linear: Recovery) -> list[str]:
    """Variables that a line reads well, and that mostly lie where no row shows their value."""
    z, found = linear.encoder(experiments.x, experiments.batch), []
    for node in np.flatnonzero(linear.has_units & (linear.quality > POOR_QUALITY)):
        values, unset = experiments.values[:, node], z[~experiments.was_set[:, node], node]
        if len(unset) and np.mean((unset < np.nanmin(values)) | (unset > np.nanmax(values))) > 0.5:
            found.append(experiments.names[node])
    return found


def _is_linear(experiments: Experiments, projection: Projection, linear: Recovery) -> bool:
    """Whether linear unmixing explains the set values up to sensor noise."""
    if experiments.varying().all() and not linear.has_units.any():
        # It found no variable, so it has no misfit to show either.
        return False
    variances = linear.encoder(experiments.x, experiments.batch).var(0)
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
