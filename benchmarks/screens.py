"""Latent variables behind screens, and single cells.

python benchmarks/screens.py DATA_FOLDER [PART ...]

The parts are knockouts, soft, counts, combinations, effects, calibration, tunnel and papalexi, and
on request large. The folder holds papalexi/ and light-tunnel/. SHD counts a reversal once.
"""

import sys
import tempfile
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import roc_auc_score

import elsewise as ew
from common import header, peak_gigabytes, row, timed
from elsewise.simulate.latent import LatentProblem
from elsewise.simulate.networks import RandomSCM
from elsewise.simulate.screens import as_cells, knockout_problem
from problems.graph_scores import calibration_error, mcc, shd

COLUMNS = "MCC", "SHD", "identified", "seconds"
CONTROL = "non-targeting"


def scores(problem, x=None, **options):
    x = problem.x if x is None else x
    found, seconds = timed(ew.discover_latent, x, intervened=problem.intervened, **options)
    best = nx.to_numpy_array(found.best(), weight=None)
    z = found.encode(x) + 1e-12 * np.arange(len(problem.z))[:, None]
    return mcc(z, problem.z), shd(best, problem.scm.weights), found.identified.mean(), seconds


def knockouts():
    header("knockouts of unknown value", *COLUMNS)
    for variables, seeds in ((6, 10), (20, 3), (50, 1)):
        results = [scores(knockout_problem(seed, variables)) for seed in range(seeds)]
        row(f"d = {variables}, {seeds} seeds", *np.mean(results, 0))


def soft():
    header("soft experiments, d = 6, 10 seeds", *COLUMNS)
    for kind in ("shift", "scale"):
        for anchors in ({}, {f"z{node}": node for node in range(6)}):
            problems = (knockout_problem(seed, 6, kind=kind, anchored=True) for seed in range(10))
            results = [scores(problem, anchors=anchors) for problem in problems]
            row(kind + ", with anchors" * bool(anchors), *np.mean(results, 0))


def counts():
    header("2,000 genes, d = 10, 20% escaping", *COLUMNS)
    for seed in range(3):
        problem = knockout_problem(seed, 10, escaping=0.2)
        row(f"seed {seed}", *scores(problem, as_cells(problem, 2000, seed)))


def combinations():
    """A cause and its effect are knocked out together, which no training row was."""
    header("error of the sensors' means, 5 seeds", "Elsewise", "adding the two effects")
    errors = []
    for seed in range(5):
        problem, generator = knockout_problem(seed, 6), np.random.default_rng(seed)
        x, targets, pair = problem.x, problem.intervened, list(next(iter(problem.scm.graph.edges)))
        controls = x[~targets.any(axis=1)]
        settings = problem.z[targets].mean().where(targets.columns.isin(pair)).to_numpy()
        both = problem.scm.solve(generator.normal(size=(20_000, 6)), settings)
        truth = problem.mix(both.to_numpy()).mean(0)
        ours = ew.discover_latent(x, intervened=targets).counterfactual(controls, "+".join(pair))
        added = sum(x[targets[name]].mean(0) for name in pair) - controls.mean(0)
        errors.append([np.mean(abs(own - truth) / x.std(0)) for own in (ours.mean(0), added)])
    row("in standard deviations", *np.mean(errors, 0))


def effects():
    header("sensor noise, 15 seeds", "effect over the truth", "90% intervals cover")
    chain = RandomSCM(np.diag([1.0, 1.0, 1.0, 1.0], 1), np.ones(5), np.arange(5))
    for noise in (0.3, 0.6):
        answers = []
        for seed in range(15):
            generator = np.random.default_rng(seed)
            was_set = np.eye(6, 5, -1, dtype=bool).repeat(1000, 0)
            settings = np.where(was_set, generator.normal(0, 2, was_set.shape), np.nan)
            mixing = generator.normal(size=(5, 10))
            problem = LatentProblem.of(chain, settings, lambda z, a=mixing: z @ a, noise, generator)
            found = ew.discover_latent(
                problem.x, intervened=problem.intervened, values=problem.values
            )
            cases = ew.Dataset(arrays={"x": problem.x[:200]})
            for cause, outcome in (("z0", "z1"), ("z2", "z3")):
                answer = ew.effect(found.model, cases, outcome, {cause: 1}, {cause: 0}).table.iloc[
                    0
                ]
                answers.append([answer["estimate"], answer["low"] <= 1 <= answer["high"]])
        row(noise, *np.mean(answers, 0))


def calibration():
    header("d = 6, 20 seeds of 500 rows a condition", "calibration error")
    others, everything = ~np.eye(6, dtype=bool), []
    for name, kind, untried in (
        ("knockouts", "hard", 0),
        ("two never set", "hard", 2),
        ("shifts", "shift", 0),
    ):
        pairs = []
        for seed in range(20):
            problem = knockout_problem(seed, 6, kind=kind, rows=500, sensor_noise=0.3)
            kept = slice(500 * (7 - untried))
            found = ew.discover_latent(problem.x[kept], intervened=problem.intervened[kept])
            pairs.append(
                [found.edge_probabilities().to_numpy()[others], problem.scm.weights[others] != 0]
            )
        row(name, calibration_error(*np.swapaxes(pairs, 0, 1)))
        everything += pairs
    row("all", calibration_error(*np.swapaxes(everything, 0, 1)))


def tunnel():
    frame = pd.read_csv(Path(sys.argv[1]) / "light-tunnel/data.csv")
    colours, x = frame[["red", "green", "blue"]], frame.filter(regex="current|ir_|vis_").to_numpy()
    was_set = pd.DataFrame({name: frame["target"] == name for name in colours})
    header("light tunnel, correlation", *colours, "seconds")
    found, seconds = timed(ew.discover_latent, x, intervened=was_set, values=colours)
    row("Elsewise", *found.encode(x).corrwith(colours), seconds)
    x = stats.zscore(x)
    ridge = {
        name: RidgeCV().fit(x[own], colours[name][own]).predict(x) for name, own in was_set.items()
    }
    row("ridge regression", *pd.DataFrame(ridge).corrwith(colours), "")


def papalexi():
    folder = Path(sys.argv[1]) / "papalexi"
    file, genes = np.load(folder / "papalexi.npz"), (folder / "genes.txt").read_text().split()
    x, target = file["counts"], file["target"]
    is_train = np.random.default_rng(0).random(len(x)) < 0.5

    def cells(labels):
        return ew.Dataset(
            pd.DataFrame({"target": labels, "replicate": file["replicate"]}),
            arrays={"expression": sparse.csr_matrix(x)},
            features={"expression": genes},
            intervened=pd.get_dummies(labels).drop(columns=CONTROL),
            condition="replicate",
        )

    data, is_control, is_stat1 = cells(target), target == CONTROL, target == "STAT1"
    model, seconds = timed(ew.SCM("target -> expression").fit, data[is_train])
    controls, truth = data[~is_train & is_control], x[~is_train & is_stat1]
    answer, more = timed(model.counterfactual, controls, {"target": "STAT1"})
    shift = x[is_train & is_stat1].mean(0) - x[is_train & is_control].mean(0)
    top = np.argsort(-np.abs(shift) / x.std(0))[:12]
    header("control cells under a STAT1 knockout", "error of the means", "KS", "seconds")
    for name, guess in {
        "Elsewise": answer["expression"].toarray(),
        "unchanged": controls["expression"].toarray(),
        "plus the mean shift": controls["expression"].toarray() + shift,
        "other knockout cells": x[is_train & is_stat1],
    }.items():
        error = np.mean(np.abs(guess.mean(0) - truth.mean(0))[top] / x.std(0)[top])
        distance = stats.ks_2samp(guess[:, top], truth[:, top]).statistic.mean()
        row(name, error, distance, seconds + more if name == "Elsewise" else "")

    found = ew.discover_latent(data[is_train])
    z, logs = (
        found.encode(data),
        np.log1p(x / x.sum(1, keepdims=True).clip(1) * np.median(x.sum(1))),
    )
    print(f"\n{found.diagnostics[-1]}\n")
    header("identified", "held-out AUC", "logistic regression")
    for name in found.identified.index[found.identified]:
        train, test = ((is_control | (target == name)) & part for part in (is_train, ~is_train))
        peer = LogisticRegressionCV(Cs=5, cv=3, scoring="roc_auc").fit(
            logs[train], target[train] == name
        )
        ours = roc_auc_score(target[test] == name, z[name][test])
        row(
            name,
            max(ours, 1 - ours),
            roc_auc_score(target[test] == name, peer.decision_function(logs[test])),
        )
    shuffled = [cells(np.random.default_rng(seed).permutation(target)) for seed in range(3)]
    print(
        "\nwith shuffled labels:",
        [int(ew.discover_latent(one).identified.sum()) for one in shuffled],
    )


def large():
    with tempfile.TemporaryDirectory() as folder:
        generator, path = np.random.default_rng(0), Path(folder) / "cells.h5ad"
        target, rates = (
            generator.integers(11, size=100_000),
            generator.lognormal(-3, 1.5, (11, 5000)),
        )
        rates[1:] = np.where(generator.random((10, 5000)) < 0.05, rates[1:], rates[0])
        blocks = [
            sparse.csr_matrix(generator.poisson(rates[part]), dtype=np.float32)
            for part in np.split(target, 100)
        ]
        labels = pd.DataFrame({"target": np.array(["ctrl", *"ABCDEFGHIJ"])[target]})
        ew.Dataset(labels, arrays={"x": sparse.vstack(blocks)}).to_anndata().write_h5ad(path)
        del blocks
        header("100,000 cells × 5,000 genes", "seconds", "peak GB so far")
        data, seconds = timed(ew.read, path, intervened="target", control="ctrl")
        row("`read`", seconds, peak_gigabytes())
        row("`discover_latent`", timed(ew.discover_latent, data)[1], peak_gigabytes())
        row("`fit`", timed(ew.SCM("target -> expression").fit, data)[1], peak_gigabytes())


if __name__ == "__main__":
    usual = knockouts, soft, counts, combinations, effects, calibration, tunnel, papalexi
    for name in sys.argv[2:] or [part.__name__ for part in usual]:
        globals()[name]()
        print()
