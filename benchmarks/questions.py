"""Speed on large tables, and finding a planted fault, beside DoWhy-GCM.

python benchmarks/questions.py speed | attribution
"""

import sys
from collections import Counter, defaultdict

import networkx as nx
import numpy as np

import elsewise as ew
from common import fit_dowhy, header, peak_gigabytes, row, timed
from elsewise.simulate.networks import RandomSCM


def connected(variables, generator, bent):
    """The first variable reaches all others, so that every mechanism has work."""
    truth = RandomSCM.draw(variables, 1, generator, bent=bent)
    for place, child in list(enumerate(truth.order))[1:]:
        if not truth.weights[:, child].any():
            truth.weights[truth.order[generator.integers(place)], child] = 1
    return truth


def speed():
    generator = np.random.default_rng(0)
    narrow, wide = connected(10, generator, bent=True), connected(30, generator, bent=True)
    train, root = narrow.sample(10_000, generator).to_frame(), narrow.names[narrow.order[0]]
    cases = narrow.sample(1_000_000, generator).to_frame()
    tables = wide.sample(10_000, generator).to_frame()
    ours = ew.SCM(narrow.graph).fit(train)
    asking = [
        timed(ours.counterfactual, cases[:rows], {root: 0.5})[1] for rows in (100_000, 1_000_000)
    ]
    memory = peak_gigabytes()
    fitting = [timed(ew.SCM(wide.graph).fit, tables[:rows])[1] for rows in (1000, 10_000)]
    header(
        "seconds",
        "10⁵ counterfactuals",
        "10⁶",
        "peak GB",
        "fit 30 variables, 1,000 rows",
        "10,000 rows",
    )
    row("Elsewise", *asking, memory, *fitting)
    from dowhy import gcm

    theirs = fit_dowhy(narrow.graph, train)
    asking = [
        timed(
            gcm.counterfactual_samples, theirs, {root: lambda _: 0.5}, observed_data=cases[:rows]
        )[1]
        for rows in (100_000, 1_000_000)
    ]
    row(
        "DoWhy-GCM",
        *asking,
        "",
        *(timed(fit_dowhy, wide.graph, tables[:rows])[1] for rows in (1000, 10_000)),
    )


def faulty_cases(truth, outcome, train, generator, count):
    """One cause's noise moves by 5 standard deviations, and the outcome by more than 3."""
    causes = [
        truth.names.index(name) for name in sorted({outcome, *nx.ancestors(truth.graph, outcome)})
    ]
    culprits, noise = generator.choice(causes, 2000), generator.normal(size=(2000, 10))
    noise[np.arange(2000), culprits] += generator.choice([-5, 5], 2000)
    cases = truth.solve(noise)
    unusual = np.flatnonzero(
        np.abs(cases[outcome] - train[outcome].mean()) > 3 * train[outcome].std()
    )[:count]
    return cases.iloc[unusual], np.array(truth.names)[culprits[unusual]]


def attribution():
    from dowhy import gcm

    hits, seconds = defaultdict(list), Counter()
    for seed in range(10):
        generator = np.random.default_rng(seed)
        truth = connected(10, generator, bent=seed % 2 == 1)
        train = truth.sample(2000, generator).to_frame()
        outcome = max(truth.names, key=lambda name: len(nx.ancestors(truth.graph, name)))
        cases, culprits = faulty_cases(truth, outcome, train, generator, 30)
        answer, spent = timed(ew.attribute, ew.SCM(truth.graph).fit(train), cases, outcome, draws=1)
        ours = [answer.table.loc[case].index[0] for case in cases.index] == culprits
        # DoWhy takes seconds a case, so it gets each graph's first only.
        scores, their_spent = timed(
            gcm.attribute_anomalies, fit_dowhy(truth.graph, train), outcome, cases[:1]
        )
        hits["Elsewise"] += list(ours)
        hits["Elsewise, on DoWhy's cases"].append(ours[0])
        hits["DoWhy-GCM"].append(max(scores, key=scores.get) == culprits[0])
        seconds.update({"Elsewise": spent, "DoWhy-GCM": their_spent})
        print(
            f"graph {seed}: {ours.sum()} of {len(ours)}; DoWhy {their_spent:.1f} s", file=sys.stderr
        )
    header("10 graphs, half of them nonlinear", "cases", "fault ranked first", "seconds a case")
    for name, own in hits.items():
        row(name, len(own), f"{np.mean(own):.0%}", seconds[name] / len(own) or "")


if __name__ == "__main__":
    {"speed": speed, "attribution": attribution}[sys.argv[1]]()
