"""Effects and discovery where a hidden cause is at work.

python benchmarks/hidden_causes.py STUDIES_FOLDER [simulated card darfur strength discovery]
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import elsewise as ew
from common import header, row
from effects import shown
from elsewise.mechanisms import LinearGaussian
from elsewise.simulate.networks import RandomSCM
from problems.confounded import GRAPHS, ConfoundedStudy
from problems.experiments import run_experiments

ARMS = "y", {"t": 1}, {"t": 0}
SEEDS = 12


def simulated():
    header(f"5,000 rows, {SEEDS} seeds", "effects", "treatment", "bias", "covered", "without `<->`")
    everything = []
    for route, is_curved, is_binary in itertools.product(GRAPHS, (False, True), (False, True)):
        study = ConfoundedStudy(route, is_curved, is_binary)
        truth, scores = study.effect(), []
        for seed in range(1, SEEDS + 1):
            frame = study.sample(5000, seed)
            answer = ew.effect(ew.SCM(study.graph).fit(frame), frame, *ARMS).table.iloc[0]
            scores.append(
                [answer["estimate"] / truth - 1, answer["low"] <= truth <= answer["high"]]
            )
        naive = ew.effect(ew.SCM("x -> t; x, t -> y").fit(frame), frame, *ARMS).table.iloc[0]
        bias, covered = np.mean(scores, 0)
        kinds = "curved" if is_curved else "linear", "binary" if is_binary else "continuous"
        row(route, *kinds, f"{bias:.1%}", f"{covered:.0%}", f"{naive['estimate'] / truth - 1:.0%}")
        everything += scores
    row("all", "", "", *(f"{share:.1%}" for share in np.mean(everything, 0)), "")


def card():
    frame = pd.read_csv(Path(sys.argv[1]) / "card.csv")
    regions = [name for name in frame if name.startswith("reg66")]
    given = ["exper", "expersq", "black", "smsa", "south", "smsa66", *regions]
    names = ", ".join(given)
    graph = f"{names}, nearc4 -> educ; {names}, educ -> lwage; educ <-> lwage"
    header("a year of education", "log wage")
    for title, mechanisms in {
        "linear mechanisms": dict.fromkeys(["educ", "lwage"], LinearGaussian()),
        "defaults": {},
    }.items():
        model = ew.SCM(graph, mechanisms).fit(frame)
        answer = ew.effect(model, frame, "lwage", {"educ": 13}, {"educ": 12})
        row(title, shown(answer.table.iloc[0], 3))
    x = frame[given].assign(one=1).to_numpy(float)
    z, t, y = (
        frame[name] - x @ np.linalg.lstsq(x, frame[name])[0] for name in ("nearc4", "educ", "lwage")
    )
    row("two-stage least squares", z @ y / (z @ t))
    row("least squares", t @ y / (t @ t))


def darfur():
    frame = pd.read_csv(Path(sys.argv[1]) / "darfur.csv")
    names = "age, farmer_dar, herder_dar, pastvoted, hhsize_darfur, female, village"
    graph = f"{names} -> directlyharmed; {names}, directlyharmed -> peacefactor"
    data = ew.Dataset(frame, kinds={"village": "categorical"})
    header("Darfur", "effect", "robustness value")
    for title, mechanisms in {"linear": {"peacefactor": LinearGaussian()}, "defaults": {}}.items():
        model = ew.SCM(graph, mechanisms).fit(data)
        arms = {"directlyharmed": 1}, {"directlyharmed": 0}
        answer = ew.sensitivity(model, data, "peacefactor", *arms)
        row(title, shown(answer.table.iloc[0], 3), f"{answer.robustness_value:.1%}")


def strength():
    header("effects", "treatment", "truth", "adjusted for x", "`at` the true strength")
    for is_curved, is_binary in itertools.product((False, True), repeat=2):
        study = ConfoundedStudy("instrument", is_curved, is_binary, strength=0)
        frame = study.sample(5000, 1)
        answer = ew.sensitivity(ew.SCM("x -> t; x, t -> y").fit(frame), frame, *ARMS)
        seen = ew.sensitivity(ew.SCM("x, u -> t; x, u, t -> y").fit(frame), frame, *ARMS)
        moved = answer.at(*seen.covariates.loc["u", ["treatment", "outcome"]])
        kinds = "curved" if is_curved else "linear", "binary" if is_binary else "continuous"
        row(*kinds, study.effect(), answer.table["estimate"].iloc[0], moved["estimate"])


def discovery():
    header("8 variables and a hidden one, 20 seeds", "true among sure edges", "true edges")
    counts = []
    for seed in range(20):
        generator = np.random.default_rng(seed)
        truth = RandomSCM.draw(9, 1.25, generator)
        hidden, seen = truth.order[0], np.sort(truth.order[1:])
        truth.weights[hidden] = 0
        truth.weights[hidden, generator.choice(seen, 3, replace=False)] = generator.uniform(1, 2, 3)
        data = run_experiments(truth, seen, generator)[[truth.names[node] for node in seen]]
        is_sure = ew.discover(data).edge_probabilities().to_numpy() > 0.95
        is_true = truth.weights[np.ix_(seen, seen)] != 0
        counts.append([(is_sure & is_true).sum(), is_sure.sum(), is_true.sum()])
    right, sure, edges = np.sum(counts, 0)
    row("an experiment on each", f"{right} of {sure}", edges)


if __name__ == "__main__":
    for part in (simulated, card, darfur, strength, discovery):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part()
            print()
