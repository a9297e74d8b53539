"""What the parents do to every image, against generators that know the true counterfactual."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

import elsewise as ew
from elsewise.networks.grids import enlarged, patches_to_pixels, resampled, warped, white_noise
from elsewise.networks.registration import inverted, registered
from elsewise.simulate.image_scores import image_error
from problems.scans import GRAPH, Scans

ROWS, COLUMNS = np.indices((12, 12)) - 5.5


def fitted(cause, images, steps):
    data = ew.Dataset(pd.DataFrame({"cause": cause}), arrays={"image": images})
    narrow = ew.mechanisms.FlowMatching(2, width=4, batch_size=8)
    return ew.SCM("cause -> image", {"image": narrow}).fit(data, steps=steps), data


@pytest.mark.parametrize(("shape", "limit"), [((48, 48), 0.5), ((24, 24, 24), 0.8)])
def test_ageing_reaches_each_scan_through_its_own_anatomy(shape, limit):
    train, people = Scans(150, shape).render(), Scans(64, shape, seed=1)
    model = ew.SCM(GRAPH, {"image": ew.mechanisms.FlowMatching(2, width=4)}).fit(train, steps=4)
    seen, older = people.render()[:8], 100 - people.ages()
    answer = model.counterfactual(seen, {"age": older[:8]})["image"]
    truth = people.render(older[:8])["image"]
    assert model.summary().loc["image", "form"] == "deformation"
    assert image_error(answer, truth) < limit * image_error(seen["image"], truth)
    nudged = model.counterfactual(seen, {"age": lambda age: age + 0.001})["image"]
    np.testing.assert_array_equal(nudged, seen["image"])
    assert model.sample(1)["image"].shape == (1, *shape)


def test_a_volume_can_be_checked_and_tells_its_parents():
    rng = np.random.default_rng(0)
    level = rng.uniform(50, 200, 300)
    volumes = (level[:, None, None, None] + rng.normal(0, 5, (300, 4, 5, 6))).astype(np.uint8)
    data = ew.Dataset(
        pd.DataFrame({"level": level}), arrays={"scan": volumes}, kinds={"scan": "volume"}
    )
    model = ew.SCM("level -> scan", {"scan": ew.mechanisms.FlowMatching(2, width=4)})
    model.fit(data[:200], steps=400)
    findings = ew.check(model, data[200:]).findings.set_index("subject")
    assert findings.loc["level on scan", "verdict"] == "passed"
    inferred = model.counterfactual(data[200:][["scan"]], {})["level"]
    assert np.corrcoef(inferred, level[200:])[0, 1] > 0.9


def spokes(angle):
    across = np.multiply.outer(np.cos(angle), ROWS) + np.multiply.outer(np.sin(angle), COLUMNS)
    return 200 * np.exp(-(across**2) / 2)


def test_an_image_that_its_parents_fix_turns_without_a_ghost():
    angle = np.linspace(0, 3, 200)
    model, data = fitted(angle, spokes(angle), steps=500)
    assert model.mechanisms["image"].effects.is_determined
    turned = model.counterfactual(data[:90], {"cause": angle[:90] + 1.5})["image"]
    assert image_error(turned, spokes(angle[:90] + 1.5)) < 0.05 * image_error(
        data["image"][:90], turned
    )


def test_a_cases_own_noise_is_kept_however_much_the_parents_explain():
    rng = np.random.default_rng(0)
    angle, noise = rng.uniform(0, 3, 400), rng.normal(0, 8, (400, 12, 12))
    model, data = fitted(angle, spokes(angle) + noise, steps=1500)
    assert not model.mechanisms["image"].effects.is_determined
    turned = model.counterfactual(data, {"cause": 3 - angle})["image"]
    assert np.corrcoef((turned - spokes(3 - angle)).ravel(), noise.ravel())[0, 1] > 0.8


@pytest.mark.parametrize("is_light", [True, False], ids=["light", "haze"])
def test_a_gain_is_used_for_an_effect_that_multiplies_and_not_for_one_that_adds(is_light):
    rng = np.random.default_rng(0)
    cause, albedo = rng.uniform(-1, 1, 600), rng.uniform(20, 100, (600, 12, 12))

    def images(cause):
        field = np.multiply.outer(cause, 0.3 + COLUMNS / 12)
        return albedo * np.exp(field) if is_light else albedo + 60 + 40 * field

    model, data = fitted(cause, images(cause), steps=900)
    assert ("gain" in model.summary().loc["image", "form"]) == is_light
    answer = model.counterfactual(data, {"cause": -cause})["image"]
    assert image_error(answer, images(-cause)) < 0.2 * image_error(data["image"], images(-cause))


def test_a_parent_that_does_nothing_is_warned_of():
    rng = np.random.default_rng(0)
    model, data = fitted(rng.normal(size=300), rng.uniform(size=(300, 12, 12)), steps=30)
    with pytest.warns(ew.diagnostics.WeakEditWarning, match="no visible effect"):
        model.counterfactual(data[:2], {"cause": 0})


@pytest.mark.parametrize("sides", [(40, 52), (21, 24, 27)])
def test_registration_recovers_a_known_warp(sides):
    rng = np.random.default_rng(0)
    template = torch.tensor(ndimage.gaussian_filter(rng.normal(size=sides), 2)).float()[None, None]
    coarse = torch.tensor(rng.normal(0, 0.04, (3, len(sides), *[2] * len(sides)))).float()
    truth = enlarged(coarse, sides)
    sources = np.indices(sides) + (inverted(truth).movedim(1, -1).numpy() * sides / 2).transpose(
        0, -1, *range(1, len(sides) + 1)
    )
    moved = [ndimage.map_coordinates(template[0, 0], at, mode="nearest") for at in sources]
    found = enlarged(registered(torch.tensor(np.stack(moved))[:, None], template), sides)
    assert (found - truth).abs().mean() < 0.3 * truth.abs().mean()


def test_grid_operations_agree_with_scipy_and_with_indexing():
    volume = np.random.default_rng(0).normal(size=(4, 5, 6))
    one_voxel = torch.zeros(1, 3, 4, 5, 6, dtype=torch.float64)
    one_voxel[:, 1] = 2 / 5 * 0.25
    expected = ndimage.shift(volume, (0, -0.25, 0), order=1, mode="nearest")
    np.testing.assert_allclose(warped(torch.tensor(volume)[None, None], one_voxel)[0, 0], expected)
    patches = torch.arange(16.0).view(1, 8, 2, 1, 1)
    assert patches_to_pixels(patches, 2)[0, 0, 3, 1, 0] == patches[0, 0b110, 1, 0, 0]
    ramp = (torch.arange(50.0) + 0.5).expand(1, 1, 3, 50) / 50
    centres = (np.arange(7) + 0.5) / 7
    np.testing.assert_allclose(resampled(ramp, (3, 7))[0, 0, 0], centres, atol=1e-3)


def test_white_noise_takes_the_grain_and_leaves_an_edge():
    grain = torch.tensor(np.random.default_rng(0).normal(size=(1, 1, 40, 40)))
    noise = white_noise(grain + 100 * (torch.arange(40) > 19))
    assert noise.abs().max() < 5
    assert np.corrcoef(noise.flatten(), grain.flatten())[0, 1] > 0.8


def test_a_mean_that_moves_is_chosen_for_a_thing_that_its_parents_place():
    rng = np.random.default_rng(0)
    rows, columns = np.indices((24, 24))
    place, grain = rng.uniform(4, 19, (2, 300, 1, 1)), rng.normal(0, 10, (300, 24, 24))
    disc = 100.0 * (np.hypot(rows - place[0], columns - place[1]) < 3)
    frame = pd.DataFrame(place[..., 0, 0].T, columns=["down", "right"])
    model = ew.SCM(
        "down, right -> image",
        {"image": ew.mechanisms.FlowMatching(2, False, width=4, batch_size=4)},
    )
    image = (
        model.fit(ew.Dataset(frame, arrays={"image": disc + grain}), steps=1500)
        .summary()
        .loc["image"]
    )
    assert image["form"].startswith("moving mean")
    assert image["held_out_fit"] > 0.85 * disc.var(0).mean() / (disc + grain).var(0).mean()
