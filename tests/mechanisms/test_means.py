"""The default mechanisms get a value's mean right, and the pieces behind them are exact."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import elsewise as ew
from elsewise.stats.ridge import Levels, Line

ARMS = "y", {"t": 1}, {"t": 0}
NOISES = {
    "responders": lambda t, rng: rng.normal(size=len(t)) + 10 * t * (rng.random(len(t)) < 0.1),
    "skewed": lambda t, rng: np.exp((0.5 + 0.5 * t) * rng.normal(size=len(t))),
    "heavy tails": lambda t, rng: t + rng.standard_t(2.5, len(t)),
    "mostly zero": lambda t, rng: (
        (rng.random(len(t)) < 0.02 + 0.02 * t) * rng.lognormal(size=len(t))
    ),
}


@pytest.mark.parametrize("noise", NOISES)
def test_the_model_of_a_trial_has_each_arms_mean(noise):
    rng = np.random.default_rng(0)
    t = rng.integers(2, size=4000)
    frame = pd.DataFrame({"t": t, "y": NOISES[noise](t, rng)})
    arms = frame.groupby("t")["y"]
    answer = ew.conditional_effects(ew.SCM("t -> y").fit(frame), frame[:1], *ARMS).table.loc[0]
    error = np.hypot(*arms.sem())
    assert answer["estimate"] == pytest.approx(arms.mean().diff()[1], abs=error / 2)
    assert answer["high"] - answer["low"] == pytest.approx(3.29 * error, rel=0.35)


def test_a_column_that_happens_to_be_positive_extrapolates_in_a_line():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, 2000)
    frame = pd.DataFrame({"x": x, "y": 3 * x * (1 + 0.1 * rng.normal(size=2000))})
    with pytest.warns(ew.ElsewiseWarning):
        far = ew.dose_response(ew.SCM("x -> y").fit(frame), frame[:300], "y", "x", [30])
    assert far.table.loc[30, "estimate"] == pytest.approx(90, rel=0.05)


def test_a_step_in_an_effect_is_found_among_many_inputs():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 15))).add_prefix("x")
    frame["t"] = rng.integers(2, size=1500)
    truth = 3 * (frame["x3"] > 0.4) * (frame["x7"] < 0)
    graph = ", ".join(frame.columns) + " -> y"
    frame["y"] = frame["x0"] * frame["x1"] + frame["t"] * truth + rng.normal(size=1500)
    models = [ew.SCM(graph).fit(frame, seed=seed) for seed in (0, 1)]
    first, second = (ew.conditional_effects(one, frame, *ARMS).table["estimate"] for one in models)
    assert "interactions" in models[0].summary().loc["y", "form"]
    assert np.sqrt(np.mean((first - truth) ** 2)) < 0.3 * truth.std()
    np.testing.assert_allclose(first, second, atol=0.02)


@pytest.mark.parametrize("is_binary", [False, True])
def test_a_thousand_levels_are_pooled(is_binary):
    rng = np.random.default_rng(0)
    level, effects = rng.permutation(4000) % 1000, rng.normal(0, 0.5, 1000)
    y = effects[level] + rng.normal(size=4000)
    frame = pd.DataFrame({"site": [f"s{one}" for one in level], "y": (y > 0) if is_binary else y})
    model = ew.SCM("site -> y").fit(frame)
    means = ew.conditional_effects(model, frame, "y", {"site": frame["site"]}, {"site": "s0"})
    truth = torch.special.ndtr(torch.tensor(effects)).numpy() if is_binary else effects
    own = frame.groupby("site")["y"].transform("mean")
    pooled, unpooled = (np.var(one - truth[level]) for one in (means.table["estimate"], own))
    assert pooled < 0.6 * unpooled and pooled < 0.75 * truth.var()


def test_a_wild_value_is_named_and_does_not_decide_the_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    frame = pd.DataFrame({"x": x, "y": np.r_[-99999, 2 * x[1:] + rng.normal(size=499)]})
    with pytest.warns(ew.diagnostics.DataWarning, match="-99999"):
        model = ew.SCM("x -> y").fit(frame)
    answer = ew.effect(model, frame[1:], "y", {"x": 1}, {"x": 0})
    assert answer.table.loc["all", "estimate"] == pytest.approx(2, abs=0.15)


def test_a_saved_model_holds_no_training_row(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 6))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.exp(-(x[:, :4] ** 2).sum(1) / 6))
    model = ew.SCM(", ".join(frame.columns[:-1]) + " -> y").fit(frame)
    model.save(tmp_path / "model.safetensors")
    assert "Gaussian process" in model.summary().loc["y", "form"]
    tensors = load_file(tmp_path / "model.safetensors")
    (centres,) = (
        one
        for name, one in tensors.items()
        if name.endswith("centres") and one.shape[-1] == 6 and "process" in name
    )
    rows = 3 * np.arcsinh((x - x.mean(0)) / x.std(0, ddof=1) / 3)
    assert np.linalg.norm(centres.reshape(-1, 1, 6) - rows, axis=-1).min() > 0.05


def test_a_line_with_pooled_levels_equals_ridge_regression_on_indicators():
    generator = torch.Generator().manual_seed(0)
    x, y, weight = torch.rand(60, 4, dtype=torch.float64, generator=generator).tensor_split(
        [2, 3], 1
    )
    codes = torch.arange(60) % 7
    y = (y[:, 0] + codes) * weight[:, 0]
    line = Line(x, [Levels(codes, 7)], weight[:, 0], y)
    design = torch.cat([torch.ones(60, 1), x, torch.eye(7)[codes]], 1) * weight
    hat = design @ torch.linalg.solve(design.T @ design + line.ridge.penalties.diag(), design.T)
    torch.testing.assert_close(line.residuals(y[:, None])[:, 0], y - hat @ y)
    torch.testing.assert_close(line.leverage(), hat.diagonal())
