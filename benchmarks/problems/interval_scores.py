"""Scores of an average effect and its 90% interval."""

import numpy as np
import pandas as pd
from scipy import stats

Z = stats.norm.ppf(0.95)


def interval_scores(
    answer: pd.Series, baseline: tuple[float, float], truth: float, direction: float = 1
) -> dict[str, float]:
    """`baseline` is an estimate and its standard error. Errors count as positive in `direction`."""
    error = direction * (answer["estimate"] - truth) * 2 * Z / (answer["high"] - answer["low"])
    return {
        "truth": truth,
        "estimate": answer["estimate"],
        "error": error,
        "covered": float(answer["low"] <= truth <= answer["high"]),
        "baseline error": direction * (baseline[0] - truth) / baseline[1],
        "error ratio": abs(answer["estimate"] - truth) / abs(baseline[0] - truth),
        "badness": abs(error),
    }


def interval_figures(scores: pd.DataFrame) -> dict[str, float]:
    return {
        "bias, in SE": scores["error"].mean(),
        "covered": scores["covered"].mean(),
        "baseline bias": scores["baseline error"].mean(),
        "baseline covered": (scores["baseline error"].dropna().abs() < Z).mean(),
        "median error over baseline's": scores["error ratio"].median(),
    }


def regression(frame: pd.DataFrame, outcome: str, treatment: str) -> tuple[float, float]:
    """The treatment's slope and its standard error, by least squares on the complete rows."""
    frame = pd.get_dummies(frame.dropna(), drop_first=True, dtype=float).astype(float)
    others = frame.drop(columns=[outcome, treatment])
    design = ((others - others.mean()) / others.std()).fillna(0).assign(intercept=1).to_numpy()
    both = frame[[outcome, treatment]].to_numpy()
    y, t = (both - design @ np.linalg.lstsq(design, both, rcond=None)[0]).T
    slope, freedom = t @ y / (t @ t), len(frame) - design.shape[1] - 1
    if freedom < 1:
        return np.nan, np.nan
    return slope, np.sqrt(np.sum((y - slope * t) ** 2) / freedom / (t @ t))
