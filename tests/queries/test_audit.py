import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import elsewise as ew
from elsewise.mechanisms import LinearGaussian


def scans(count, seed, grain=1.0):
    """Scanner B adds 1, and its noise is `grain` times as strong."""
    rng = np.random.default_rng(seed)
    is_b = (np.arange(count) % 2 == 1)[:, None, None]
    noise = rng.normal(size=(count, 8, 8)) * np.where(is_b, grain, 1)
    frame = pd.DataFrame({"scanner": ["A", "B"] * (count // 2), "sex": rng.choice([*"fm"], count)})
    return ew.Dataset(frame, arrays={"image": rng.normal(size=(count, 1, 1)) + is_b + noise})


def fitted(data):
    return ew.SCM("scanner -> image", {"image": LinearGaussian()}).fit(data)


def brightness(images):
    return images.mean((1, 2))


@pytest.fixture(scope="module")
def model():
    return fitted(scans(2000, 0))


@pytest.fixture(scope="module")
def cases():
    return scans(200, 1)[::2]


def test_intervals_hold_the_fits_error_at_their_level(cases):
    tables = pd.concat(
        ew.audit(fitted(scans(100, seed)), cases, brightness, {"scanner": "B"}).table
        for seed in range(40)
    )
    assert ((tables["low"] < 1) & (tables["high"] > 1)).sum() >= 32
    assert (tables["high"] - tables["low"]).mean() / 3.29 == pytest.approx(0.2, rel=0.2)


def test_what_the_edit_misses_is_in_the_interval(cases, tmp_path):
    """A shift of the mean cannot add grain, and goes there and back without error."""
    fitted(scans(2000, 0, grain=1.5)).save(tmp_path / "model")
    model = ew.load(tmp_path / "model")
    with warnings.catch_warnings(action="error"):
        found = ew.audit(model, cases, lambda images: images.std((1, 2)), {"scanner": "B"})
    row = found.table.loc["score"]
    assert abs(row["estimate"]) < 0.02 and 0.5 < row["high"] < 1 and abs(row["edit_error"]) < 1e-9


@pytest.mark.parametrize("question", ["audit", "effect"])
def test_each_distinct_image_is_scored_once(model, cases, question):
    seen = []

    def counted(images):
        seen.extend(image.tobytes() for image in images)
        return brightness(images)

    if question == "audit":
        ew.audit(model, cases, counted, {"scanner": "B"})
    else:
        ew.effect(model, cases, "image", {"scanner": "B"}, event=counted)
    assert len(set(seen)) == len(seen) <= 4 * len(cases)


def test_labels_probabilities_and_modules_flip_alike(model, cases):
    before = brightness(cases["image"])
    after = brightness(model.counterfactual(cases, {"scanner": "B"})["image"])
    flips = (before > 0) != (after > 0)
    line = torch.nn.Linear(64, 2, bias=False)
    line.weight.data = torch.tensor([[0.0], [1 / 64]]).repeat(1, 64)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), line)
    for classifier, outputs in [
        (brightness, ["score"]),
        (lambda images: np.where(brightness(images) > 0, "ill", "well"), ["ill", "well"]),
        (lambda images: {"ill": 1 / (1 + np.exp(-brightness(images)))}, ["ill"]),
        (module, [0, 1]),
    ]:
        found = ew.audit(model, cases, classifier, {"scanner": "B"}, by="sex")
        assert found.table.loc["f"].index.tolist() == outputs
        assert np.allclose(found.table.loc["f", "flipped"], flips[cases["sex"] == "f"].mean())
        assert found.cases["flipped"].sum() == flips.sum()
    assert module.training
    assert found.table.loc[("m", 1), "estimate"] == pytest.approx((after - before).mean(), 1e-4)


def test_the_cases_that_moved_most_come_first(model, cases):
    found = ew.audit(model, cases, lambda images: np.exp(brightness(images)), {"scanner": "B"})
    brightest = brightness(cases["image"]).argmax()
    assert found.cases.index[0] == cases.index[brightest] and found.table["flipped"].isna().all()
    np.testing.assert_array_equal(found.pictures[0][0], cases["image"][brightest])


def test_a_change_that_passes_through_a_mediator():
    rng = np.random.default_rng(0)
    age = rng.normal(size=500)
    size = 2 * age + rng.normal(size=500)
    images = size[:, None, None] + rng.normal(size=(500, 4, 4))
    data = ew.Dataset(pd.DataFrame({"age": age, "size": size}), arrays={"image": images})
    model = ew.SCM("age -> size -> image", {name: LinearGaussian() for name in data.names}).fit(
        data
    )
    row = ew.audit(model, data[:40], brightness, {"age": lambda age: age + 0.5}).table.iloc[0]
    assert 0.7 < row["low"] < 1 < row["high"] < 1.3


@pytest.mark.parametrize("wrong", [lambda images: images, lambda images: [0.5], "model.pt"])
def test_a_classifier_that_gives_no_answers_is_refused(model, cases, wrong):
    with pytest.raises(ew.InputError, match="classifier"):
        ew.audit(model, cases, wrong, {"scanner": "B"})


def test_the_command(run, model, cases):
    model.save("model")
    ew.write(cases, "cases")
    Path("mine.py").write_text("def score(images):\n    return images.mean((1, 2))\n")
    ask = ["audit", "model", "cases", "--do", "scanner=B", "--classifier"]
    code, _, errors = run(*ask, "mine.py:score", "--by", "sex", "--out", "a.csv", "--out", "a.png")
    assert code == 0, errors
    expected = ew.audit(model, cases, brightness, {"scanner": "B"}, by="sex").table
    np.testing.assert_allclose(
        pd.read_csv("a.csv", index_col=["sex", "output"]), expected, atol=1e-9
    )
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    code, _, errors = run(*ask, "mine.py:scor")
    assert code == 2 and "'score'" in errors
