"""BCD Nets: variational inference over linear Gaussian graphs, permutation included."""

import numpy as np
import torch

from elsewise.discovery.samplers.sampling import Graphs
from elsewise.discovery.scores.building import centred_scatter
from elsewise.discovery.bcd.variational import VariationalDag, thresholded
from elsewise.discovery.weights import Weights
from elsewise.progress import progress_bar
from elsewise.randomness import seeded

_STEPS_A_VARIABLE, _DRAWS = 150, 24


def bcd_nets(
    values: np.ndarray, was_set: np.ndarray, equal_variances: bool, seed: int
) -> tuple[Graphs, Weights]:
    """Columns are standardised, each alone or, for equal variances, all by one factor."""
    variables = values.shape[1]
    units = np.full(variables, values.std(0).min()) if equal_variances else values.std(0)
    scatter = torch.tensor(
        np.stack([centred_scatter(values[~own] / units) for own in was_set.T])
    ).float()
    rows = torch.tensor((~was_set).sum(0)).float()
    # The horseshoe's global scale for an expected two edges a variable (Piironen and Vehtari 2017).
    shrinkage = 2 / (variables * len(values) ** 0.5)
    steps = max(800, _STEPS_A_VARIABLE * variables)
    with seeded(seed, "bcd-nets"), progress_bar("Fitting BCD Nets") as report:
        family = VariationalDag(1, variables, equal_variances)
        optimiser = torch.optim.Adam(family.parameters(), 1e-2)
        for step in range(steps):
            draws = family(_DRAWS)
            assert draws.logits is not None
            residual = torch.eye(variables) - draws.weights[0]
            squares = torch.einsum("sij,jik,skj->sj", residual, scatter, residual)
            log_scales = draws.log_scales[0]
            fit = -(rows * log_scales + squares / (2 * (2 * log_scales).exp())).sum(1)
            # Zero for every DAG, but without its gradient the permutation is drawn towards cycles.
            fit = fit + rows.mean() * torch.linalg.slogdet(residual)[1]
            horseshoe = torch.log1p(2 * shrinkage**2 / (draws.lower[0] ** 2 + 1e-12)).log().sum(1)
            # The divergence between Gumbel noises stands in for that between permutations.
            divergence = (draws.logits[0] + (-draws.logits[0]).exp() - 1).sum((1, 2)) / variables
            elbo = (
                fit + horseshoe - (log_scales**2).mean(1) / 8 - divergence
            ).mean() + family.log_spread.sum()
            optimiser.zero_grad()
            (-elbo / len(values)).backward()
            optimiser.step()
            report(step / steps)
        with torch.no_grad():
            return thresholded(family(1000).weights[0].double().numpy(), units, "bcd-nets")
