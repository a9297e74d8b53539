"""Linear mechanisms take their slopes from the posterior, which allows for the reading error.

Least squares on the readings would shrink each slope by the share of its cause that is error.
"""

from typing import cast

import numpy as np
import torch

from elsewise.latent.structure import Structure
from elsewise.mechanisms import LinearGaussian
from elsewise.scm.state import ModelState


def take_posterior_weights(
    state: ModelState,
    structure: Structure,
    names: list[str],
    z: np.ndarray,
    was_set: np.ndarray,
    error: np.ndarray,
) -> None:
    """A family's first replicate gets the mean of its draws, and each other one a draw."""
    if structure.working_weights is None:
        return
    for family, fitted in state.fitted.items():
        if family.name not in names or not fitted.replicates[0].is_linear:
            continue
        child, parents = names.index(family.name), [names.index(one) for one in family.parents]
        is_parent = np.isin(np.arange(len(names)), parents)
        has_family = (structure.working[:, :, child] == is_parent).all(1)
        draws = structure.working_weights[has_family][:, parents, child]
        rows = z[~was_set[:, child]]
        if not parents or not np.isfinite(draws).all() or len(rows) < 5:
            continue
        fitted.variants = {}
        for place, mechanism in enumerate(cast(list[LinearGaussian], fitted.replicates)):
            slopes = draws[place % len(draws)] if place else draws.mean(0)
            contrast = np.eye(len(names))[child]
            contrast[parents] = -slopes
            left, features = rows @ contrast, mechanism.features
            variance = max(left.var() - contrast @ error @ contrast, left.var() / 10)
            mechanism.weights[:, 0] = torch.tensor(slopes) * features.spread
            mechanism.intercept.fill_(left.mean() + float(features.centre.numpy() @ slopes))
            mechanism.scale.fill_(variance**0.5)
