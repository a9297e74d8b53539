"""Scores for variables that are estimated with error.

An estimate is ẑ = (I + Δ) z + e. The error e has a known covariance E. Row k of the leak Δ, which
comes from the uncertainty of the unmixing, has mean zero and covariance Lₖ. Error of unknown form
adds the variance uₖ to variable k. Subtracting E from the second moments is the classical
correction for errors in variables (Fuller 1987, Measurement Error Models).
"""

import numpy as np

from elsewise.discovery.scores.building import with_residual_prior
from elsewise.discovery.scores.local import GAUSSIAN, Score
from elsewise.discovery.weights import slope_posterior
from elsewise.latent.moments import without_error
from elsewise.latent.recovery import Recovery


class MeasurementModel:
    """E, L and u, in the standardised units of `naive`, the score that takes ẑ for z."""

    def __init__(self, recovery: Recovery, spread: np.ndarray, naive: Score) -> None:
        self.naive = naive
        # Each variable's first column is its value; any others are its splines.
        self.value_columns = naive.starts[:-1]
        self.error = recovery.error / np.outer(spread, spread)
        self.leaks = recovery.leaks * np.outer(spread, spread) / spread[:, None, None] ** 2
        self.unexplained = recovery.unexplained / spread**2

    def corrected(self, was_set: np.ndarray, is_exact: np.ndarray) -> Score:
        """The score with Sᵢⱼ − nᵢⱼ Eᵢⱼ as its scatter, where nᵢⱼ rows estimate both i and j."""
        if self.naive.likelihood != GAUSSIAN:
            return self.naive
        scatters = []
        for scatter, rows in zip(self.naive.scatter, ~was_set.T, strict=True):
            is_estimate = (~is_exact[rows]).astype(float)
            scatters.append(without_error(scatter, self.error * (is_estimate.T @ is_estimate)))
        return with_residual_prior(self.naive._replace(scatter=np.stack(scatters)))

    def widened(self, corrected: Score, order: np.ndarray) -> Score:
        """A score that gives the same weights along `order`, with their full uncertainty.

        Regress a child on all the variables before it, over n rows. Let S be their corrected
        scatter and Ŝ their naive one, both with the prior. That gives the weights β and the noise
        variance σ², and the residual is rᵀẑ with r = (−β, 1). To first order,

            Cov β = (σ² + rᵀE r) S⁻¹ Ŝ S⁻¹  +  T (Σₖ rₖ² Lₖ) Tᵀ  +  (Σₖ rₖ² uₖ / d) n S⁻¹,

        where T holds the regression of every variable on the earlier ones. The terms are the
        sampling error, the leaks, and error of unknown form, taken as a leak that is spread evenly
        over the d variables. A regression has that mean and covariance if its scatter is

            [[J, J β], [βᵀJ, n σ² + βᵀJ β]],    J = σ² (Cov β)⁻¹,

        so the ordinary score of that scatter weighs each subset of parents.
        """
        scatter = corrected.scatter.copy()
        for place, child in enumerate(order):
            rows, target = corrected.degrees[child], self.value_columns[child]
            if place == 0 or rows < 2:
                continue
            columns, mean, inverse, squares = slope_posterior(corrected, child, order[:place])
            block = np.ix_(columns, columns)
            variance = squares / rows
            residual = np.zeros(len(corrected.prior))
            residual[columns], residual[target] = -mean, 1
            on_values = residual[self.value_columns]
            shares = np.add.reduceat(residual**2, self.value_columns)

            naive_scatter = self.naive.scatter[child][block] + np.diag(corrected.prior[columns])
            sandwich = inverse @ naive_scatter @ inverse
            from_sampling = (variance + on_values @ self.error @ on_values) * sandwich
            slopes = inverse @ corrected.scatter[child][np.ix_(columns, self.value_columns)]
            from_leaks = slopes @ np.tensordot(shares, self.leaks, 1) @ slopes.T
            from_unknown = shares @ self.unexplained / len(order) * rows * inverse

            information = variance * np.linalg.inv(from_sampling + from_leaks + from_unknown)
            scatter[child][block] = information
            scatter[child, columns, target] = scatter[child, target, columns] = information @ mean
            scatter[child, target, target] = squares + mean @ information @ mean
        return corrected._replace(likelihood=GAUSSIAN, scatter=scatter)
