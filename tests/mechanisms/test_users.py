"""Users' own mechanisms: fitted, resampled, saved, migrated and loaded."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from helpers import chain_frame, linear
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from user_mechanisms import Slope, TrainedSlope

import elsewise as ew
from elsewise.diagnostics import FileWarning
from elsewise.mechanisms import AdditiveNoise, register, registry

CASE = pd.DataFrame({"x": [0.0], "m": [0.0]})


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for table in ("_classes", "_registrations"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def fitted(mechanism, rows=200, **options):
    return ew.SCM("x -> m", {"m": mechanism}).fit(chain_frame(rows), **options)


def slope_of(model):
    return model.counterfactual(CASE, {"x": 1})["m"].item()


def test_a_subclass_uses_every_hook_and_repeats():
    model, again = (
        fitted(TrainedSlope(), 2000, time_limit=600),
        fitted(TrainedSlope(), 2000, time_limit=600),
    )
    assert slope_of(model) == pytest.approx(1, abs=0.1)
    assert model.mechanisms["m"].calls == ["start", "prepare", "conclude", "finish", "edit"]
    np.testing.assert_array_equal(model.sample(5)["m"], again.sample(5)["m"])


def test_a_mechanism_without_refit_is_refitted_from_scratch():
    slopes = fitted(Slope(), ensemble=200).counterfactual(CASE, {"x": 1}, draws=200)["m"]
    assert slopes.std() == pytest.approx(200**-0.5, rel=0.25)


def test_a_setting_that_the_constructor_keeps_to_itself_is_not_lost(path):
    class Forgetful(Slope):
        def __init__(self, bias=0.0):
            super().__init__()
            self.bias = bias

        def generate(self, noise, parents):
            return super().generate(noise, parents) + self.bias * parents["x"]

    assert slope_of(model := fitted(Forgetful(5))) == pytest.approx(slope_of(fitted(Slope())) + 5)
    model.save(path)
    with pytest.raises(ew.InputError, match="saved with bias=5, but the one given has bias=0.0"):
        ew.load(path, {"m": Forgetful()})


def test_other_settings_or_other_code_are_refused(path):
    fitted(Slope(gain=1.0)).save(path)
    assert slope_of(ew.load(path, {"m": Slope(gain=1)})) == pytest.approx(1, abs=0.2)
    with pytest.raises(ew.InputError, match="saved with gain=1.0"):
        ew.load(path, {"m": Slope(gain=3.0)})
    with pytest.raises(ew.InputError, match="do not suit"):
        ew.load(path, {"m": ew.mechanisms.LinearGaussian()})
    fitted(linear(x=1)).save(path)
    for other in (linear(x=3), linear(stats.norm(0, 2), x=1)):
        with pytest.raises(ew.InputError, match="does not give the answers that it gave"):
            ew.load(path, {"m": other})


def test_a_registered_mechanism_loads_by_itself_with_its_settings(path):
    @register("lab.Slope")
    class Registered(Slope):
        def __init__(self, gain, /, *extras, **options):
            super().__init__(gain)
            self.given = extras, options

    given = ((1, 2), float("inf")), {"table": {1: [None, "a"]}}
    (model := fitted(Registered(np.float64(2), *given[0], **given[1]))).save(path)
    loaded = ew.load(path)
    assert loaded.mechanisms["m"].given == given and slope_of(loaded) == slope_of(model)


def test_a_file_names_no_module_and_asks_for_the_import(path, monkeypatch):
    before = dict(registry._classes)
    fitted(register("lab.Slope")(type("Registered", (Slope,), {}))()).save(path)
    with safetensors.safe_open(path, "np") as file:
        assert "user_mechanisms" not in json.dumps(file.metadata())
    monkeypatch.setattr(registry, "_classes", before)
    with pytest.raises(ew.InputError, match="import the module that registers 'lab.Slope'"):
        ew.load(path)


def test_versions_migrate_one_at_a_time_and_a_newer_one_is_refused(path, monkeypatch):
    before = dict(registry._classes)
    first = register("lab.Slope", 1)(type("Versioned", (Slope,), {}))
    (model := fitted(first(gain=2.0), ensemble=3)).save(path)
    monkeypatch.setattr(registry, "_classes", dict(before))

    @register("lab.Slope", 3)
    class Later(Slope):
        def __init__(self, percent):
            super().__init__(percent / 100 / 10)

    with pytest.raises(ew.InputError, match="version 1 of Later, which has no `migrate`"):
        ew.load(path)

    def migrate(cls, version, settings, weights):
        if version == 1:
            return {"percent": 100 * settings["gain"]}, weights
        return settings, {"slope": 10 * weights["slope"]}

    Later.migrate = classmethod(migrate)
    draws = [one.counterfactual(CASE, {"x": 1}, draws=3)["m"] for one in (model, ew.load(path))]
    np.testing.assert_allclose(*draws)
    ew.load(path).save(path)
    monkeypatch.setattr(
        registry, "_classes", {**before, registry.Registration("lab.Slope", 1): first}
    )
    with pytest.raises(ew.InputError, match="version 3 of lab.Slope, newer"):
        ew.load(path)


def test_a_name_cannot_be_taken_from_another_class():
    register("lab.Slope")(Slope)
    for name, version in (("lab.Slope", 1), ("SplineFlow", 7)):
        with pytest.raises(ew.InputError, match="already names"):
            register(name, version)(TrainedSlope)
    with pytest.raises(ew.InputError, match="register takes a name"):
        register(Slope)


def test_a_regressor_gives_the_mean_and_counterfactuals_of_the_true_generator():
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    frame = pd.DataFrame({"x": x, "m": x**2 + np.exp(noise / 2) - 4})
    regressor = make_pipeline(PolynomialFeatures(2), LinearRegression())
    model = ew.SCM("x -> m", {"m": AdditiveNoise(regressor)}).fit(frame)
    answer = model.counterfactual(frame[:50], {"x": 1})["m"]
    np.testing.assert_allclose(answer, frame["m"][:50] - x[:50] ** 2 + 1, atol=0.1)
    assert stats.ks_2samp(model.sample(3000, do={"x": 2})["m"], np.exp(noise / 2)).pvalue > 0.01
    assert not hasattr(regressor[-1], "coef_")


def test_a_regressor_that_memorises_its_rows_still_has_noise():
    model = fitted(AdditiveNoise(KNeighborsRegressor(1)), 500, ensemble=2)
    assert all(1 < member["m"].spread < 1.7 for member in model._state.members)


def test_a_fitted_regressor_is_handed_back_to_load(path):
    model = fitted(AdditiveNoise(RandomForestRegressor(5)))
    assert slope_of(model) == slope_of(fitted(AdditiveNoise(RandomForestRegressor(5))))
    with pytest.warns(FileWarning, match="does not hold the regressor"):
        model.save(path)
    kept = pickle.loads(pickle.dumps(model.mechanisms["m"].regressor))
    assert slope_of(ew.load(path, {"m": AdditiveNoise(kept)})) == slope_of(model)
    with pytest.raises(ew.InputError, match="the fitted regressor"):
        ew.load(path, {"m": AdditiveNoise(RandomForestRegressor(5))})


def test_a_model_that_no_file_can_hold_says_so_and_can_be_pickled(path):
    model = fitted(AdditiveNoise(LinearRegression()), ensemble=3)
    (good := fitted(Slope())).save(path)
    with pytest.raises(ew.InputError, match="would not open"):
        model.save(path)
    assert slope_of(ew.load(path, {"m": Slope()})) == slope_of(good)
    assert slope_of(pickle.loads(pickle.dumps(model))) == slope_of(model)


def test_for_device_fills_in_what_was_left_open_and_the_file_keeps_it(path):
    class Sized(Slope):
        def for_device(self, device):
            return Sized(self.settings["gain"] or {"cpu": 4.0}[device.type])

    fitted(Sized(None), device="cpu").save(path)
    assert ew.load(path, {"m": Sized(None)}).mechanisms["m"].settings == {"gain": 4.0}


@pytest.mark.parametrize("wrong", [LinearRegression, torch.nn.Linear(1, 1), LogisticRegression()])
def test_what_is_no_regressor_is_refused(wrong):
    with pytest.raises(ew.InputError, match="regressor"):
        fitted(AdditiveNoise(wrong))
