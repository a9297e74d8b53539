"""Rows reach a model as they were observed, whatever their order, units or guessed kinds."""

import numpy as np
import pandas as pd
import pytest
import torch

import elsewise as ew
from elsewise.diagnostics import KindWarning
from elsewise.mechanisms import Rows

pytestmark = pytest.mark.filterwarnings("ignore::elsewise.ElsewiseWarning")


@pytest.fixture(scope="module")
def weather():
    """No training temperature is below zero."""
    rng = np.random.default_rng(0)
    sun = rng.normal(size=500)
    temperature = 20 + 2 * sun + rng.normal(size=500)
    y = 100 - 5 * temperature + rng.normal(size=500)
    return pd.DataFrame({"sun": sun, "temperature": temperature, "y": y})


@pytest.fixture(scope="module")
def model(weather):
    return ew.SCM("sun -> temperature -> y").fit(weather)


@pytest.mark.parametrize("period", [2, 3, 10])
def test_a_subset_keeps_every_phase_of_a_design_that_repeats(period):
    rows = Rows(np.arange(60_000.0) % period, {}, np.arange(60_000))
    some = rows.at_most(6000)
    np.testing.assert_allclose(some.value.long().bincount() / 6000, 1 / period, atol=0.02)
    assert (np.diff(some.positions) > 0).all()
    assert np.array_equal(some.positions, rows.at_most(6000).positions)


def test_a_long_table_that_alternates_between_arms_gives_the_true_effect():
    treated = np.arange(100_000) % 2
    y = 0.3 * treated + np.random.default_rng(0).normal(size=len(treated))
    frame = pd.DataFrame({"t": treated, "y": y})
    answer = ew.SCM("t -> y").fit(frame).counterfactual(frame[:200:2], {"t": 1})
    assert (answer["y"] - y[:200:2]).mean() == pytest.approx(0.3, abs=0.05)


def test_a_value_below_a_guessed_bound_stands(model):
    case = pd.DataFrame({"sun": [0.0], "temperature": [-6.0], "y": [130.0]})
    with pytest.warns(KindWarning, match="below zero in row 0"):
        warmer = model.counterfactual(case, {"temperature": lambda old: old + 1})
    assert warmer["temperature"][0] == -5 and warmer["y"][0] == pytest.approx(125, abs=0.2)
    assert model.counterfactual(case, {"y": 0})["temperature"][0] == -6
    assert model.counterfactual(case, {"sun": 1e-6})["temperature"][0] == pytest.approx(-6, 1e-4)
    assert model.log_prob(case)["temperature"][0] == -np.inf
    inferred = model.counterfactual(case.drop(columns="sun"), {"y": 0}, draws=20)
    assert (inferred["temperature"] == -6).all() and (inferred["sun"] < 0).all()


def test_a_value_below_a_declared_bound_is_refused(weather):
    data = ew.Dataset(weather, kinds={"temperature": "positive"})
    with pytest.raises(ew.InputError, match="outside its support"):
        ew.SCM("temperature -> y").fit(data).abduct(weather[:1].assign(temperature=-1.0))


def test_pixels_below_a_guessed_bound_are_refused_and_not_clipped():
    scans = np.ones((2, 4, 4), np.int16)
    with pytest.raises(ew.InputError, match="outside its support"):
        ew.Dataset(arrays={"scan": scans}).kind("scan").encode("scan", -scans)


def test_a_question_encodes_each_column_once(model, weather, monkeypatch):
    encode, encoded = ew.mechanisms.Kind.encode, []

    def counted(kind, name, values):
        encoded.extend([name] * (len(values) == len(weather)))
        return encode(kind, name, values)

    monkeypatch.setattr(ew.mechanisms.Kind, "encode", counted)
    ew.effect(model, weather, "y", {"sun": 1}, {"sun": 0})
    assert sorted(encoded) == ["sun", "temperature", "y"]


def test_a_part_of_a_result_keeps_its_diagnostics(model, weather):
    cases = weather[:4].assign(temperature=[np.nan, 20, 20, 20])
    answer = model.counterfactual(cases, {"sun": 50}, draws=2)
    assert answer.diagnostics
    for part in (answer[:4], answer[["y"]], answer[[0, 2]][:1]):
        assert isinstance(part, ew.Counterfactuals) and part.diagnostics == answer.diagnostics
    assert answer[:4].effective_sample_size.equals(answer.effective_sample_size[:2])
    sample = model.sample(5, do={"sun": 50})
    assert sample[:2].diagnostics == sample.diagnostics != ()


@pytest.mark.parametrize("unit", [1e-58, 1e57])
def test_the_most_extreme_units_allowed_give_the_same_effect(model, weather, unit):
    scaled = ew.SCM("sun -> temperature -> y").fit(weather * unit)
    found = ew.effect(scaled, weather * unit, "y", {"sun": unit}, {"sun": 0.0}).table / unit
    assert found["estimate"].item() == pytest.approx(-10, abs=0.5)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_more_extreme_units_are_refused(weather, unit):
    for call in (ew.SCM("sun -> y").fit, ew.discover):
        with pytest.raises(ew.InputError, match="Convert it to units"):
            call(weather * unit)


def test_the_callers_autocast_changes_no_answer(model, weather):
    with torch.autocast("cpu", torch.bfloat16):
        again = ew.SCM("sun -> temperature -> y").fit(weather)
        found = again.counterfactual(weather[:5], {"sun": 1})["y"]
    np.testing.assert_array_equal(found, model.counterfactual(weather[:5], {"sun": 1})["y"])


def test_a_damaged_checkpoint_is_kept_and_the_remedy_is_to_move_it(weather, tmp_path):
    (path := tmp_path / "fit.checkpoint").write_bytes(b"half a file")
    with pytest.raises(ew.InputError, match="Delete or move it"):
        ew.SCM("sun -> y").fit(weather, checkpoint=path)
    assert path.read_bytes() == b"half a file"
