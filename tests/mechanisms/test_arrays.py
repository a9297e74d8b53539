import numpy as np
import pandas as pd
import pytest
import torch
from helpers import bar_images, bars
from scipy import stats

import elsewise as ew
from elsewise.data.kinds import Image, Real, Vector
from elsewise.mechanisms import CouplingFlow
from elsewise.mechanisms.array.predictor import Predictor
from elsewise.mechanisms.base import Rows
from elsewise.networks.conditional import EMBEDDING_SIZE, UNet
from elsewise.networks.conditioning import ConditionalScaling
from elsewise.randomness import as_global, torch_generator
from elsewise.simulate.image_scores import image_error
from elsewise.training.budget import Budget
from elsewise.training.trainer import Trainer


def test_image_counterfactuals_approach_the_true_ones(bars_model):
    seen, column = bars(60, seed=1)
    height = np.roll(seen["height"], 1)
    truth = bar_images(height, seen["brightness"] + 15 * (height - seen["height"]), column)
    answer = bars_model.counterfactual(seen, {"height": height})["image"]
    assert answer.dtype == np.uint8
    assert image_error(answer, truth) < 0.35 * image_error(seen["image"], truth)


def test_the_editor_answers_and_agrees_with_the_flow(bars_model):
    mechanism, seen = bars_model.mechanisms["image"], bars(60, seed=1)[0]
    image = torch.tensor(seen["image"]).float()
    old = {name: torch.tensor(seen[name]) for name in mechanism.parent_kinds}
    new = {name: value.roll(1) for name, value in old.items()}
    with torch.no_grad():
        flowed = mechanism.generate(mechanism.abduct(image, old), new)
        carried = mechanism.carry(image, old, new)
        np.testing.assert_allclose(mechanism.carry(image, old, old), image, atol=1e-3)
    missed, moved = ((own - flowed).flatten(1).norm(dim=1).median() for own in (carried, image))
    assert mechanism.can_carry and missed < 0.4 * moved


def test_an_editor_that_has_not_learned_leaves_the_answers_to_the_flow():
    model = ew.SCM("height -> image").fit(bars(100)[0], steps=3)
    assert not model.mechanisms["image"].can_carry


def test_a_flow_that_overflows_fails_the_query_and_not_the_fit(monkeypatch):
    def overflowing(flow, noise, parents):
        return torch.full((len(noise), 8, 8), torch.inf)

    monkeypatch.setattr(ew.mechanisms.FlowMatching, "_decode", overflowing)
    model = ew.SCM("height -> image").fit(data := bars(100)[0], steps=3)
    with pytest.raises(ew.InputError, match="overflowed"):
        model.counterfactual(data[:2], {"height": 3})


def test_only_parents_that_show_in_the_image_are_readable():
    data = bars(300)[0]
    columns = {"height": data["height"], "mood": np.random.default_rng(5).normal(size=300)}
    rows = Rows(data["image"], columns, np.arange(300))
    with as_global(torch_generator(0)):
        predictor = Predictor(data.kind("image"), dict.fromkeys(columns, Real()))
        predictor.start(rows)
        Trainer().run(
            predictor, "predictor", [predictor.stage(200)], rows[:200], rows[200:250], Budget()
        )
    assert predictor.readable(rows[250:]) == ["height"]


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
def test_the_coupling_flow_has_the_exact_likelihood(kind):
    flow = CouplingFlow()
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


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 13), (3, 33, 50), (4, 256, 256)])
def test_the_network_takes_any_image_size(shape):
    output = UNet(shape, outputs=2)(torch.zeros(1, *shape), torch.zeros(1, EMBEDDING_SIZE))
    assert output.shape == (1, 2 * shape[0], *shape[1:])


def test_pose_and_brightness_that_parents_explain_come_out_exact():
    x = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (200, 3)))
    gain, right, lean = (1 + x[:, 0] / 2, 3 * x[:, 1], x[:, 2] / 3)
    rows, columns = torch.arange(24)[:, None] - 11.5, torch.arange(25) - 12
    across = columns - right[:, None, None] - lean[:, None, None] * rows
    images = (gain[:, None, None] * torch.exp(-(across**2) / 5 - rows**2 / 20) - 1e-3).clamp(min=0)
    scaling = ConditionalScaling(Image(shape=(24, 25)), 3)
    scaling.start(images, x)
    np.testing.assert_allclose(scaling.inverse(scaling(images, x), x), images, atol=1e-5)
    np.testing.assert_allclose(
        scaling.inverse(scaling(images, x), x.roll(1, 0)), images.roll(1, 0), atol=0.04
    )
