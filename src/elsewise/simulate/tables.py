"""Table SCMs whose counterfactuals are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

Equation = Callable[[Mapping[str, np.ndarray], np.ndarray], np.ndarray]


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


@dataclass(frozen=True)
class KnownSCM:
    """Equations in causal order, each of the earlier values and one standard normal noise."""

    graph: str
    equations: Mapping[str, Equation]

    def noise(self, rows: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).normal(size=(rows, len(self.equations)))

    def solve(
        self, noise: np.ndarray, do: Mapping[str, float | np.ndarray] | None = None
    ) -> pd.DataFrame:
        """A NaN in `do` leaves that row alone."""
        values: dict[str, np.ndarray] = {}
        for (name, equation), column in zip(self.equations.items(), noise.T, strict=True):
            setting = (do or {}).get(name, np.nan)
            values[name] = np.where(np.isnan(setting), equation(values, column), setting)
        return pd.DataFrame(values)


# Triangle and Simpson are from Javaloy, Sánchez-Martín and Valera (2023).
TRIANGLE = KnownSCM(
    "x1 -> x2; x1, x2 -> x3",
    {
        "x1": lambda x, u: u,
        "x2": lambda x, u: 2 * x["x1"] ** 2 + u,
        "x3": lambda x, u: 20 * expit(x["x2"] ** 2 - x["x1"]) + u,
    },
)
SIMPSON = KnownSCM(
    "x1 -> x2; x1, x2 -> x3; x3 -> x4",
    {
        "x1": lambda x, u: u,
        "x2": lambda x, u: _softplus(1 - x["x1"]) + 0.15**0.5 * u,
        "x3": lambda x, u: np.tanh(2 * x["x2"]) + 1.5 * x["x1"] - 1 + np.tanh(u),
        "x4": lambda x, u: (x["x3"] - 4) / 5 + 3 + u / 10**0.5,
    },
)
SPREAD = KnownSCM(
    "x1 -> x2; x1, x2 -> x3",
    {
        "x1": lambda x, u: u,
        "x2": lambda x, u: x["x1"] + _softplus(1.5 * x["x1"]) * u,
        "x3": lambda x, u: np.exp(0.5 * np.tanh(x["x2"]) + 0.3 * x["x1"] + 0.4 * u),
    },
)
