"""The graph's independences are tested directly, and exact rules are not taken for noise."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import linear
from scipy import stats

import elsewise as ew
from elsewise.checks.dependence import Conditioning, Features
from elsewise.data.kinds import Real
from elsewise.mechanisms import Function, LinearGaussian

patients = runpy.run_path(Path(__file__).parents[2] / "examples/make_data.py")["patients"]


def fit_lines(graph, frame):
    numbers = frame.select_dtypes(float)
    return ew.SCM(graph, dict.fromkeys(numbers, LinearGaussian())).fit(frame, ensemble=1)


def blamed_pairs(report):
    subjects = report.flagged.loc[report.flagged["check"] == "independence", "subject"]
    return [set(one.split(" and ")) for one in subjects if not one.endswith("its parents")]


def books(rows, seed):
    rng = np.random.default_rng(seed)
    revenue, cost = rng.normal(1000, 150, rows).round(2), rng.normal(600, 80, rows).round(2)
    return pd.DataFrame({"revenue": revenue, "cost": cost, "profit": revenue - cost})


def test_a_missing_edge_between_two_yes_or_no_variables_is_named():
    rng = np.random.default_rng(0)
    train, test = patients(2000, rng), patients(1000, rng)
    graph = "age -> dose; age, dose -> pressure; pressure -> stroke; smoker"
    report = ew.check(fit_lines(graph, train), test)
    assert blamed_pairs(report) == [{"smoker", "stroke"}]
    assert "Add the edge smoker -> stroke" in "".join(report.flagged["message"])
    assert not blamed_pairs(ew.check(fit_lines(f"{graph} -> stroke", train), test))


@pytest.mark.parametrize(
    "effect",
    [lambda a, z, noise: a**2 / 2 + noise, lambda a, z, noise: a * np.sign(z) / 2 + noise]
    + [lambda a, z, noise: noise * np.exp(a / 2)],
    ids=["curve", "interaction", "spread"],
)
def test_a_missing_edge_with_no_correlation_is_found(effect):
    z, a, noise = np.random.default_rng(0).normal(size=(3, 600))
    model = ew.SCM("z -> b; a", {"z": linear(), "a": linear(), "b": linear(z=1)})
    frame = pd.DataFrame({"z": z, "a": a, "b": z + effect(a, z, noise)})
    assert blamed_pairs(ew.check(model, frame)) == [{"a", "b"}]


def test_a_wrong_form_is_blamed_on_the_mechanism_and_not_on_the_graph():
    z, first, second = np.random.default_rng(0).normal(size=(3, 2000))
    frame = pd.DataFrame({"z": z, "a": np.abs(z) + first / 2, "b": np.abs(z) + second / 2})
    report = ew.check(fit_lines("z -> a, b", frame[:1000]), frame[1000:])
    assert not blamed_pairs(report)
    assert {"a and its parents", "b and its parents"} <= set(report.flagged["subject"])


def test_p_values_of_a_true_claim_are_no_smaller_than_chance():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(200):
        z = rng.normal(size=300)
        columns = z, np.sin(z) + rng.normal(size=300), 1.0 * (z + rng.logistic(size=300) > 1)
        given, *sides = (Features.of(column, Real()) for column in columns)
        conditioning = Conditioning([given], 300)
        p_values.append(conditioning.test(*map(conditioning.residuals, sides)).p_value)
    assert np.sum(np.array(p_values) < 0.05) <= stats.binom.ppf(0.99, 200, 0.05)


@pytest.mark.parametrize("edge", [0, 0.3])
def test_every_level_of_a_large_category_is_conditioned_on(edge):
    rng = np.random.default_rng(0)
    site, quality = rng.integers(0, 250, 2000), rng.normal(0, 2, 250)
    a = quality[site] + rng.normal(size=2000)
    b = quality[site] + edge * (a - quality[site]) + rng.normal(size=2000)
    frame = pd.DataFrame({"site": [f"s{code}" for code in site], "a": a, "b": b})
    # Mechanisms that ignore the site leave all of its effect for the test to remove.
    wide = linear(stats.norm(0, 5**0.5))
    model = ew.SCM("site -> a, b", {"a": wide, "b": wide}).fit(frame, ensemble=1)
    report = ew.check(model, frame.assign(a=a + 1e-3))
    assert blamed_pairs(report) == ([{"a", "b"}] if edge else [])


def test_an_exact_sum_passes_until_rows_break_it():
    model = ew.SCM("revenue, cost -> profit").fit(books(500, 0), ensemble=1)
    rows = books(500, 1)
    assert set(ew.check(model, rows).findings["verdict"]) == {"passed"}
    rows.loc[:50, "profit"] -= 100
    assert ew.check(model, rows).flagged["subject"].tolist().count("profit") == 1


def test_a_written_down_identity_passes():
    mechanisms = {
        "revenue": linear(stats.norm(1000, 150)),
        "cost": linear(stats.norm(600, 80)),
        "profit": Function(lambda given, _: given["revenue"] - given["cost"], stats.norm()),
    }
    report = ew.check(ew.SCM("revenue, cost -> profit", mechanisms), books(300, 1))
    assert set(report.findings["verdict"]) == {"passed"}


def test_each_finding_that_did_not_pass_names_a_variable_and_a_next_step():
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    model = ew.SCM("x -> y; w", {"x": linear(), "y": linear(x=1), "w": linear()})
    frame = pd.DataFrame({"x": x + 1, "y": x**2 + noise, "w": noise})
    findings = pd.concat([ew.check(model, rows).findings for rows in (frame, frame[:10])])
    findings = findings[findings["verdict"] != "passed"]
    assert set(findings["verdict"]) == {"flagged", "untested"}
    assert findings["subject"].str.contains(r"\b[xyw]\b").all()
    assert findings["message"].str.contains(r"(?:Add|Give|Fit|fit on) ").all()
