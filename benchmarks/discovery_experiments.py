"""Discovery on real and simulated experiments, and where the score is wrong.

python benchmarks/discovery_experiments.py DATA_FOLDER [PART ...]

The folder holds sachs/, light-tunnel/ and tables/tuebingen-pairs.csv. SHD counts a reversal once.
"""

import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

import elsewise as ew
from common import header, row, timed
from discovery import boss, compile_everything
from elsewise.simulate.networks import RandomSCM
from problems.experiments import FAULTS, run_experiments
from problems.graph_scores import auroc, calibration_error, shd

SURE = 0.95


def best_of(found):
    return nx.to_numpy_array(found.best(), found.names, weight=None)


def sure_edges(probabilities, truth):
    is_sure = np.asarray(probabilities) > SURE
    return f"{(is_sure & (truth != 0)).sum():,} of {is_sure.sum():,}"


def gies(data, transform=np.asarray):
    """An edge that it leaves undirected has a half each way, and counts as half an error."""
    import gies

    values, was_set = transform(data.to_frame().to_numpy()), data.intervened.to_numpy()
    rows = [(data.condition == label).to_numpy() for label in data.condition.unique()]
    targets = [np.flatnonzero(was_set[own].any(0)).tolist() for own in rows]
    edges, _ = gies.fit_bic([values[own] for own in rows], targets)
    return np.where(edges.T, edges / 2, edges)


def compare(title, data, reference, peers):
    graph = nx.from_pandas_edgelist(pd.read_csv(reference), "cause", "effect", None, nx.DiGraph)
    truth = nx.to_numpy_array(graph, data.names)
    header(title, "SHD", "AUROC", "true among sure edges", "seconds")
    found, seconds = timed(ew.discover, data)
    stated = found.edge_probabilities()
    row(
        "Elsewise",
        shd(best_of(found), truth),
        auroc(stated, truth),
        sure_edges(stated, truth),
        seconds,
    )
    for name, peer in peers.items():
        stated, seconds = timed(peer, data)
        row(name, shd(stated, truth), auroc(stated, truth), sure_edges(stated, truth), seconds)
    row("empty graph", shd(0 * truth, truth), 0.5, "", "")


def sachs():
    folder = Path(sys.argv[1]) / "sachs"
    data = ew.read(folder / "conditions.csv", intervened="intervened", condition="condition")
    peers = {
        "GIES": gies,
        "GIES on logarithms": lambda data: gies(data, np.log),
        "BOSS on logarithms": lambda data: boss(np.log(data.to_frame())),
    }
    compare("Sachs, raw", data, folder / "consensus-edges.csv", peers)


def light_tunnel():
    folder = Path(sys.argv[1]) / "light-tunnel"
    data = ew.read(folder / "data.csv", intervened="target", condition="experiment")
    peers = {"GIES": gies, "BOSS": lambda data: boss(data.to_frame())}
    compare("light tunnel", data, folder / "edges.csv", peers)


def pairs():
    """Names and the order of the columns are drawn at random. A tie counts as half right."""
    generator, results = np.random.default_rng(0), []
    for _, pair in pd.read_csv(Path(sys.argv[1]) / "tables/tuebingen-pairs.csv").groupby("pair"):
        cause, effect = generator.permutation(["a", "b"]).tolist()
        frame = pd.DataFrame({cause: pair["cause"], effect: pair["effect"]})[["a", "b"]]
        stated = ew.discover(frame).edge_probabilities()
        results.append(
            (stated.loc[cause, effect], stated.loc[effect, cause], pair["weight"].iloc[0])
        )
    right, wrong, weights = np.transpose(results)
    header("Tübingen pairs", "weighted accuracy", "right among sure calls")
    accuracy = np.average(np.where(abs(right - wrong) < 0.01, 0.5, right > wrong), weights=weights)
    sure = (np.maximum(right, wrong) > SURE).sum()
    row(f"{len(results)} pairs", accuracy, f"{(right > SURE).sum()} of {sure}")


def simulated():
    header("8 variables, an experiment on each, 20 seeds", "SHD", "GIES", "F1 of `targets()`")
    for name, options in {
        "hard": {},
        "hard, with batch offsets": {"batch_offsets": 1.0},
        "hard, targets not given": {"labelled": False},
        "shifts": {"kind": "shift"},
        "shifts, with batch offsets": {"kind": "shift", "batch_offsets": 1.0},
        "shifts, targets not given": {"kind": "shift", "labelled": False},
        "scaled noise, targets not given": {"kind": "scale", "labelled": False},
        "new slopes, targets not given": {"kind": "slopes", "labelled": False},
    }.items():
        errors, named = [], []
        for seed in range(20):
            generator = np.random.default_rng(seed)
            truth = RandomSCM.draw(8, 1.25, generator)
            data = run_experiments(truth, range(8), generator, **options)
            found = ew.discover(data)
            errors.append([shd(graph, truth.weights) for graph in (best_of(found), gies(data))])
            named.append(found.targets().to_numpy() > 0.5)
        is_target = np.eye(9, 8, -1, dtype=bool)
        f1 = 2 * (named & is_target).sum() / (np.sum(named) + len(named) * 8)
        row(name, *np.mean(errors, axis=0), "" if options.get("labelled", True) else f1)


def faults():
    header("8 variables, 20 seeds", "experiments", "calibration error", "true among sure edges")
    others = ~np.eye(8, dtype=bool)
    for fault in FAULTS:
        for targets, kind in ((0, "hard"), (3, "hard"), (3, "shift")):
            stated, truths = [], []
            for seed in range(20):
                generator = np.random.default_rng(seed)
                truth = RandomSCM.draw(8, 1.25, generator)
                data = run_experiments(
                    truth, range(targets), generator, kind=kind, control_rows=2000, fault=fault
                )
                stated.append(ew.discover(data).edge_probabilities().to_numpy()[others])
                truths.append(truth.weights[others] != 0)
            experiments = f"{targets} {kind}" if targets else "none"
            error = calibration_error(stated, truths)
            row(fault, experiments, error, sure_edges(stated, np.array(truths)))


if __name__ == "__main__":
    compile_everything()
    for part in (sachs, light_tunnel, pairs, simulated, faults):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part()
            print()
