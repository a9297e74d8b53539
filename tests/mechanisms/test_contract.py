"""What every mechanism promises, and that `check_mechanism` notices when one does not."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from user_mechanisms import Slope, TrainedSlope

import elsewise as ew
from elsewise import mechanisms
from elsewise.testing import check_mechanism

ARRAY_MECHANISMS = [mechanisms.FlowMatching, mechanisms.ConditionalVAE, mechanisms.CouplingFlow]


def name_of(mechanism):
    return type(mechanism).__name__


@pytest.mark.parametrize(
    "mechanism",
    [
        mechanisms.LinearGaussian(),
        mechanisms.SplineFlow(),
        mechanisms.GumbelMax(),
        mechanisms.OrderedSteps(),
        mechanisms.CountSteps(),
        mechanisms.AdditiveNoise(RandomForestRegressor(10)),
        *(cls() for cls in ARRAY_MECHANISMS),
        Slope(),
        TrainedSlope(),
    ],
    ids=name_of,
)
def test_a_mechanism_keeps_the_contract_on_each_of_its_kinds(mechanism):
    assert check_mechanism(mechanism) is None


def signal():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    return pd.DataFrame({"x": x, "y": x + noise})


@pytest.mark.parametrize(
    ("mechanism", "outcome"),
    [
        (mechanisms.SplineFlow(), lambda y: y.clip(0)),
        (mechanisms.SplineFlow(), lambda y: np.sinh(y)),
        (mechanisms.Function(lambda seen, noise: seen["x"] + noise, stats.norm(0, 2)), lambda y: y),
    ],
    ids=["censored", "heavy tails", "function"],
)
def test_a_scalar_mechanism_keeps_the_contract_on_odd_data(mechanism, outcome):
    assert check_mechanism(mechanism, signal().assign(y=lambda rows: outcome(rows["y"]))) is None


@pytest.mark.parametrize("cls", ARRAY_MECHANISMS)
def test_an_array_mechanism_keeps_the_contract_on_colour_images(cls):
    frame = signal()
    grain = np.random.default_rng(1).normal(size=(300, 4, 4, 3))
    images = stats.norm.cdf((frame["y"].to_numpy()[:, None, None, None] + grain) / 3)
    data = ew.Dataset(frame[["x"]], arrays={"y": images.astype(np.float32)})
    assert check_mechanism(cls(), data) is None


def keeps_a_plain_attribute(self, train, held_out, budget):
    self.settings["gain"] = 3.0
    Slope.start(self, train, held_out, budget)


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        ("abduct", lambda self, value, parents: value, "give the value back"),
        ("log_prob", lambda self, value, parents: -(value**2), "must be the log density"),
        ("quantile", lambda self, normal, parents: 2 * normal, "quantile must turn"),
        ("start", keeps_a_plain_attribute, "must open with the same answers"),
        (
            "sample_noise",
            lambda self, count: torch.tensor(np.random.default_rng().normal(size=count)),
            "Only the noise may be random",
        ),
        (
            "generate",
            lambda self, noise, parents: noise + parents["x"].mean(),
            "rows beside it",
        ),
    ],
)
def test_a_broken_rule_is_named(method, mistake, message):
    with pytest.raises(AssertionError, match=message):
        check_mechanism(type("Broken", (Slope,), {method: mistake})(), signal())
