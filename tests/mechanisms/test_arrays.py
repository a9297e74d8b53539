import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import bar_images, bars
from scipy import stats

import elsewise as ew
from elsewise.data.kinds import Image, Real, Vector
from elsewise.mechanisms import CouplingFlow, FlowMatching, Rows
from elsewise.networks.conditional import EMBEDDING_SIZE, UNet
from elsewise.randomness import as_global, torch_generator
from elsewise.simulate.image_scores import image_error


def test_image_counterfactuals_approach_the_true_ones(bars_model):
    seen, column = bars(60, seed=1)
    height = np.roll(seen["height"], 1)
    truth = bar_images(height, seen["brightness"] + 15 * (height - seen["height"]), column)
    answer = bars_model.counterfactual(seen, {"height": height})["image"]
    assert answer.dtype == np.uint8
    assert image_error(answer, truth) < 0.35 * image_error(seen["image"], truth)


def test_the_editor_answers_and_agrees_with_the_flow():
    data, column = bars(400)
    is_split = np.arange(400) % 2 == 0
    gap = np.arange(8)[:, None] == np.floor(data["height"] / 2)[:, None, None]
    images = np.where(is_split[:, None, None] & gap, 0, data["image"])
    data = ew.Dataset(pd.DataFrame({"split": is_split}), arrays={"image": images})
    model = ew.SCM("split -> image", {"image": FlowMatching(4, True, width=16)}).fit(
        data, steps=900
    )
    mechanism, image = model.mechanisms["image"], torch.tensor(images[:60]).float()
    old, new = ({"split": torch.tensor(1.0 * own[:60])} for own in (is_split, ~is_split))
    with torch.no_grad():
        edited = mechanism.edit_directly(image, old, new)
        np.testing.assert_allclose(mechanism.edit_directly(image, old, old), image, atol=1e-3)
        assert mechanism.form.endswith("editor")
        mechanism.is_distilled.zero_()
        flowed = mechanism.edit_directly(image, old, new)
    assert 0 < (edited - flowed).norm() < 0.5 * (image - flowed).norm()


def test_every_route_gives_the_same_counterfactual(bars_model):
    mechanism, seen = bars_model.mechanisms["image"], bars(6, seed=1)[0]
    answer = bars_model.counterfactual(seen, {"height": 3})
    parents = {name: torch.tensor(answer[name]) for name in mechanism.parent_kinds}
    with torch.no_grad():
        generated = mechanism.generate(torch.tensor(bars_model.abduct(seen)["image"]), parents)
    np.testing.assert_allclose(generated, answer["image"], atol=0.501)
    assert f"by FlowMatching ({mechanism.form})" in repr(bars_model)


def test_the_summary_says_how_much_of_an_edit_is_achieved(bars_model):
    image = bars_model.summary().loc["image"]
    assert image["edit_achieved"] == pytest.approx({"height": 1, "brightness": 1}, abs=0.2)
    # A bar covers a quarter of the columns at random, so its parents explain little.
    assert 0 < image["held_out_fit"] < 0.3
    assert bars_model.summary().loc["brightness", "form"] == "line"
    assert not bars_model.counterfactual(bars(3)[0], {"height": 4}).diagnostics


def test_a_flow_whose_gate_runs_away_stays_within_the_kind(bars_model):
    mechanism = copy.deepcopy(bars_model.mechanisms["image"])
    with torch.no_grad():
        mechanism.flow.network.head.weight *= 300
        old, new = (mechanism._condition(torch.full((4, 2), value)) for value in (-1.0, 1.0))
        image = mechanism.scaling(torch.tensor(bars(4)[0]["image"]))
        assert (
            mechanism.flow.edit(image, old, new, torch.ones(4)).abs().max() < 10 * image.abs().max()
        )


def test_a_network_that_overflows_fails_the_query_and_not_the_fit(monkeypatch):
    monkeypatch.setattr(FlowMatching, "_edit", lambda _, scaled, *features: scaled + torch.inf)
    model = ew.SCM("height -> image").fit(data := bars(100)[0], steps=3)
    with pytest.raises(ew.InputError, match="overflowed"):
        model.counterfactual(data[:2], {"height": 3})


class TinyNetwork(torch.nn.Module):
    def __init__(self, inputs, outputs, sides, embedding_size):
        super().__init__()
        self.shift = torch.nn.Linear(embedding_size, 8)
        self.first = torch.nn.Conv2d(inputs, 8, 3, padding=1)
        self.rest = torch.nn.Sequential(
            torch.nn.BatchNorm2d(8), torch.nn.Dropout(0.1), torch.nn.Conv2d(8, outputs, 1)
        )

    def forward(self, x, embedding):
        return self.rest((self.first(x) + self.shift(embedding)[..., None, None]).relu())


def tiny_encoder(channels, sides, outputs):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(sides[0] * sides[1], outputs))


def test_a_users_network_and_encoder_are_trained_repeatably_and_handed_back(tmp_path, monkeypatch):
    monkeypatch.setattr("elsewise.mechanisms.image.flow_matching.best_strength", lambda *_: 1.5)
    chosen, data = (
        {"image": FlowMatching(distil=True, network=TinyNetwork, encoder=tiny_encoder)},
        bars(100)[0],
    )
    first, second = (ew.SCM("height -> image", chosen).fit(data, steps=40) for _ in range(2))
    assert first.mechanisms["image"].flow.network.rest[0].num_batches_tracked > 0
    torch.testing.assert_close(
        *(model.mechanisms["image"].flow.state_dict() for model in (first, second)), rtol=0, atol=0
    )
    first.save(tmp_path / "model")
    answers = [
        model.counterfactual(data[:3][["image"]], {"height": 3})["image"]
        for model in (first, second, ew.load(tmp_path / "model", chosen))
    ]
    assert np.array_equal(answers[0], answers[1]) and np.array_equal(answers[0], answers[2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": torch.nn.Identity()}, "function or class"),
        ({"network": TinyNetwork, "width": 8}, "either it or network"),
        ({"network": lambda inputs, _, *rest: TinyNetwork(inputs, 1, *rest)}, "It must give"),
        ({"encoder": lambda *_: "resnet"}, "must make a torch.nn.Module"),
        ({"width": 10**6}, "at most"),
    ],
)
def test_a_network_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ew.InputError, match=message):
        ew.SCM("height -> image", {"image": FlowMatching(**settings)}).fit(bars(50)[0])


def test_an_image_whose_parents_stay_is_untouched(bars_model):
    seen = bars(4, seed=1)[0]
    height = seen["height"] + [0, 0, 0.001, 1]
    moved = np.abs(
        bars_model.counterfactual(seen, {"height": height})["image"] - 1.0 * seen["image"]
    ).mean((1, 2))
    assert moved[0] == moved[1] == 0 and moved[2] < 0.3 < moved[3]


def test_an_image_can_be_a_parent():
    data, column = bars(600)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"reading": column + rng.normal(size=600) / 3})
    model = ew.SCM("image -> reading", {"image": ew.mechanisms.ConditionalVAE(4)})
    model.fit(ew.Dataset(frame, arrays={"image": data["image"]}))
    seen = ew.Dataset(frame[:40], arrays={"image": data["image"][:40]})
    change = (
        model.counterfactual(seen, {"image": data["image"][40:80]})["reading"] - seen["reading"]
    )
    assert np.abs(change - (column[40:80] - column[:40])).mean() < 0.35


def test_a_linear_gaussian_vector_has_its_closed_form():
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=800), np.array([1.0, -2.0, 0.0])
    noise = rng.normal(size=(800, 3)) / 2
    data = ew.Dataset(pd.DataFrame({"x": x}), arrays={"v": np.outer(x, slopes) + noise})
    model = ew.SCM("x -> v").fit(data)
    change = model.counterfactual(data[:50], {"x": lambda x: x + 1})["v"] - data["v"][:50]
    assert np.abs(change - slopes).mean() < 0.08
    with pytest.warns(UserWarning, match="'v' is an estimate"):
        log_prob = model.log_prob(data[:50])["v"]
    assert np.abs(log_prob - stats.norm.logpdf(noise[:50], scale=0.5).sum(1)).mean() < 0.3


@pytest.mark.parametrize(
    "kind", [Image(low=0, high=255, shape=(2, 3), dtype="uint8"), Vector(shape=(4,))]
)
@pytest.mark.parametrize("conditional_couplings", [False, True])
def test_the_coupling_flow_has_the_exact_likelihood(kind, conditional_couplings):
    flow = CouplingFlow(conditional_couplings)
    with as_global(torch_generator(0)):
        flow.build("y", kind, {"x": Real()})
        for parameter in flow.parameters():
            parameter.data += torch.randn_like(parameter) / 20
        value, parents = 5 + 20 * torch.rand(1, *kind.shape), {"x": torch.ones(1).double()}
    jacobian = torch.autograd.functional.jacobian(lambda value: flow.abduct(value, parents), value)
    noise = flow.abduct(value, parents).detach()
    expected = (
        stats.norm.logpdf(noise).sum() + jacobian.reshape(flow.size, flow.size).slogdet()[1].item()
    )
    assert flow.log_prob(value, parents).item() == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(flow.generate(noise, parents).float(), value, atol=0.01, rtol=0)
    first, second = (
        flow.couplings[0](value.view(1, *flow.shape), torch.full((1, 1), x))[0] for x in (0.0, 1.0)
    )
    assert torch.equal(first, second) != conditional_couplings


def test_the_coupling_flow_whitens_correlated_parents():
    data, flow = bars(300)[0], CouplingFlow()
    columns = {name: data[name] for name in ("height", "brightness")}
    rows = Rows(data["image"], columns, np.arange(300))
    flow.build("image", data.kind("image"), dict.fromkeys(columns, Real()))
    flow.start(rows, rows, np.inf)
    np.testing.assert_allclose(flow._context(rows.parents, 300).T.cov(), np.eye(2), atol=0.01)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 7, 13), (3, 33, 50), (4, 256, 256), (2, 5, 26, 9)]
)
def test_the_network_takes_any_image_size(shape):
    output = UNet(shape[1:], shape[0], 2 * shape[0])(
        torch.zeros(1, *shape), torch.zeros(1, EMBEDDING_SIZE)
    )
    assert output.shape == (1, 2 * shape[0], *shape[1:])
