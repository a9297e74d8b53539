"""The five experiments of the Decoder BCD paper, with its four scores and learning curves.

python benchmarks/decoder_bcd.py CURVES_PNG

As in the paper, the order is given and targets are drawn freely. The 20 seeds train as one batch.
"""

import sys

import numpy as np
import pandas as pd

import elsewise as ew
from common import header, row
from elsewise.baselines.decoder import fit_decoder_bcd
from elsewise.discovery.weights import EDGE_THRESHOLD
from elsewise.display.style import panels
from elsewise.latent.experiments import Experiments
from elsewise.simulate.latent import decoder_bcd_problem
from problems.graph_scores import (
    auroc,
    expected_shd,
    gaussian_kl,
    linear_covariance,
    weight_mse,
)

SCORES = ("expected SHD", "AUROC", "MSE of L", "KL(true ‖ learned)")
TARGETS = {"single": False, "multiple": True}


def observational(rows):
    return {"observational": rows, "interventional": 0}


EXPERIMENTS = {
    "1. supervised": {"600 observational": observational(600)},
    "2. last weight only": {
        "1,800 observational": observational(1800),
        **{
            f"900 + 900, {name}": {
                "observational": 900,
                "interventional": 900,
                "value": 100,
                "multiple": multiple,
            }
            for name, multiple in TARGETS.items()
        },
    },
    "3. observational": {f"{rows:,} rows": observational(rows) for rows in (600, 3600)},
    "4. value 100": {
        f"300 + {rows:,}, {name}": {"interventional": rows, "value": 100, "multiple": multiple}
        for name, multiple in TARGETS.items()
        for rows in (300, 3300)
    },
    "5. varied values": {
        f"300 + 3,300, {name}": {"multiple": multiple} for name, multiple in TARGETS.items()
    },
}


def settings(experiment, scm):
    covariance = fixed = None
    if "supervised" in experiment:
        covariance = pd.DataFrame(linear_covariance(scm.weights, scm.scales), scm.names, scm.names)
    if "last weight" in experiment:
        fixed = pd.DataFrame(scm.weights, scm.names, scm.names, copy=True)
        fixed.iloc[*scm.order[-2:]] = np.nan
    return ew.DecoderBCD([scm.names[node] for node in scm.order], covariance, fixed)


def scores(weights, scales, scm):
    edges = (np.abs(weights) > EDGE_THRESHOLD).mean(0)
    truth, learned = linear_covariance(scm.weights, scm.scales), linear_covariance(weights, scales)
    return (
        expected_shd(edges, scm.weights),
        auroc(edges, scm.weights),
        weight_mse(weights, scm.weights),
        gaussian_kl(truth, learned),
    )


def learning_curve(experiment, options):
    problems = [decoder_bcd_problem(seed, identifiable=False, **options) for seed in range(20)]
    curve = {}

    def watch(step, snapshot):
        if step == 1 or step % 250 == 0:
            fit = snapshot(64)
            curve[step] = np.mean(
                [
                    scores(weights, scales, problem.scm)
                    for weights, scales, problem in zip(
                        fit.weights, fit.scales, problems, strict=True
                    )
                ],
                0,
            )

    checked = [
        Experiments.checked(problem.x, problem.intervened, problem.values) for problem in problems
    ]
    fit_decoder_bcd(checked, [settings(experiment, problem.scm) for problem in problems], 0, watch)
    return pd.DataFrame(curve, SCORES).T


def main(picture):
    figure, axes = panels(len(EXPERIMENTS), len(SCORES), 2.9, 1.9)
    header("experiment", "rows", *SCORES)
    for panel_row, (experiment, variants) in zip(axes, EXPERIMENTS.items(), strict=True):
        for variant, options in variants.items():
            curve = learning_curve(experiment, options)
            row(
                experiment,
                variant,
                *(f"{curve[score].iloc[0]:.3g} → {curve[score].iloc[-1]:.3g}" for score in SCORES),
            )
            for panel, score in zip(panel_row, SCORES, strict=True):
                panel.plot(curve[score], label=variant)
        panel_row[0].set_ylabel(experiment)
        panel_row[0].legend(fontsize=7, frameon=False)
        panel_row[-1].set_yscale("log")
    for top, bottom, score in zip(axes[0], axes[-1], SCORES, strict=True):
        top.set_title(score)
        bottom.set_xlabel("step")
    figure.savefig(picture, dpi=85)


if __name__ == "__main__":
    main(sys.argv[1])
