"""The directions of x in which experiments move its mean, where x also varies in many other ways.

Within conditions, x follows a factor model with the covariance Σ = LLᵀ + Ψ. An experiment that
moves the mean by Δ is best seen along Σ⁻¹Δ (Fisher 1936). The part of Δ outside the factors is kept
only in the features where it stands out from chance.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse, stats

from elsewise.latent.screening import group_sums
from elsewise.stats.moments import noise_edge

_ROUNDS, _SPARE_FACTORS = 3, 30
_FALSE_ALARMS = 0.001
_CLEAR_FEATURE = 3.0
# The squared distance, in standard deviations, below which single cells show next to nothing.
_LEAST_SEPARATION = 0.25
_ALIKE = 0.8


@dataclass
class Discriminants:
    """Of d targets.

    Attributes:
        directions: (D, d) Σ⁻¹Δ.
        products: (d, d) ΔᵀΣ⁻¹Δ, less what chance adds to it.
        has_effect: (d,) whether the target moves x, beyond chance and enough to read.
        noise: (D,) Ψ.
    """

    directions: np.ndarray
    products: np.ndarray
    has_effect: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, was_set: np.ndarray, conditions: np.ndarray) -> "Discriminants":
        sums, sizes = group_sums(x, conditions), np.bincount(conditions)
        means = sums / sizes[:, None]
        within = np.zeros((x.shape[1], x.shape[1]))
        for rows in np.array_split(np.arange(len(x)), 1 + x.size // 2**23):
            left = x[rows] - means[conditions[rows]].astype(x.dtype)
            within += left.T @ left / (len(x) - len(sizes))
        noise, strengths, factors = _factors(within, len(x), was_set.shape[1] + _SPARE_FACTORS)

        targets = was_set[np.unique(conditions, return_index=True)[1]]
        design = np.column_stack([np.ones(len(sizes)), targets])
        inverse = np.linalg.pinv((design.T * sizes) @ design, hermitian=True)
        shifts = (inverse @ design.T @ sums)[1:] / noise**0.5
        variances = inverse.diagonal()[1:].clip(1e-12)
        shared = shifts @ factors
        own = shifts - shared @ factors.T
        scores = own / variances[:, None] ** 0.5
        # A rare feature is far from normal in a few rows, so each is judged by its own error too.
        for place in np.flatnonzero(was_set.sum(0) > 1):
            scores[place] /= (x[was_set[:, place]].var(0) / within.diagonal().clip(1e-300)).clip(
                1
            ) ** 0.5
        own *= (1 - _CLEAR_FEATURE**2 / (scores**2 + 1e-300)).clip(0)
        own -= own @ factors @ factors.T
        products = shared / strengths @ shared.T + own @ own.T - len(strengths) * inverse[1:, 1:]

        level = _FALSE_ALARMS / len(shifts)
        in_factors = (shared**2 / strengths).sum(1) / variances
        is_clear = in_factors > stats.chi2.isf(level, max(len(strengths), 1))
        is_clear |= np.abs(scores).max(1) > stats.norm.isf(level / x.shape[1])
        has_effect = is_clear & (products.diagonal() > _LEAST_SEPARATION) & was_set.any(0)
        directions = (shared / strengths @ factors.T + own).T / noise[:, None] ** 0.5
        return cls(directions, products, has_effect, noise)

    def distinct_groups(self, among: np.ndarray) -> list[list[int]]:
        """The targets that have an effect, together where their effects are alike."""
        kept = np.flatnonzero(self.has_effect & among)
        lengths = self.products.diagonal()[kept] ** 0.5
        is_alike = np.abs(self.products[np.ix_(kept, kept)]) > _ALIKE * np.outer(lengths, lengths)
        count, labels = sparse.csgraph.connected_components(is_alike)
        return [kept[labels == label].tolist() for label in range(count)]

    def direction(self, group: list[int]) -> np.ndarray:
        """Of targets whose effects are alike."""
        return self.directions[:, group] @ np.sign(self.products[group[0], group])


def _factors(within: np.ndarray, rows: int, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ψ; and the leading variances and directions of Ψ^−½ x, by iterated principal factors."""
    size, variances = len(within), within.diagonal()
    noise = variances = np.where(variances > 0, variances, 1e300)
    most, edge = max(1, min(most, size // 3)), 1.05 * noise_edge(size, rows)
    for step in range(_ROUNDS):
        scaled = within / np.outer(noise**0.5, noise**0.5)
        strengths, factors = linalg.eigh(scaled, subset_by_index=(size - most, size - 1))
        strengths, factors = strengths[strengths > edge], factors[:, strengths > edge]
        if step < _ROUNDS - 1:
            noise = (variances - noise * (factors**2 @ (strengths - 1))).clip(variances / 100)
    return noise, strengths, factors
