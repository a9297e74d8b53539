"""Posteriors by listing every DAG, with scores written out from their textbook formulas."""

import functools
import itertools

import numpy as np
import pandas as pd
from scipy.special import gammaln, multigammaln, softmax


@functools.cache
def all_dags(variables):
    pairs = np.triu_indices(variables, 1)
    states = np.array(list(itertools.product(range(3), repeat=len(pairs[0]))))
    graphs = np.zeros((len(states), variables, variables), int)
    graphs[:, *pairs], graphs[:, *pairs[::-1]] = states == 1, states == 2
    return graphs[~np.linalg.matrix_power(graphs, variables).any((1, 2))]


def bge(values, was_set):
    """The ratio of two Wishart marginal likelihoods, on the rows where the child was not set."""
    variables = values.shape[1]
    scatters = [np.cov(values[~own].T) * ((~own).sum() - 1) for own in was_set.T]
    degrees = (~was_set).sum(0) - 1
    prior = np.diag(
        [2 / np.linalg.inv(scatters[j])[j, j] / (degrees[j] - variables) for j in range(variables)]
    )

    def marginal(child, columns):
        if not columns:
            return 0.0
        block, before = np.ix_(columns, columns), (2 + len(columns)) / 2
        after = before + degrees[child] / 2
        gammas = multigammaln(after, len(columns)) - multigammaln(before, len(columns))
        return (
            gammas
            + before * np.linalg.slogdet(prior[block])[1]
            - after * np.linalg.slogdet((prior + scatters[child])[block])[1]
        )

    return lambda child, parents: marginal(child, [*parents, child]) - marginal(child, parents)


def bdeu(values, was_set):
    levels = values.max(0) + 1

    def marginal(child, columns):
        counts = (
            pd.DataFrame(values[~was_set[:, child]]).assign(all=0).value_counts([*columns, "all"])
        )
        share = 1 / levels[columns].prod()
        return (gammaln(counts + share) - gammaln(share)).sum()

    return lambda child, parents: marginal(child, [*parents, child]) - marginal(child, parents)


def posterior(score, variables, keep=lambda graphs: True):
    graphs, bits = all_dags(variables), 1 << np.arange(variables)
    table = np.array(
        [
            [
                0 if mask >> child & 1 else score(child, np.flatnonzero(mask & bits).tolist())
                for mask in range(2**variables)
            ]
            for child in range(variables)
        ]
    )
    totals = table[np.arange(variables), bits @ graphs].sum(1) - graphs.sum((1, 2)) * np.log(
        variables - 1
    )
    return graphs, softmax(np.where(keep(graphs), totals, -np.inf))
