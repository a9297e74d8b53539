import random
import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MIXED_GRAPH, bars, chain_frame, linear, mixed_frame
from scipy import stats

import elsewise as ew

CHAIN = ew.SCM("x -> m -> y", {"x": linear(), "m": linear(x=1), "y": linear(m=1)})
SEEN = pd.DataFrame({"x": [1.0, 2.0], "m": [3.0, 1.0], "y": [4.0, 4.0]}, index=["ann", "bo"])


@pytest.mark.parametrize(
    ("do", "expected"),
    [
        ({}, [[1, 3, 4], [2, 1, 4]]),
        ({"x": 0}, [[0, 2, 3], [0, -1, 2]]),
        ({"x": [5, 2]}, [[5, 7, 8], [2, 1, 4]]),
        ({"m": lambda m: 2 * m}, [[1, 6, 7], [2, 2, 5]]),
        ({"x": 0, "m": lambda m: 2 * m}, [[0, 4, 5], [0, -2, 1]]),
        ({"x": 0, "m": SEEN["m"]}, [[0, 3, 4], [0, 1, 4]]),
        ({"x": lambda x: x - x.mean()}, [[-0.5, 1.5, 2.5], [0.5, -0.5, 2.5]]),
    ],
)
def test_forms_of_do(do, expected):
    with warnings.catch_warnings(action="error"):
        answer = CHAIN.counterfactual(SEEN, do).to_frame()
    np.testing.assert_allclose(answer, expected, atol=1e-12)
    assert answer.index.equals(SEEN.index)


@pytest.mark.parametrize(
    "distribution", [stats.norm(5, 2), torch.distributions.Normal(5.0, 2.0), stats.norm([5, 5], 2)]
)
def test_do_with_a_distribution(distribution):
    answer = CHAIN.counterfactual(SEEN, {"x": distribution}, draws=3000).to_frame().loc["ann"]
    assert (answer["y"].mean(), answer["y"].std()) == pytest.approx((8, 2), abs=0.12)


def test_draws_are_consecutive_and_a_function_sees_each_whole_draw():
    with pytest.warns(UserWarning, match="identical.*ensemble"):
        answer = CHAIN.counterfactual(SEEN, {"x": lambda x: x + [10, 20]}, draws=3).to_frame()
    assert answer.index.names == ["row", "draw"]
    assert answer.index[:4].tolist() == [("ann", 0), ("ann", 1), ("ann", 2), ("bo", 0)]
    assert answer["x"].tolist() == [11, 11, 11, 22, 22, 22]


def test_a_cell_set_by_experiment_stays_set_until_released():
    seen = ew.Dataset(SEEN, intervened=pd.DataFrame({"m": [True, False]}))
    np.testing.assert_allclose(CHAIN.counterfactual(seen, {"x": 0})["m"], [3, -1])
    assert CHAIN.log_prob(seen)["m"].isna().tolist() == [True, False]
    released = CHAIN.counterfactual(seen, {"m": None}, draws=3000).to_frame()
    assert (released.loc["ann", "y"].mean(), released.loc["ann", "y"].std()) == pytest.approx(
        (2, 1), abs=0.06
    )
    assert (released.loc["bo", "m"] == 1).all()


def test_log_prob_and_abduct_have_their_closed_forms():
    noise = np.array([[1, 2, 1], [2, -1, 3]])
    np.testing.assert_allclose(CHAIN.log_prob(SEEN), stats.norm.logpdf(noise), atol=1e-6)
    np.testing.assert_allclose(pd.DataFrame(CHAIN.abduct(SEEN)), noise, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_any_linear_dag_matches_its_matrix_solution(seed):
    rng = np.random.default_rng(seed)
    names = list(rng.permutation(list("abcdef")))
    weights = np.triu(rng.normal(size=(6, 6)) * (rng.random((6, 6)) < 0.5), 1)
    graph = nx.from_pandas_adjacency(pd.DataFrame(weights, names, names), nx.DiGraph)
    model = ew.SCM(
        graph,
        {
            name: linear(**{cause: graph[cause][name]["weight"] for cause in graph.pred[name]})
            for name in names
        },
    )
    noise, targets = rng.normal(size=(10, 6)), rng.choice(6, 2, replace=False)
    seen = pd.DataFrame(noise @ np.linalg.inv(np.eye(6) - weights), columns=names)
    weights[:, targets], noise[:, targets] = 0, 1.5
    answer = model.counterfactual(seen, {names[target]: 1.5 for target in targets}).to_frame()
    np.testing.assert_allclose(answer[names], noise @ np.linalg.inv(np.eye(6) - weights), atol=1e-9)


def test_results_keep_their_types_and_index(mixed_model):
    frame = mixed_frame(50, seed=1)
    with pytest.warns(UserWarning, match="one draw among many.*draws="):
        answer = mixed_model.counterfactual(frame, {"age": lambda age: age + 5}).to_frame()
    assert answer.dtypes.to_dict() == frame.dtypes.to_dict()
    assert answer.index.equals(frame.index) and set(answer["treated"]) == {0, 1}


def test_a_function_of_a_category_gets_labels(mixed_model):
    frame = mixed_frame(20, seed=1)
    answer = mixed_model.counterfactual(
        frame, {"site": lambda site: np.where(site == "east", "north", site)}
    )
    assert answer["site"].tolist() == frame["site"].replace("east", "north").tolist()


def test_a_seed_repeats_and_global_random_state_is_left_alone(mixed_model):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()  # noqa: NPY002
    frame = mixed_frame()
    again = ew.SCM(";".join(MIXED_GRAPH.split(";")[::-1])).fit(frame[frame.columns[::-1]])
    assert again.sample(50, seed=3).to_frame().equals(mixed_model.sample(50, seed=3).to_frame())
    assert not again.sample(50, seed=4).to_frame().equals(again.sample(50, seed=3).to_frame())
    assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
    assert (before[1] == np.random.get_state()[1]).all()  # noqa: NPY002


@pytest.mark.parametrize(
    ("do", "message"),
    [
        ({"agee": 1}, "Did you mean 'age'"),
        ({"site": "west"}, "no category 'west'. Known: 'east', 'north', 'south'"),
        ({"treated": 2}, "no category 2"),
        ({"age": -1}, "outside its support"),
        ({"age": lambda age: age - 500}, "outside its support"),
        ({"age": [1, 2]}, "each of the 5 rows"),
        ({"age": np.inf}, "infinity"),
        ({"age": np.nan}, "missing value"),
        ({"age": "old"}, "must be numbers"),
        ({"age": mixed_frame(5)["age"][::-1]}, "another order"),
        ("age=3", "do must map"),
    ],
)
def test_a_bad_do_is_refused(mixed_model, do, message):
    with pytest.raises(ew.InputError, match=message):
        mixed_model.counterfactual(mixed_frame(5), do)


def test_bad_rows_are_refused(mixed_model, bars_model):
    with pytest.raises(ew.InputError, match="'Age' where the model has 'age'"):
        mixed_model.counterfactual(mixed_frame(5).rename(columns={"age": "Age"}), {})
    with pytest.raises(ew.InputError, match="not fitted"):
        ew.SCM("x -> y").counterfactual(chain_frame(5), {})
    seen = bars(3)[0]
    for images, message in [
        (seen["image"][:, 1:], r"shape \(8, 8\)"),
        (seen["image"] / 255, r"lie in \[0, 1\]"),
    ]:
        with pytest.raises(ew.InputError, match=message):
            bars_model.counterfactual(ew.Dataset(seen.to_frame(), arrays={"image": images}), {})


def test_leaving_the_training_range_warns_from_the_callers_line(mixed_model):
    with pytest.warns(UserWarning, match="'age' to 500, outside its training range") as caught:
        mixed_model.sample(3, do={"age": 500})
    assert caught[0].filename == __file__
