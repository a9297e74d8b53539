"""Studies in which a hidden cause moves both the treatment and the outcome."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

GRAPHS = {
    "instrument": "x, z -> t; x, t -> y; t <-> y",
    "front door": "x -> t -> m; x, m -> y; t <-> y",
}


@dataclass(frozen=True)
class ConfoundedStudy:
    """A covariate `x`, a treatment `t`, an outcome `y`, and an instrument `z` or a mediator `m`.

    Attributes:
        route: A key of GRAPHS.
        is_curved: Whether the effects of `x` and of the treatment bend.
        is_binary: Whether the treatment is yes or no.
        strength: Of the instrument's effect on the treatment.
    """

    route: str
    is_curved: bool = False
    is_binary: bool = False
    strength: float = 1.0

    @property
    def graph(self) -> str:
        return GRAPHS[self.route]

    def effect(self) -> float:
        """The population's mean effect of t = 1 against t = 0."""
        treated, control = (self.sample(500_000, 0, arm)["y"].mean() for arm in (1, 0))
        return float(treated - control)

    def sample(self, rows: int, seed: int, treatment: float | None = None) -> pd.DataFrame:
        """With the hidden cause too, as `u`."""
        x, z, u, *noise = np.random.default_rng(seed).normal(size=(6, rows))
        of_x = np.sin(1.5 * x) + x**2 / 4 if self.is_curved else x
        t = self.strength * z * (self.route == "instrument") + of_x / 2 + 0.7 * (u + noise[0])
        t = (t > 0).astype(int) if self.is_binary else t
        t = t if treatment is None else np.full(rows, treatment)
        m = t + 0.7 * noise[1]
        cause = t if self.route == "instrument" else m
        of_cause = cause + np.tanh(2 * cause) + cause * x / 4 if self.is_curved else cause
        y = of_cause + of_x + u + 0.7 * noise[2]
        return pd.DataFrame({"x": x, "z": z, "u": u, "t": t, "m": m, "y": y})
