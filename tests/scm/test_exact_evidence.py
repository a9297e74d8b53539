"""Evidence from a mechanism without continuous noise is used, or refused for that reason."""

import numpy as np
import pandas as pd
import pytest
from helpers import linear
from scipy import stats

import elsewise as ew
from elsewise.mechanisms import Function


def sum_model(parent_noise, noise, scale):
    total = Function(lambda given, own: given["a"] + given["b"] + scale * own, noise)
    return ew.SCM("a, b -> s", {"a": linear(parent_noise), "b": linear(parent_noise), "s": total})


@pytest.mark.parametrize(("noise", "scale"), [(stats.norm(), 0), (stats.bernoulli(0.5), 1)])
@pytest.mark.parametrize(("seen", "missing"), [({}, "'a', 'b'"), ({"a": [0.5]}, "'b'")])
def test_an_exact_sum_of_missing_numbers_is_refused_as_deterministic(noise, scale, seen, missing):
    model, row = sum_model(stats.norm(), noise, scale), pd.DataFrame({"s": [2.0], **seen}, ["odd"])
    text = f"'s' is deterministic.* values of {missing} explain it in row 'odd'.* add a little"
    with pytest.raises(ew.InputError, match=text):
        model.counterfactual(row, {"a": 0})


def test_a_little_noise_gives_the_answer():
    model = sum_model(stats.norm(), stats.norm(), 0.2)
    total = model.counterfactual(pd.DataFrame({"s": [2.0]}), {"a": 0}, draws=1000)["s"]
    assert total.mean() == pytest.approx(2 - 2 / 2.04, abs=0.15)


def test_an_exact_sum_of_dice_is_evidence_unless_it_is_impossible():
    model = sum_model(stats.randint(1, 7), stats.norm(), 0)
    total = model.counterfactual(pd.DataFrame({"s": [11.0]}), {"a": 1}, draws=500)["s"]
    assert set(np.ravel(total)) == {6, 7} and total.mean() == pytest.approx(6.5, abs=0.15)
    with pytest.raises(ew.InputError, match="No values of 'a', 'b' explain"):
        model.counterfactual(pd.DataFrame({"s": [13.0]}), {"a": 1})
