"""Sums and samples over all DAGs, by dynamic programming over subsets.

After Tian and He (2009) and Talvitie et al. (2019). Sets of variables are bit masks, V is the set
of them all, and wⱼ(P) is the weight of variable j with parents P. `tables`, `within` and `rest`
hold the logarithms of w, A and R:

    Aⱼ(U) = Σ_{P ⊆ U} wⱼ(P)
    R(S)  = Σ_{∅ ≠ T ⊆ S} (−1)^(|T| + 1) R(S − T) Π_{j ∈ T} Aⱼ(V − S),    R(∅) = 1.

R(S) is the weight of all acyclic choices of parents for S, when all the other variables come
before it, so R(V) is the evidence. The sum is inclusion-exclusion over the sets T of roots of S.
No term exceeds the sum, so its signs cost little precision. There are 3^d terms in all.
"""

import math

import numpy as np

from elsewise.discovery.compiling import compiled, inner
from elsewise.discovery.samplers.subsets import over_subsets

# A term this far below a sum, in logarithms, is lost in float64: e⁻⁴⁵ is 3e-20.
_NEGLIGIBLE = 45.0


def exact_posterior(
    tables: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Edge probabilities (d, d) and independent samples (count, d, d), from tables (d, 2^d)."""
    variables = len(tables)
    tables = tables - tables.max(1, keepdims=True)
    within = over_subsets(np.logaddexp, tables)
    rest = _sum_over_graphs(within)
    probabilities = np.zeros((variables, variables))
    _add_edge_probabilities(within, rest, np.zeros(len(rest)), probabilities)
    masks = _sample(tables, within, rest, generator.random((count, 2, variables)))
    samples = masks[:, None, :] >> np.arange(variables)[:, None] & 1
    return probabilities.clip(0, 1), samples.astype(bool)


@inner
def _root_terms(
    within: np.ndarray,
    rest: np.ndarray,
    group: int,
    roots: np.ndarray,
    terms: np.ndarray,
    signs: np.ndarray,
) -> int:
    """For each subset of `group`, the log weight of the graphs in which it is all roots."""
    earlier, size = (len(rest) - 1) ^ group, 1
    roots[0], terms[0], signs[0] = 0, 0.0, -1.0
    for node in range(len(within)):
        if group >> node & 1:
            for position in range(size):
                roots[size + position] = roots[position] | 1 << node
                terms[size + position] = terms[position] + within[node, earlier]
                signs[size + position] = -signs[position]
            size *= 2
    for position in range(size):
        terms[position] += rest[group ^ roots[position]]
    return size


@compiled
def _sum_over_graphs(within: np.ndarray) -> np.ndarray:
    sets = within.shape[1]
    rest = np.empty(sets)
    rest[0] = 0.0
    roots = np.empty(sets, np.int64)
    terms = np.empty(sets)
    signs = np.empty(sets)
    for group in range(1, sets):
        size = _root_terms(within, rest, group, roots, terms, signs)
        top, total = -np.inf, 0.0
        for position in range(1, size):
            if terms[position] > top:
                top = terms[position]
        for position in range(1, size):
            if terms[position] > top - _NEGLIGIBLE:
                total += signs[position] * math.exp(terms[position] - top)
        rest[group] = top + math.log(total) if total > 0 else -np.inf
    return rest


@compiled
def _add_edge_probabilities(
    within: np.ndarray, rest: np.ndarray, influence: np.ndarray, probabilities: np.ndarray
) -> None:
    """By differentiating the log of the sum, from the whole set down.

    `influence[S]` is ∂ log R(V) / ∂ log R(S), and `as_root[j]` is ∂ log R(V) / ∂ log Aⱼ(U) for
    U = V − S. Of the weight Aⱼ(U), the share 1 − Aⱼ(U − {i}) / Aⱼ(U) has i as a parent, so

        P(i → j) = Σ_U as_root[j] (1 − Aⱼ(U − {i}) / Aⱼ(U)).
    """
    variables, sets = within.shape
    roots, terms, signs = np.empty(sets, np.int64), np.empty(sets), np.empty(sets)
    as_root = np.empty(variables)
    influence[-1] = 1.0
    for group in range(sets - 1, 0, -1):
        if abs(influence[group]) < 1e-18:
            continue
        earlier = (sets - 1) ^ group
        for node in range(variables):
            as_root[node] = 0.0
        for position in range(1, _root_terms(within, rest, group, roots, terms, signs)):
            if terms[position] > rest[group] - _NEGLIGIBLE:
                share = influence[group] * signs[position] * math.exp(terms[position] - rest[group])
                influence[group ^ roots[position]] += share
                for node in range(variables):
                    as_root[node] += share * (roots[position] >> node & 1)
        for effect in range(variables):
            for cause in range(variables):
                if as_root[effect] != 0 and earlier >> cause & 1:
                    without = math.exp(
                        within[effect, earlier ^ 1 << cause] - within[effect, earlier]
                    )
                    probabilities[cause, effect] += as_root[effect] * (1 - without)


def _sample(
    tables: np.ndarray, within: np.ndarray, rest: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Parent masks, layer by layer from the roots."""
    count, (variables, sets) = len(uniforms), within.shape
    parents = np.zeros((count, variables), np.int64)
    groups, layers = np.full(count, sets - 1), np.zeros(count, np.int64)
    for depth in range(variables):
        by_state = np.argsort(groups * sets + layers)
        _add_layer(tables, within, rest, uniforms, depth, by_state, groups, layers, parents)
    return parents


@compiled
def _add_layer(
    tables: np.ndarray,
    within: np.ndarray,
    rest: np.ndarray,
    uniforms: np.ndarray,
    depth: int,
    by_state: np.ndarray,
    groups: np.ndarray,
    layers: np.ndarray,
    parents: np.ndarray,
) -> None:
    """`groups` are yet to be placed, after the last `layers`. Like samples share their work."""
    variables, sets = within.shape
    roots, weights, signs = np.empty(sets, np.int64), np.empty(sets), np.empty(sets)
    state, size, total = -1, 0, 0.0
    for sample in by_state:
        group, layer = groups[sample], layers[sample]
        if group == 0:
            continue
        if group * sets + layer != state:
            state, size = (
                group * sets + layer,
                _root_terms(within, rest, group, roots, weights, signs),
            )
            for position in range(size):
                weights[position] = math.exp(weights[position] - rest[group])
            total = _next_layers(within, weights[:size], group, layer)
        point, position = uniforms[sample, 0, depth] * total, 1
        while position < size - 1 and weights[position] <= point:
            position += 1
        chosen, earlier = roots[position], (sets - 1) ^ group
        for node in range(variables):
            if chosen >> node & 1 and layer:
                parents[sample, node] = _parent_set(
                    tables[node], within[node], earlier, layer, uniforms[sample, 1, node]
                )
        groups[sample], layers[sample] = group ^ chosen, chosen


@inner
def _next_layers(within: np.ndarray, weights: np.ndarray, group: int, layer: int) -> float:
    """Turn weights of being roots into cumulative ones of being exactly the roots, each with a
    parent in the last `layer`. Returns their total.
    """
    earlier, stride = (within.shape[1] - 1) ^ group, 1
    for node in range(len(within)):
        if group >> node & 1:
            hits = 1.0
            if layer and within[node, earlier] > -np.inf:
                hits = -math.expm1(within[node, earlier ^ layer] - within[node, earlier])
            for position in range(len(weights)):
                if position & stride == 0:
                    weights[position] -= weights[position + stride]
                    weights[position + stride] *= hits
            stride *= 2
    weights[0] = 0
    for position in range(1, len(weights)):
        weights[position] = weights[position - 1] + (weights[position] > 0) * weights[position]
    return weights[-1]


@inner
def _parent_set(
    table: np.ndarray, within: np.ndarray, earlier: int, layer: int, uniform: float
) -> int:
    """Draw a subset of `earlier` that meets `layer`, in proportion to its weight."""
    left = -uniform * math.expm1(within[earlier ^ layer] - within[earlier])
    subset = chosen = earlier
    while subset and left >= 0:
        if subset & layer and table[subset] > within[earlier] - _NEGLIGIBLE:
            left -= math.exp(table[subset] - within[earlier])
            chosen = subset
        subset = (subset - 1) & earlier
    return chosen
