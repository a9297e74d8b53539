"""Experiments on a random linear SCM, some of which break what discovery's scores assume."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.errors import check_known
from elsewise.simulate.networks import RandomSCM

KINDS = ("hard", "shift", "scale", "slopes")
FAULTS = ("skew", "changing spread", "saturation", "measurement noise")


def run_experiments(
    truth: RandomSCM,
    targets: Sequence[int],
    generator: np.random.Generator,
    *,
    kind: str = "hard",
    rows: int = 300,
    control_rows: int = 1000,
    labelled: bool = True,
    batch_offsets: float = 0.0,
    fault: str | None = None,
) -> Dataset:
    """The condition "control", and one for each target, named after it, in the column "condition".

    Args:
        kind: "hard" draws the target from N(±2, 1), whatever its parents. "shift" adds ±2 to it,
            "scale" triples its noise, and "slopes" shifts it and draws new weights for its parents.
        labelled: Whether the data says which variable each experiment set.
        batch_offsets: The standard deviation of an offset on every reading of each condition.
        fault: "skew" makes the noise exponential. "changing spread" scales it by exp(d / 2), where
            d is the parents' standardised sum. "saturation" passes each variable through a tanh
            that levels off at 1.5 standard deviations. "measurement noise" adds to each reading
            half a standard deviation of the variable's own noise.
    """
    check_known([kind], KINDS, "the kinds of experiment")
    check_known([fault] if fault else [], FAULTS, "the faults")
    variables, sizes = len(truth.order), [control_rows, *[rows] * len(targets)]
    condition, target = np.repeat(range(len(sizes)), sizes), np.repeat([-1, *targets], sizes)
    z, is_control = np.zeros((len(target), variables)), condition == 0
    for child in truth.order:
        is_set, weights = target == child, truth.weights[:, child]
        drive, noise = z @ weights, generator.normal(size=len(z))
        if fault == "skew":
            noise = generator.exponential(size=len(z)) - 1
        elif fault == "changing spread" and weights.any():
            standard = (drive - drive[is_control].mean()) / drive[is_control].std()
            noise *= np.exp(standard.clip(-3, 3) / 2)
        noise *= truth.scales[child] * np.where(is_set & (kind == "scale"), 3, 1)
        if kind == "slopes":
            drive[is_set] = z[is_set] @ (weights * generator.uniform(-1, 1, variables))
        shift = generator.choice([-2, 2]) * (kind != "scale")
        z[:, child] = drive + noise + shift * is_set
        if fault == "saturation" and weights.any():
            limit = 1.5 * z[is_control, child].std()
            z[:, child] = limit * np.tanh(z[:, child] / limit)
        if kind == "hard":
            z[is_set, child] = generator.normal(shift, 1, is_set.sum())
    z += batch_offsets * generator.normal(size=(len(sizes), variables))[condition]
    if fault == "measurement noise":
        z += truth.scales / 2 * generator.normal(size=z.shape)
    labels = np.array(["control", *(f"on {truth.names[node]}" for node in targets)])
    was_set = pd.DataFrame((target[:, None] == range(variables)) & labelled, columns=truth.names)
    frame = pd.DataFrame(z, columns=truth.names).assign(condition=labels[condition])
    return Dataset(frame, intervened=was_set, condition="condition")
