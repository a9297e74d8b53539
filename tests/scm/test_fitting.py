import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import chain_frame

import elsewise as ew
from elsewise.mechanisms import FlowMatching, GumbelMax, LinearGaussian
from elsewise.mechanisms.base import Rows, Stage
from elsewise.training.distributed import Workers
from elsewise.training.splits import Splitter
from elsewise.training.trainer import Trainer

LINEAR = dict.fromkeys("xmy", LinearGaussian())


def test_rows_set_by_experiment_do_not_train_that_mechanism():
    frame = chain_frame()
    was_set = pd.DataFrame({"m": frame.index % 2 == 0})
    frame.loc[was_set["m"], "m"] = 40.0
    model = ew.SCM("x -> m").fit(ew.Dataset(frame, intervened=was_set))
    assert model.rows_used.to_dict() == {"x": 2000, "m": 1000}
    assert model.sample(2000, do={"x": 1})["m"].mean() == pytest.approx(1, abs=0.15)


def test_an_ensemble_spreads_like_the_standard_error():
    frame = chain_frame(200)
    model = ew.SCM("x -> m -> y", LINEAR).fit(frame, ensemble=200)
    answers = model.counterfactual(frame[:1], {"x": lambda x: x + 1}, draws=200)["m"]
    assert answers.std() == pytest.approx(200**-0.5, rel=0.25)


def test_groups_stay_together():
    patient = np.arange(300) // 10
    splitter = Splitter(ew.Dataset(pd.DataFrame({"patient": patient})), "patient", seed=0)
    rows = Rows(patient, {}, np.arange(300))
    train, held_out = splitter.split(rows, is_heavy=False)
    assert len(held_out) == 50 and not set(patient[train.positions]) & set(
        patient[held_out.positions]
    )
    assert (np.bincount(patient[splitter.resample(rows, 1).positions]) % 10 == 0).all()


def test_the_graph_is_copied_and_may_be_given_three_ways():
    graph = nx.DiGraph([("a", "b"), ("b", "c")])
    models = [ew.SCM(graph), ew.SCM("a -> b -> c"), ew.SCM([("a", "b"), ("b", "c")])]
    graph.add_edge("c", "d")
    assert all(set(model.graph.edges) == {("a", "b"), ("b", "c")} for model in models)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda frame: ew.SCM("x -> m -> y; y -> x"), "cycle: x -> m -> y -> x"),
        (lambda frame: ew.SCM("x <- m"), "Cannot read 'x <- m'"),
        (lambda frame: ew.SCM("x -> "), "Cannot read"),
        (lambda frame: ew.SCM(""), "empty"),
        (lambda frame: ew.SCM("x -> M").fit(frame), "Did you mean 'm'"),
        (lambda frame: ew.SCM("x -> m", {"y": LinearGaussian()}), "'y' is not in the graph"),
        (lambda frame: ew.SCM("x -> m", {"m": LinearGaussian}), "must be an instance"),
        (lambda frame: ew.SCM("x -> m", {"m": FlowMatching()}).fit(frame), "'m' is real"),
        (lambda frame: ew.SCM("x -> m", {"m": GumbelMax()}).fit(frame), "2000 categories"),
        (lambda frame: ew.SCM("x -> m").fit(frame.assign(m=np.inf)), "'m' holds infinity"),
        (lambda frame: ew.SCM("x -> m").fit(frame.assign(m=0.5)), "'m' is 0.5 in every row"),
        (lambda frame: ew.SCM("x -> m").fit(frame[:3]), "3 usable rows"),
        (lambda frame: ew.SCM("x -> m").fit(frame, time_limit=0), "time_limit"),
        (lambda frame: ew.SCM("x -> m").fit(frame, steps=0), "steps"),
        (lambda frame: ew.SCM("x -> m").fit(frame, ensemble=0), "ensemble"),
        (lambda frame: ew.SCM("x -> m").fit(frame, groups="who"), "'who'"),
        (lambda frame: ew.SCM("x -> m").fit("data.csv"), r"ew\.read"),
    ],
)
def test_bad_input_is_refused_before_training(attempt, message, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("trained"))
    with pytest.raises(ew.InputError, match=message):
        attempt(chain_frame())


def test_a_nan_loss_stops_the_fit_and_keeps_the_last_good_weights():
    module, rows = torch.nn.Linear(1, 1), Rows(np.full(100, 5.0), {}, np.arange(100))
    torch.nn.init.zeros_(module.bias)

    def loss(batch):
        return (module.bias + 0 * module.weight[0] - batch.value) ** 2 + 0 * (2 - module.bias).log()

    with pytest.warns(UserWarning, match="loss of 'dose' turned NaN"):
        Trainer().run(module, "dose", Stage(loss, module, 400, 10, 0.03), rows, rows, np.inf)
    assert 1 < module.bias.item() < 2


def test_a_stage_stops_at_its_deadline(monkeypatch):
    module, rows = torch.nn.Linear(1, 1), Rows(np.full(100, 5.0), {}, np.arange(100))
    clock = [0.0]

    def loss(batch):
        clock[0] += 1
        return (module(batch.value[:, None].float())[:, 0] - batch.value) ** 2

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    Trainer().run(module, "y", Stage(loss, module, 10**6, 100, 1e-4, heavy=True), rows, rows, 200)
    assert 180 < clock[0] <= 200


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)],
)
def test_each_precision_trains_and_leaves_float32_weights(precision, dtype, monkeypatch):
    for module in ("workers", "descent"):
        monkeypatch.setattr(f"elsewise.scm.{module}.best_precision", lambda: precision)
    # Fabric keeps float16 for GPUs, so its autocast is stood in for.
    if dtype == torch.float16:
        monkeypatch.setattr(Workers, "autocast", lambda _: torch.autocast("cpu", dtype))
    module, rows, seen = torch.nn.Linear(1, 1), Rows(np.ones(99, "f"), {}, np.arange(99)), set()

    def loss(batch):
        output = module(batch.value[:, None])[:, 0]
        seen.add(output.dtype)
        return (output.float() - 3) ** 2

    Trainer().run(module, "y", Stage(loss, module, 150, 9, 0.05, heavy=True), rows, rows, np.inf)
    assert dtype in seen and module.weight.dtype == torch.float32
    assert module(torch.ones(1)).item() == pytest.approx(3, abs=0.05)
