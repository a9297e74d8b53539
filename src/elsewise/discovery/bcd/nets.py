"""BCD Nets (Cundy, Grover and Ermon 2021): variational inference over linear Gaussian graphs."""

import numpy as np
import torch
from torch import Tensor

from elsewise.discovery.bcd.variational import Draws, VariationalDag, thresholded
from elsewise.discovery.samplers.sampling import Graphs
from elsewise.discovery.scores.building import centred_scatter
from elsewise.discovery.weights import Weights
from elsewise.progress import progress_bar
from elsewise.randomness import torch_generator

_MIN_STEPS, _STEPS_A_VARIABLE, _DRAWS = 800, 150, 24


@torch.inference_mode(False)
@torch.enable_grad()
def bcd_nets(
    values: np.ndarray, was_set: np.ndarray, equal_variances: bool, seed: int
) -> tuple[Graphs, Weights]:
    """Columns are standardised, each alone or, for equal variances, all by one factor."""
    variables = values.shape[1]
    units = np.full(variables, values.std(0).min()) if equal_variances else values.std(0)
    scatters = [centred_scatter(values[~is_set] / units) for is_set in was_set.T]
    scatter = torch.tensor(np.stack(scatters)).float()
    rows = torch.tensor((~was_set).sum(0)).float()
    # The horseshoe's global scale for an expected two edges a variable (Piironen and Vehtari 2017).
    shrinkage = 2 / (variables * len(values) ** 0.5)
    steps = max(_MIN_STEPS, _STEPS_A_VARIABLE * variables)
    posterior = VariationalDag(1, variables, equal_variances, torch_generator(seed, "bcd-nets"))
    optimiser = torch.optim.Adam(posterior.parameters(), 1e-2)
    with progress_bar("Fitting BCD Nets") as report:
        for step in range(steps):
            entropy = posterior.log_spread.sum()
            elbo = _log_joint(posterior(_DRAWS), scatter, rows, shrinkage).mean() + entropy
            optimiser.zero_grad()
            (-elbo / len(values)).backward()
            optimiser.step()
            report(step / steps)
    with torch.no_grad():
        return thresholded(posterior(1000).weights[0].double().numpy(), units, "bcd-nets")


def _log_joint(draws: Draws, scatter: Tensor, rows: Tensor, shrinkage: float) -> Tensor:
    """For each draw, its log likelihood and log prior, less the permutation's divergence."""
    assert draws.logits is not None
    residual = torch.eye(len(rows), dtype=torch.float32) - draws.weights[0]
    squares = torch.einsum("sij,jik,skj->sj", residual, scatter, residual)
    log_scales = draws.log_scales[0]
    likelihood = -(rows * log_scales + squares / (2 * (2 * log_scales).exp())).sum(1)
    # Zero for every DAG, but without its gradient the permutation is drawn towards cycles.
    likelihood = likelihood + rows.mean() * torch.linalg.slogdet(residual)[1]
    horseshoe = torch.log1p(2 * shrinkage**2 / (draws.lower[0] ** 2 + 1e-12)).log().sum(1)
    # The divergence between Gumbel noises stands in for that between permutations.
    divergence = (draws.logits[0] + (-draws.logits[0]).exp() - 1).sum((1, 2)) / len(rows)
    scale_prior = -(log_scales**2).mean(1) / 8
    return likelihood + horseshoe + scale_prior - divergence
