"""Masks, tiles, padding, angles, and the columns that a result keeps."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

import elsewise as ew
from elsewise.mechanisms import LinearGaussian

RADIUS = np.hypot(*np.indices((32, 32)) - 15.5)


class Rolled(ew.mechanisms.Mechanism):
    kinds = ("image", "volume")

    def generate(self, noise, parents):
        return torch.stack(
            [one.roll(int(x), 0) for one, x in zip(noise, parents["x"], strict=True)]
        )

    def abduct(self, value, parents):
        return self.generate(value, {"x": -parents["x"]})


def with_mask(x, images, masks):
    kinds = {"x": "real", "image": "image" if masks.ndim == 3 else "volume", "m": ew.Mask("image")}
    return ew.Dataset(pd.DataFrame({"x": x}), arrays={"image": images, "m": masks}, kinds=kinds)


def fitted(data, mechanism):
    return ew.SCM("x -> image", {"x": LinearGaussian(), "image": mechanism}).fit(data)


@pytest.mark.parametrize("sides", [(24, 20), (24, 10, 10)])
def test_a_mask_follows_a_move_of_more_than_its_size(sides):
    rng, masks = np.random.default_rng(0), np.zeros((12, *sides), np.int16)
    masks[:, 2:6, 3:8], masks[:, 6:7, 3:8] = 5, -2
    data = with_mask(np.arange(12.0), rng.random(masks.shape) + masks, masks)
    moved = fitted(data, Rolled()).counterfactual(data[:2], {"x": [11, 1]}, draws=1)
    np.testing.assert_array_equal(moved["m"], [np.roll(masks[0], 11, 0), masks[1]], strict=True)


def test_a_mask_follows_growth_that_is_painted_on():
    rng, radius = np.random.default_rng(0), np.hypot(*np.indices((32, 32)) - 15.5)
    x = np.r_[7, 9, rng.uniform(7, 9, 60)]
    images = np.tanh((x[:, None, None] - radius) / 3) + rng.normal(0, 0.01, (62, 32, 32))
    data = with_mask(x, images, radius < x[:, None, None])
    grown = fitted(data, LinearGaussian()).counterfactual(data[:1], {"x": 9})["m"][0]
    truth = data["m"][1]
    assert 2 * (grown & truth).sum() / (grown.sum() + truth.sum()) > 0.92  # Unmoved, it is 0.76.


class Repainted(Rolled):
    """It paints the disc anew, and sends all else, a dye too, to another place."""

    def disc(self, parents):
        return ((parents["x"][:, None, None] - torch.tensor(RADIUS)) / 2).tanh().float()

    def generate(self, noise, parents):
        return self.disc(parents) + super().generate(noise, {"x": 4 * parents["x"]})

    def abduct(self, value, parents):
        return super().generate(value - self.disc(parents), {"x": -4 * parents["x"]})


def test_a_mask_stays_with_its_object_where_the_dye_does_not():
    x = np.arange(12.0) % 3 + 7
    data = with_mask(x, np.tanh((x[:, None, None] - RADIUS) / 2), x[:, None, None] > RADIUS)
    grown, truth = (
        fitted(data, Repainted()).counterfactual(data[:1], {"x": 9})["m"][0],
        data["m"][2],
    )
    assert 2 * (grown & truth).sum() / (grown.sum() + truth.sum()) > 0.92


def test_joined_rows_keep_their_labels_numbers_and_their_own_scanner():
    data = ew.Dataset(pd.DataFrame({"y": [0, 0, 1, 1]}), arrays={"image": np.zeros((4, 8, 8))})
    assert ew.concat([data[2:], data[2:]]).to_torch()[0]["y"] == 1
    scans = [
        ew.Dataset(
            arrays={"image": data["image"]},
            kinds={"image": replace(data.kind("image"), modality=own)},
        )
        for own in ("CT", "MR")
    ]
    with pytest.raises(ew.InputError, match="another modality"):
        ew.concat(scans)


@pytest.fixture(scope="module")
def patches():
    """x adds from 13 grey levels at a patch's left edge to 27 at its right."""
    noise = np.random.default_rng(0).normal(size=(100, 8, 8)).repeat(2, 0)
    tissue, x = ndimage.gaussian_filter(noise, (0, 1, 1)), np.arange(200) % 2
    images = (100 + 40 * tissue).astype(np.int16) + np.outer(x, np.arange(13, 28, 2))[:, None]
    data = with_mask(x, images.astype(np.int16), tissue > 0)
    return data, fitted(data, LinearGaussian())


def test_a_field_is_edited_without_seams_and_keeps_its_mask(patches):
    data, model = patches
    rng = np.random.default_rng(1)
    field = ndimage.gaussian_filter(rng.normal(size=(2, 37, 50)), (0, 1, 1))
    fields = with_mask([0, 1], (100 + 40 * field).astype(np.int16), field > 0)
    result = model.counterfactual(fields, {"x": 1}, tile=True)
    change = result["image"] - fields["image"]
    assert not change[1].any() and abs(change[0, :, 6:-6] - 20).max() <= 1
    assert abs(np.diff(change[0])).max() <= 2  # Tiles side by side would jump by 14.
    assert (result["m"] == fields["m"]).mean() > 0.99
    alone, tiled = (model.counterfactual(data[:3], {"x": 1}, tile=tile) for tile in (False, True))
    np.testing.assert_array_equal(tiled["image"], alone["image"])
    with pytest.raises(ew.InputError, match="must be numbers of shape.*tile="):
        model.counterfactual(fields, {"x": 1})
    with pytest.raises(ew.InputError, match="needs all its parents given"):
        model.counterfactual(fields[["image"]], {"x": 1}, tile=True)


@pytest.mark.parametrize("tile", [False, True])
def test_padding_is_not_edited(patches, tile):
    data, model = patches
    images = data["image"][:1].copy()
    images[:, :2] = 0
    kinds = {"image": replace(data.kind("image"), padding=0)}
    padded = ew.Dataset(data[:1].to_frame(), arrays={"image": images}, kinds=kinds)
    change = model.counterfactual(padded, {"x": 1}, tile=tile)["image"][0] - images[0]
    assert not change[:2].any() and change[2:].min() == 13


def test_a_mask_is_no_variable(patches):
    data, model = patches
    with pytest.raises(ew.InputError, match="'m' is a mask"):
        ew.SCM("x -> m").fit(data)
    with pytest.raises(ew.InputError, match="no edit for its masks"):
        model.counterfactual(data[:1], {"image": data["image"][1]})
    with pytest.raises(ew.InputError, match="one label a pixel"):
        with_mask(data["x"], data["image"], data["m"][:, :4])


def test_results_join_their_cases_and_feed_a_loader(patches):
    data, model = patches
    frame = data.to_frame().assign(id=[f"p{row}" for row in range(200)], ill=["no", "yes"] * 100)
    arrays = {name: data[name] for name in ("image", "m")}
    cases = ew.Dataset(frame, arrays=arrays, kinds={"m": ew.Mask("image")})[4:6]
    with pytest.warns(ew.diagnostics.UncertaintyWarning):
        both = ew.concat([cases, model.counterfactual(cases, {"x": 1}, draws=2)])
    assert both.index.tolist() == [4, 5, 4, 4, 5, 5]
    assert both.intervened["x"].tolist() == [False] * 2 + [True] * 4
    (batch,) = torch.utils.data.DataLoader(both.to_torch(), batch_size=6)
    assert batch["ill"].tolist() == [0, 1, 0, 0, 1, 1] and both["id"][2] == "p4"
    assert batch["image"].shape == (6, 1, 8, 8) and batch["m"].dtype == torch.int64
    np.testing.assert_array_equal(batch["image"][:, 0], both["image"])
    with pytest.raises(ew.InputError, match="Only some of the data sets have 'id', 'ill'"):
        ew.concat([cases, data])


def test_an_angle_goes_round(tmp_path):
    rng = np.random.default_rng(0)
    turn = 22.5 * rng.integers(16, size=400)
    frame = pd.DataFrame({"turn": turn, "y": np.sin(np.radians(turn)) + rng.normal(0, 0.05, 400)})
    ew.SCM("turn -> y").fit(ew.Dataset(frame, kinds={"turn": ew.Angle()})).save(tmp_path / "m")
    model, last = ew.load(tmp_path / "m"), frame[turn == 337.5]
    for step in (22.5, 12.5, 45 + 720):
        with warnings.catch_warnings(action="error"):
            turned = model.counterfactual(last, {"turn": lambda turn, step=step: turn + step})
        assert set(turned["turn"]) == {(337.5 + step) % 360}
        change = np.diff(np.sin(np.radians([337.5, 337.5 + step])))
        assert abs(turned["y"] - last["y"] - change).mean() < 0.03
    with pytest.raises(ew.InputError, match="all round the circle"):
        ew.SCM("y -> turn").fit(ew.Dataset(frame, kinds={"turn": ew.Angle()}))


def test_an_arc_across_north_is_one_cluster():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    frame = pd.DataFrame({"x": x, "wind": (10 * x + rng.normal(0, 3, 500)) % 360})
    model = ew.SCM("x -> wind").fit(ew.Dataset(frame, kinds={"wind": "angle"}))
    case = pd.DataFrame({"x": [-0.5], "wind": [355.0]})
    assert model.counterfactual(case, {"x": 0.5})["wind"] == pytest.approx([5], abs=0.7)
    with pytest.warns(ew.diagnostics.OutOfRangeWarning):
        model.counterfactual(case, {"wind": 180})
