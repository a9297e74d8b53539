"""Latent discovery behind neural mixing.

python benchmarks/latent_neural.py digits DIGITS_LATENT_NPZ
python benchmarks/latent_neural.py graphs
python benchmarks/latent_neural.py biols VARIABLES [SEEDS]
"""

import sys

import networkx as nx
import numpy as np
import pandas as pd

import elsewise as ew
from common import header, row, timed
from elsewise.simulate.digits import Digits, pen_scm, pen_settings
from elsewise.simulate.image_scores import image_error
from elsewise.simulate.latent import biols_problem
from latent_linear import COLUMNS, measure, report
from problems.graph_scores import expected_shd, mcc

GRAPHS = (
    "shift -> slant -> intensity -> thickness",
    "thickness, slant -> intensity; slant -> shift",
    "intensity -> thickness, shift; thickness, shift -> slant",
)


def from_pixels(images, values, truth, latents, time_limit):
    found, seconds = timed(
        ew.discover_latent, images, intervened=values.notna(), values=values, time_limit=time_limit
    )
    best = nx.to_numpy_array(found.best(), weight=None)
    return found, (
        expected_shd(found.edge_probabilities(), truth),
        expected_shd(best, truth),
        f"{mcc(found.encode(images), latents):.4f}",
        seconds,
    )


def digits(path):
    data = np.load(path)
    values = pd.DataFrame(data["values"], columns=data["names"])
    found, scores = from_pixels(
        data["image"], values, data["true_adjacency"], data["true_latents"], 420
    )
    answer = found.counterfactual(
        data["test_image"], {str(data["test_target"]): data["test_new_value"]}
    )
    header(*COLUMNS[:3], "fit, s", "image error", "input unchanged")
    row(
        *scores,
        *(image_error(images, data["test_image_after"]) for images in (answer, data["test_image"])),
    )
    print(f"\n{found}")


def graphs():
    header("graph", *COLUMNS[:3], "fit, s")
    for seed, graph in enumerate(GRAPHS):
        values = pd.DataFrame(pen_settings(10_000, seed))
        data = Digits.split(pen_scm(graph, seed), 10_000, 0, seed)[0].render(
            {name: values[name].to_numpy() for name in values}
        )
        truth = nx.to_numpy_array(ew.SCM(graph).graph, list(values))
        row(
            graph,
            *from_pixels(data["image"], values, truth, data.to_frame()[list(values)], None)[1],
        )


def biols(variables, seeds=5):
    results = []
    header("BIOLS's network mixing", *COLUMNS)
    for seed in range(int(seeds)):
        results.append(measure(biols_problem(seed, int(variables), network=True)))
        report([f"d = {variables}, seed {seed}"], results[-1:])
    report([f"d = {variables}"], results)


if __name__ == "__main__":
    {"digits": digits, "graphs": graphs, "biols": biols}[sys.argv[1]](*sys.argv[2:])
