"""Effects on the standard studies and on simulated ones, beside peers in the same run.

python benchmarks/effects.py lalonde|nhefs|ihdp|acic|varied STUDIES_FOLDER [--alone]
python benchmarks/effects.py coverage [--studies 450]
python benchmarks/effects.py tunnel LIGHT_TUNNEL_FOLDER

The peers need the `benchmarks` extra. --alone leaves them out.
"""

import argparse
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import elsewise as ew
from common import header, row, timed
from problems.studies import STUDIES, varied_study

TRIAL_EFFECT = 1794
ROWS = (200, 500, 1000, 2000, 5000)


def confounded(frame, treatment, outcome):
    covariates = ", ".join(frame.columns.drop([treatment, outcome]))
    return f"{covariates} -> {treatment}; {covariates}, {treatment} -> {outcome}"


def shown(answer, digits=0):
    return "{:,.{d}f} [{:,.{d}f}, {:,.{d}f}]".format(*answer[["estimate", "low", "high"]], d=digits)


def lalonde(options):
    trial = pd.read_csv(options.folder / "lalonde-trial.csv")
    header("controls", "seed 0", "hold 1,794", "seeds differ by", "model alone", "least squares")
    for name in ("trial", "psid", "cps"):
        controls = pd.read_csv(options.folder / f"lalonde-{name}.csv").query("treat == 0")
        frame = pd.concat([trial.query("treat == 1"), controls], ignore_index=True)
        question = "re78", {"treat": 1}, {"treat": 0}
        models = [
            ew.SCM(confounded(frame, "treat", "re78")).fit(frame, seed=seed) for seed in range(5)
        ]
        answers = pd.DataFrame(
            ew.effect(model, frame, *question, by="treat", seed=seed).table.iloc[1]
            for seed, model in enumerate(models)
        )
        holds = (answers["low"] <= TRIAL_EFFECT) & (answers["high"] >= TRIAL_EFFECT)
        alone = ew.effect(models[0], frame.query("treat == 1"), *question).table.iloc[0]
        cells = (
            shown(answers.iloc[0]),
            f"{holds.sum()} of 5",
            np.ptp(answers["estimate"]),
            shown(alone),
        )
        line = LinearRegression().fit(frame.drop(columns="re78"), frame["re78"])
        row(name, *cells, line.coef_[0])


def nhefs(options):
    names = "qsmk wt82_71 sex race age education smokeintensity smokeyrs exercise active wt71"
    frame = pd.read_csv(options.folder / "nhefs.csv")[names.split()].dropna()
    model = ew.SCM(confounded(frame, "qsmk", "wt82_71")).fit(frame)
    header("estimator", "kg")
    for estimator in ("doubly-robust", "model"):
        answer = ew.effect(model, frame, "wt82_71", {"qsmk": 1}, {"qsmk": 0}, estimator=estimator)
        row(estimator, shown(answer.table.iloc[0], 2))


def t_learner(x, t, y):
    control, treated = (
        HistGradientBoostingRegressor(random_state=0).fit(x[t == arm], y[t == arm]).predict(x)
        for arm in (0, 1)
    )
    return treated - control


def bart(x, t, y):
    from stochtree import BARTModel

    model = BARTModel()
    model.sample(np.column_stack([x, t]), y, num_mcmc=200, general_params={"random_seed": 0})
    control, treated = (
        model.predict(np.column_stack([x, np.full(len(x), arm)]), type="mean", terms="y_hat")
        for arm in (0.0, 1.0)
    )
    return treated - control


def causal_forest(x, t, y):
    from econml.dml import CausalForestDML

    return CausalForestDML(discrete_treatment=True, random_state=0).fit(y, t, X=x).effect(x)


def conditional(studies, peers):
    """Root PEHE: the root mean square error of each row's conditional effect."""
    header("study", "root PEHE", "covered", "fit, s", *(peer.__name__ for peer in peers), "form")
    scores = []
    for name, (frame, truth) in studies.items():
        model, seconds = timed(ew.SCM(confounded(frame, "t", "y")).fit, frame)
        table = ew.conditional_effects(model, frame, "y", {"t": 1}, {"t": 0}).table
        x = pd.get_dummies(frame.drop(columns=["t", "y"])).to_numpy(float)
        guesses = [
            table["estimate"],
            *(peer(x, frame["t"].to_numpy(), frame["y"].to_numpy()) for peer in peers),
        ]
        ours, *theirs = (np.sqrt(np.mean((guess - truth) ** 2)) for guess in guesses)
        covered = np.mean((table["low"] <= truth) & (truth <= table["high"]))
        scores.append([ours, covered, seconds, *theirs])
        row(name, *scores[-1], model.summary().loc["y", "form"])
    row("mean", *np.mean(scores, 0))


def ihdp(options):
    names = ["t", "y", *(f"x{number}" for number in range(1, 26))]
    replicates = pd.read_csv(options.folder / "ihdp.csv").groupby("replicate")
    studies = {
        number: (one[names], (one["mu1"] - one["mu0"]).to_numpy()) for number, one in replicates
    }
    conditional(studies, [] if options.alone else [t_learner, bart, causal_forest])


def acic(options):
    covariates, studies = pd.read_csv(options.folder / "acic/x.csv"), {}
    for number in (1, 2, 3):
        one = pd.read_csv(options.folder / f"acic/zymu_{number}.csv")
        frame = covariates.assign(t=one["z"], y=np.where(one["z"], one["y1"], one["y0"]))
        studies[number] = frame, (one["mu1"] - one["mu0"]).to_numpy()
    conditional(studies, [] if options.alone else [t_learner])


def varied(options):
    covariates = pd.read_csv(options.folder / "acic/x.csv")
    conditional({seed: varied_study(covariates, seed) for seed in range(4)}, [t_learner])


def coverage(options):
    header(
        "kind",
        "studies",
        "covered",
        "by the model alone",
        "bias, in standard errors",
        "the model's",
    )
    everything = []
    for place, (name, study) in enumerate(STUDIES.items()):
        truth, scores = study.effect(), []
        for count in range(options.studies // len(STUDIES)):
            frame = study.sample(ROWS[count % len(ROWS)], seed=1000 * place + count)
            model = ew.SCM(study.graph).fit(frame, groups="cluster" if study.is_clustered else None)
            answers = pd.concat(
                ew.effect(model, frame, "y", {"t": 1}, {"t": 0}, estimator=estimator).table
                for estimator in ("auto", "model")
            )
            is_covered = (answers["low"] <= truth) & (truth <= answers["high"])
            scores.append(
                [*is_covered, *((answers["estimate"] - truth) / answers["standard_error"])]
            )
        row(name, len(scores), *np.mean(scores, 0))
        everything += scores
    row("all", len(everything), *np.mean(everything, 0))


def tunnel(options):
    """RMSE of the mean of each effect of a colour, in the reference rows' standard deviations."""
    frame = pd.read_csv(options.folder / "data.csv")
    graph = nx.from_pandas_edgelist(
        pd.read_csv(options.folder / "edges.csv"), "cause", "effect", create_using=nx.DiGraph
    )
    reference = frame.query("experiment == 'reference'")[list(graph)]
    model, seconds = timed(ew.SCM(graph).fit, reference)
    header("strong", "Elsewise", "least squares")
    scores = []
    for colour in ("red", "green", "blue"):
        strong = frame[frame["experiment"] == f"{colour}_strong"]
        predicted = model.counterfactual(strong.drop(columns=[*graph[colour]]), {}, draws=100)
        ours, lines = [], []
        for name in graph.successors(colour):
            parents = list(graph.predecessors(name))
            line = LinearRegression().fit(reference[parents], reference[name])
            mean = predicted[name].reshape(len(strong), -1).mean(1)
            ours.append((mean - strong[name]) / reference[name].std())
            lines.append((line.predict(strong[parents]) - strong[name]) / reference[name].std())
        scores.append([np.sqrt(np.mean(np.square(misses), 1)).mean() for misses in (ours, lines)])
        row(colour, *scores[-1])
    row("mean", *np.mean(scores, 0))
    print(f"\nfit {seconds:.0f} s\n{model.summary()['form'].to_string()}")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (lalonde, nhefs, ihdp, acic, varied, coverage, tunnel)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--studies", type=int, default=450)
    options = parser.parse_args()
    tasks[options.task](options)
