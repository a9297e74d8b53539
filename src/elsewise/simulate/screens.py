"""Screens with a known graph, in which a method is told only each row's target."""

import numpy as np
import pandas as pd
from scipy import sparse

from elsewise.data.dataset import Dataset
from elsewise.simulate.latent import LatentProblem
from elsewise.simulate.networks import RandomSCM


def knockout_problem(
    seed: int,
    variables: int,
    *,
    kind: str = "hard",
    rows: int = 2000,
    sensors: int | None = None,
    sensor_noise: float = 0.1,
    escaping: float = 0.0,
    anchored: bool = False,
) -> LatentProblem:
    """`rows` for the control and for each target, on an ER-1 graph.

    Args:
        kind: "hard" draws the target around a mean of its own, 2 to 4 below zero, with half its
            usual noise. "shift" adds that mean to it, and "scale" triples its noise.
        sensors: By default, six for each variable.
        escaping: The share of a target's rows that the experiment fails to change.
        anchored: Whether sensor j reads variable j alone.
    """
    generator = np.random.default_rng(seed)
    scm = RandomSCM.draw(variables, 1, generator)
    named = np.eye(variables + 1, variables, -1, dtype=bool).repeat(rows, 0)
    hit = named & (generator.random((len(named), 1)) >= escaping)
    noise, means = generator.normal(size=named.shape), -generator.uniform(2, 4, variables)
    if kind == "hard":
        z = scm.solve(noise, np.where(hit, means + noise / 2, np.nan))
    else:
        z = scm.solve(noise + hit * (means if kind == "shift" else 2 * noise))
    mixing = generator.normal(size=(variables, sensors or 6 * variables))
    if anchored:
        mixing[:, :variables] = np.eye(variables)
    x = z.to_numpy() @ mixing
    x += sensor_noise * generator.normal(size=x.shape)
    targets = pd.DataFrame(named, columns=scm.names)
    return LatentProblem(x, targets, targets * np.nan, z, scm, lambda z: z @ mixing)


def as_cells(problem: LatentProblem, genes: int, seed: int) -> Dataset:
    """The latent variables as sparse counts, with library sizes around 5,000 and three batches.

    Each variable moves a tenth of the genes, by about 15% for each of its standard deviations.
    """
    generator, z = np.random.default_rng(seed), problem.z.to_numpy()
    shape = (z.shape[1], genes)
    loadings = 0.15 * generator.normal(size=shape) * (generator.random(shape) < 0.1)
    loadings /= z[~problem.intervened.any(axis=1)].std(0)[:, None] ** 0.5
    baselines = generator.normal(size=genes) + 0.2 * generator.normal(size=(3, genes))
    batch, blocks = generator.integers(3, size=len(z)), []
    for rows in np.array_split(np.arange(len(z)), 1 + len(z) * genes // 2**22):
        rates = np.exp(z[rows] @ loadings + baselines[batch[rows]])
        rates *= generator.lognormal(np.log(5000), 0.4, (len(rows), 1)) / rates.sum(1)[:, None]
        blocks.append(sparse.csr_matrix(generator.poisson(rates).astype(np.int32)))
    return Dataset(
        pd.DataFrame({"batch": batch}),
        arrays={"expression": sparse.vstack(blocks, "csr")},
        features={"expression": [f"g{gene}" for gene in range(genes)]},
        intervened=problem.intervened,
        condition="batch",
    )
