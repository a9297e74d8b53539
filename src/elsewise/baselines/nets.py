"""BCD Nets (Cundy, Grover and Ermon 2021): variational inference over linear Gaussian graphs.

The model, the priors and the bound are the paper's, but q and its start differ. The paper keeps a
weight for each pair of *places* in the order, so that any swap of two variables hands their weights
to other edges. Here each pair of *variables* keeps its weight. Even so, the gradient says little of
the order once the weights fit it, so q starts from a good one (Chen, Drton and Wang 2019).
"""

import numpy as np
import torch
from torch import Generator, Tensor, nn

from elsewise.baselines.variational import LARGEST_LOGIT, gumbel_sinkhorn
from elsewise.progress import progress_bar
from elsewise.randomness import torch_generator
from elsewise.stats.descent import adam_steps
from elsewise.stats.moments import scatter_matrix
from elsewise.training.devices import without_autocast

_MIN_STEPS, _STEPS_A_VARIABLE, _DRAWS = 2000, 100, 8
_WEIGHTS_RATE, _ORDER_RATE = 3e-2, 5e-3


class _Posterior(nn.Module):
    """q(P) q(V) q(Σ), where the weights are those of V that run forwards in the order P."""

    def __init__(self, places: Tensor, equal_variances: bool, generator: Generator) -> None:
        super().__init__()
        variables = len(places)
        self.generator, self.sizes = generator, [variables**2, 1 if equal_variances else variables]
        self.mean = nn.Parameter(torch.zeros(sum(self.sizes), dtype=torch.float32))
        self.log_spread = nn.Parameter(torch.full_like(self.mean, -3))
        distances = (places[:, None] - torch.arange(variables)).abs().clamp(max=4)
        self.free_logits = nn.Parameter(8 * (1 - distances.float()))

    @property
    def logits(self) -> Tensor:
        return LARGEST_LOGIT * (self.free_logits / LARGEST_LOGIT).tanh()

    def forward(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weights [cause, effect], all of V, and the noises' log scales."""
        normal = torch.randn(count, len(self.mean), dtype=torch.float32, generator=self.generator)
        free, log_scales = (self.mean + self.log_spread.exp() * normal).split(self.sizes, 1)
        order = gumbel_sinkhorn(self.logits.expand(1, count, -1, -1), self.generator)[0]
        forwards = order @ torch.ones_like(self.logits).triu(1) @ order.mT
        return free.view_as(order) * forwards, free, log_scales


@without_autocast
@torch.inference_mode(False)
def bcd_nets(
    values: np.ndarray, was_set: np.ndarray, equal_variances: bool, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Drawn weight matrices of the standardised columns, and what each column was divided by.

    For equal variances, one factor divides them all.
    """
    variables = values.shape[1]
    units = np.full(variables, values.std(0).min()) if equal_variances else values.std(0)
    scatters = [scatter_matrix(values[~is_set] / units) for is_set in was_set.T]
    scatter = torch.tensor(np.stack(scatters)).float()
    rows = torch.tensor((~was_set).sum(0)).float()
    # The horseshoe's global scale for an expected two edges a variable (Piironen and Vehtari 2017).
    shrinkage = 2 / (variables * len(values) ** 0.5)
    steps = max(_MIN_STEPS, _STEPS_A_VARIABLE * variables)
    places = _first_places(np.sum(scatters, 0))
    posterior = _Posterior(places, equal_variances, torch_generator(seed, "bcd-nets"))
    rates: dict[Tensor, float] = {
        posterior.mean: _WEIGHTS_RATE,
        posterior.log_spread: _WEIGHTS_RATE,
        posterior.free_logits: _ORDER_RATE,
    }

    def loss() -> Tensor:
        return -_elbo(posterior, scatter, rows, shrinkage) / len(values)

    with progress_bar("Fitting BCD Nets") as report:
        for step in adam_steps(loss, rates, steps, decay=0.5):
            report(step / steps)
    with torch.no_grad():
        return posterior(1000)[0].double().numpy(), units


def _first_places(scatter: np.ndarray) -> Tensor:
    """Next is always the variable with the least variance, given those before it."""
    places = np.full(len(scatter), -1)
    for place in range(len(places)):
        node = np.where(places < 0, scatter.diagonal(), np.inf).argmin()
        places[node] = place
        scatter = scatter - np.outer(scatter[node], scatter[node]) / max(scatter[node, node], 1e-12)
    return torch.tensor(places)


def _elbo(posterior: _Posterior, scatter: Tensor, rows: Tensor, shrinkage: float) -> Tensor:
    weights, free, log_scales = posterior(_DRAWS)
    residual = (torch.eye(len(rows), dtype=torch.float32) - weights).permute(2, 1, 0)
    squares = (residual * (scatter @ residual)).sum(1).T
    likelihood = -(rows * log_scales + squares / (2 * (2 * log_scales).exp())).sum(1)
    horseshoe = torch.log1p(2 * shrinkage**2 / (free**2 + 1e-12)).log().sum(1)
    scale_prior = -(log_scales**2).mean(1) / 8
    # The divergence between Gumbel noises stands in for that between permutations.
    divergence = (posterior.logits + (-posterior.logits).exp() - 1).sum() / len(rows)
    return (likelihood + horseshoe + scale_prior).mean() + posterior.log_spread.sum() - divergence
