"""Fits and queries on a stand-in for a GPU. A new mechanism or shape is one more line in CASES."""

import numpy as np
import pandas as pd
import pytest
import torch
from stand_in_gpu import DeviceError, is_on_gpu, stand_in_gpu

import elsewise as ew
from elsewise.mechanisms import ConditionalVAE, CouplingFlow, FlowMatching
from elsewise.mechanisms.image import flow_matching, shared_fit
from elsewise.simulate.latent import chain_problem
from elsewise.training.loop import TrainingLoop
from problems.scans import Scans

CASES = [
    (FlowMatching(distil=True), "image", (8, 8)),
    (FlowMatching(steps=2), "vector", (3,)),
    (FlowMatching(2, width=4), "volume", (4, 5, 6)),
    (ConditionalVAE(2), "image", (8, 8, 3)),
    (CouplingFlow(conditional_couplings=True), "image", (4, 4)),
]


def rows_of(kind, shape):
    """`scan` grows brighter with `dose`, and `reading` follows the scan."""
    rng = np.random.default_rng(0)
    dose, site = rng.normal(size=80), rng.choice(["north", "south", "east"], 80)
    scan = 128 + 30 * dose.reshape(-1, *[1] * len(shape)) + rng.normal(0, 5, (80, *shape))
    frame = pd.DataFrame({"dose": dose, "site": site, "reading": dose + rng.normal(size=80)})
    arrays = {"scan": scan if kind == "vector" else scan.clip(0, 255).astype(np.uint8)}
    return ew.Dataset(frame, arrays=arrays, kinds={"scan": kind})


@pytest.fixture(autouse=True)
def trained_on(monkeypatch):
    """Ends every stage after a few steps, and gives the devices that heavy ones ran on."""
    devices = set()

    def has_stalled(loop):
        if loop.stage.heavy:
            devices.add(next(loop.stage.module.parameters()).device)
        return loop.step >= 3

    # So few steps would never earn any part its place.
    chosen = flow_matching.best_strength
    monkeypatch.setattr(flow_matching, "best_strength", lambda *call: chosen(*call) or 1.5)
    monkeypatch.setattr(shared_fit, "_MUST_EARN", dict.fromkeys(shared_fit._MUST_EARN, -1e9))
    monkeypatch.setattr(shared_fit, "_imitations", lambda earned: [])
    monkeypatch.setattr(TrainingLoop, "_has_stalled", has_stalled)
    return devices


@pytest.fixture
def gpu():
    with stand_in_gpu() as device:
        yield device


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.cat([there[:1], torch.ones(1)]),
        lambda there: torch.nn.Linear(2, 2)(there),
        lambda there: (2 * there)[0].numpy(),
        lambda there: np.asarray(there),
        lambda there: torch.ones(2)[there > 0],
        lambda there: torch.zeros(()).add_(there.sum()),
        lambda there: torch.empty_like(there).normal_(generator=torch.Generator()),
        lambda there: torch.rand(2, device=there.device, generator=torch.Generator()),
        lambda there: there.to("cuda:0"),
    ],
)
def test_the_stand_in_refuses_what_a_gpu_would(mistake, gpu):
    with pytest.raises(DeviceError):
        mistake(torch.ones(2).to(gpu))


@pytest.mark.parametrize(
    ("mechanism", "kind", "shape"),
    CASES,
    ids=[f"{type(mechanism).__name__}-{kind}" for mechanism, kind, _ in CASES],
)
def test_an_array_mechanism_fits_and_answers(mechanism, kind, shape, gpu, trained_on, tmp_path):
    data = rows_of(kind, shape)
    model = ew.SCM("dose, site -> scan", {"scan": mechanism})
    model.fit(data, steps=6, device=gpu, checkpoint=tmp_path / "checkpoint")
    assert all(map(is_on_gpu, model.mechanisms["scan"].parameters()))
    edited = model.counterfactual(data[:2], {"dose": 0})["scan"]
    assert model.sample(2)["scan"].shape == edited.shape == (2, *shape)
    assert np.isfinite(model.log_prob(data[:2])["scan"]).all()
    assert np.isfinite(model.counterfactual(data[:2][["scan"]], {"site": "east"})["dose"]).all()
    assert len(ew.check(model, data).findings)
    assert trained_on == {gpu}
    model.save(tmp_path / "model")
    for device in (gpu, torch.device("cpu")):
        loaded = ew.load(tmp_path / "model", device=device)
        assert next(loaded.mechanisms["scan"].parameters()).device == device
        np.testing.assert_array_equal(loaded.counterfactual(data[:2], {"dose": 0})["scan"], edited)


def test_a_direct_edit_runs_on_the_device(gpu):
    data = rows_of("image", (8, 8))
    mechanism = ew.SCM("dose -> scan").fit(data, steps=6, device=gpu).mechanisms["scan"]
    old, new = ({"dose": torch.full((2,), dose).double()} for dose in (0, 1))
    assert mechanism.edit_directly(torch.tensor(data["scan"][:2]).float(), old, new).is_cpu


def test_a_scalar_reads_its_image_parent_on_the_device(gpu, trained_on, tmp_path):
    data = rows_of("image", (8, 8))
    graph = "dose -> scan; scan -> reading, site"
    ew.SCM(graph, {"scan": ConditionalVAE(2)}).fit(data, steps=3, device=gpu).save(tmp_path / "m")
    model = ew.load(tmp_path / "m", device=gpu)
    assert trained_on == {gpu} and any(map(is_on_gpu, model.mechanisms["reading"].parameters()))
    assert np.isfinite(model.counterfactual(data[:2], {"dose": 0})["reading"]).all()
    assert np.isfinite(model.sample(2)["reading"]).all()
    assert np.isfinite(model.log_prob(data[:2])).all(axis=None)
    assert len(ew.check(model, data).findings)


def test_hidden_variables_are_found_and_encoded_on_the_device(gpu, trained_on, tmp_path):
    chain = chain_problem()
    experiments = {"intervened": chain.intervened, "values": chain.values}
    ew.discover_latent(chain.x, **experiments, mixing="neural", device=gpu).save(tmp_path / "m")
    hidden = ew.load(tmp_path / "m", device=gpu)
    assert trained_on == {gpu} and hidden.model._state.device == gpu
    assert np.isfinite(hidden.encode(chain.x[:2])).all(axis=None)


def test_each_part_of_the_image_mechanism_answers_on_the_device(gpu):
    scans = Scans(40, (24, 24)).render()
    model = ew.SCM("age -> image", {"image": FlowMatching(2, True, width=4)}).fit(
        scans, steps=20, device=gpu
    )
    image, forms = model.mechanisms["image"], []
    image.strengths.zero_()
    for switch in [image.strengths, image.is_distilled, image.effects.deformation.is_used]:
        forms.append(image.form)
        switch.copy_(switch.logical_not())
        assert model.counterfactual(scans[:2], {"age": 50})["image"].shape == (2, 24, 24)
    assert forms[0] == "deformation" and len({*forms, image.form}) == 4
