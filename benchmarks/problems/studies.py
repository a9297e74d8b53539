"""Studies of a yes-or-no treatment with known effects, of the kinds that trouble estimators."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

Arms = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""From covariates, to each case's outcome without and with the treatment."""

_POPULATION, _ROWS_A_CLUSTER = 2_000_000, 10


@dataclass(frozen=True)
class KnownStudy:
    """Three normal covariates, a treatment `t` and an outcome `y`.

    Attributes:
        confounding: How strongly the covariates decide the treatment. Zero is a trial.
        is_clustered: Whole clusters are treated together, and share some of their noise.
    """

    arms: Arms
    confounding: float
    is_clustered: bool = False

    @property
    def graph(self) -> str:
        return ("x1, x2, x3 -> t; " if self.confounding else "") + "x1, x2, x3, t -> y"

    def effect(self) -> float:
        """The population's average effect."""
        generator = np.random.default_rng(0)
        without, with_ = self.arms(generator.normal(size=(3, _POPULATION)), generator)
        return float(np.mean(with_ - without))

    def sample(self, rows: int, seed: int) -> pd.DataFrame:
        generator = np.random.default_rng(seed)
        x = generator.normal(size=(3, rows))
        cluster = np.arange(rows) // (_ROWS_A_CLUSTER if self.is_clustered else 1)
        chance = expit(self.confounding * (x[0] + 0.5 * x[1]))
        t = generator.random(rows)[cluster] < chance
        y = np.where(t, *self.arms(x, generator)[::-1])
        frame = pd.DataFrame({"x1": x[0], "x2": x[1], "x3": x[2], "t": t.astype(int), "y": y})
        if self.is_clustered:
            frame = frame.assign(y=y + generator.normal(size=rows)[cluster], cluster=cluster)
        return frame


def _line(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    without = x[0] + 0.5 * x[1] - 0.5 * x[2] + generator.normal(size=x.shape[1])
    return without, without + 1


def _responders(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    without, _ = _line(x, generator)
    return without, without + 10 * (generator.random(x.shape[1]) < 0.1)


def _zeros(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    amount = np.exp(0.3 * x[1] + 0.8 * generator.normal(size=x.shape[1]))
    urge = generator.logistic(size=x.shape[1]) + 0.7 * x[0]
    return amount * (urge > 2), 1.2 * amount * (urge > 1.2)


def _kinks(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    without = 2 * np.abs(x[0] - 0.5) + 2 * (x[1] > 0.3) + generator.normal(size=x.shape[1])
    return without, without + 2 * np.maximum(x[0], 0) + x[2] * (x[1] > 0)


def _skew(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    noise = generator.normal(size=x.shape[1])
    return np.exp(0.4 * x[0] + 0.6 * noise), np.exp(0.2 + 0.4 * x[0] + 0.2 * x[2] + 0.8 * noise)


def _tails(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    without = np.sin(2 * x[0]) + x[1] + generator.standard_t(3, x.shape[1])
    return without, without + 1 + 0.5 * x[0]


def _events(x: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    risk = generator.logistic(size=x.shape[1]) + x[0] + 0.5 * x[1] * x[2]
    return (risk > 1).astype(int), (risk > 0.3).astype(int)


STUDIES = {
    "line": KnownStudy(_line, 0.8),
    "responders": KnownStudy(_responders, 0),
    "zeros": KnownStudy(_zeros, 0.5),
    "kinks": KnownStudy(_kinks, 0.8),
    "skew": KnownStudy(_skew, 0.8),
    "heavy tails": KnownStudy(_tails, 0.8),
    "yes or no": KnownStudy(_events, 0.8),
    "weak overlap": KnownStudy(_tails, 2.2),
    "clusters": KnownStudy(_line, 0, is_clustered=True),
}


def varied_study(covariates: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The covariates with a simulated `t` and `y`, and each row's conditional effect.

    The outcome and the effect are each a random sum of lines, curves, steps and their products.
    """
    generator = np.random.default_rng(seed)
    numbers = covariates.select_dtypes("number")
    numbers = numbers.loc[:, numbers.nunique() > 10]
    x = ((numbers - numbers.mean()) / numbers.std()).clip(-3, 3).to_numpy().T
    x = x[generator.choice(len(x), min(len(x), 10), replace=False)]

    def factor() -> np.ndarray:
        column = x[generator.integers(len(x))]
        knot = np.quantile(column, generator.uniform(0.2, 0.8))
        shapes = [column, column > knot, column <= knot, np.sin(1.5 * column), np.exp(column / 2)]
        return shapes[generator.integers(len(shapes))].astype(float)

    def surface(terms: int) -> np.ndarray:
        products = [
            np.prod([factor() for _ in range(generator.integers(1, 4))], 0) for _ in range(terms)
        ]
        total = sum(generator.normal() * term / max(term.std(), 1e-9) for term in products)
        return (total - np.mean(total)) / np.std(total)

    t = generator.random(len(covariates)) < expit(surface(4) - 1)
    effects = 3 + 3 * surface(6)
    y = 3 * surface(10) + t * effects + generator.normal(size=len(covariates))
    return covariates.assign(t=t.astype(int), y=y), effects
