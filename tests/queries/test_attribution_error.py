"""The Monte Carlo error of `attribute` is small, and is inside its intervals."""

import numpy as np
import pandas as pd
import pytest
from helpers import linear
from scipy import stats

import elsewise as ew
from elsewise.mechanisms import Function

pytestmark = pytest.mark.filterwarnings("ignore::elsewise.diagnostics.UncertaintyWarning")


@pytest.mark.parametrize("levels", [40, 250])
def test_the_share_of_a_category_is_its_price_less_the_mean_price_for_every_seed(levels):
    rng = np.random.default_rng(0)
    price = pd.Series(rng.normal(0, 30, levels)).rename(lambda code: f"i{code}")
    item = np.tile(price.index, 5)
    frame = pd.DataFrame({"item": item, "y": price[item].to_numpy() + rng.normal(size=len(item))})
    cost = Function(lambda given, noise: price[given["item"]].to_numpy() + noise, stats.norm())
    model = ew.SCM("item -> y", {"y": cost}).fit(frame, ensemble=1)
    # The items' frequencies are fitted, so the mean price has this much error besides.
    of_fit = 3.29 * price.std() / len(item) ** 0.5
    for seed in range(5):
        share = ew.attribute(model, frame[:1], "y", draws=2, seed=seed).table.loc[0, "item"]
        truth = price.iloc[0] - price.mean()
        assert share["estimate"] == pytest.approx(truth, abs=0.3)
        assert share["low"] < truth < share["high"] < share["low"] + np.hypot(3, 1.3 * of_fit)


def test_intervals_cover_the_true_shares_of_an_interaction():
    product = Function(lambda given, noise: given["a"] * given["b"] + noise, stats.norm())
    model = ew.SCM("a, b -> y", {"a": linear(), "b": linear(), "y": product})
    case = pd.DataFrame({"a": [1.0], "b": [2.0], "y": [2.0]})
    shares = pd.DataFrame(
        ew.attribute(model, case, "y", orderings=64, draws=1, seed=seed).table.loc[0, "a"]
        for seed in range(40)
    )
    assert ((shares["low"] < 1) & (shares["high"] > 1)).mean() >= 0.8
    assert (shares["high"] - shares["low"]).mean() < 6 * shares["estimate"].std()


@pytest.mark.parametrize("orderings", [1, 2, 3, 17])
def test_few_orderings_still_give_an_interval(orderings):
    model = ew.SCM("a -> y", {"a": linear(), "y": linear(a=1)})
    case = pd.DataFrame({"a": [20.0], "y": [20.0]})
    table = ew.attribute(model, case, "y", orderings=orderings, draws=1).table.loc[0]
    np.testing.assert_allclose(table.loc[["a", "y"], "estimate"], [20, 0], atol=0.5)
    assert (table["low"] <= table["high"]).all()
