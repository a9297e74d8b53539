"""The judge of edits, on edits whose worth is known."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import bars

import elsewise as ew
from elsewise.data.kinds import Categorical
from elsewise.data.rows import Rows
from elsewise.mechanisms.image.judge import Judge
from elsewise.mechanisms.image.predictor import Predictor
from elsewise.mechanisms.image.swaps import Swap
from elsewise.networks.features import ParentFeatures
from elsewise.networks.grids import blurred
from elsewise.randomness import as_global, torch_generator
from elsewise.training.budget import Budget
from elsewise.training.trainer import Trainer

COUNT, SIDE = 400, 16
RNG = np.random.default_rng(0)
LYING, MOOD = RNG.integers(0, 2, COUNT), RNG.normal(size=COUNT)
BACKGROUND, CENTRE = RNG.normal(60, 3, (COUNT, SIDE, SIDE)), RNG.integers(5, 11, (2, COUNT, 1, 1))
DOWN, ACROSS = np.abs(np.indices((SIDE, SIDE))[:, None] - CENTRE)


def drawn(lying):
    bar = np.where(lying[:, None, None], (DOWN < 2) & (ACROSS < 5), (DOWN < 5) & (ACROSS < 2))
    return torch.tensor(BACKGROUND + 120 * bar).float()


@pytest.fixture(scope="module")
def verdict_on():
    data = ew.Dataset(
        pd.DataFrame({"lying": LYING, "mood": MOOD}), arrays={"image": drawn(LYING).numpy()}
    )
    rows = Rows(data["image"], {"lying": 1.0 * LYING, "mood": MOOD}, np.arange(COUNT))
    with as_global(torch_generator(0)), torch.no_grad():
        predictor = Predictor(data.kind("image"), {name: data.kind(name) for name in rows.parents})
        predictor.start(rows)
        Trainer().run(predictor, "", [predictor.stage(100)], rows[130:], rows[100:130], Budget())
        judge = Judge(predictor, rows[100:])
    return torch.no_grad()(lambda edit, name="lying": judge.verdict(rows[:100], name, edit))


def true_edit(images, old, new):
    return drawn(np.resize(new["lying"].numpy(), COUNT))[:100]


def other_cases(images, old, new):
    return drawn(np.resize(new["lying"].numpy(), COUNT))[100:200]


def ghost(images, old, new):
    difference = (drawn(np.ones(COUNT)) - drawn(np.zeros(COUNT))).mean(0)
    return images + (new["lying"] - old["lying"])[:, None, None].float() * difference


def test_the_true_edit_is_trusted_and_keeps_the_case(verdict_on):
    verdict = verdict_on(true_edit)
    assert verdict.doubt is None and verdict.achieved > 0.9
    assert verdict_on(other_cases).kept < 0.3 < 0.6 < verdict.kept


@pytest.mark.parametrize(
    "edit",
    [
        lambda images, *_: images,
        ghost,
        lambda *asked: (asked[0] + true_edit(*asked)) / 2,
        lambda *asked: blurred(true_edit(*asked)[:, None], 12)[:, 0],
    ],
    ids=["nothing", "ghost", "half", "blur"],
)
def test_what_only_resembles_an_edit_is_doubted(verdict_on, edit):
    assert "achieved" in verdict_on(edit).doubt


def test_a_parent_that_does_not_show_cannot_be_verified(verdict_on):
    assert "could not be verified" in verdict_on(lambda images, *_: images, "mood").doubt


def test_easy_labels_do_not_hide_a_pair_whose_edit_fails():
    old = torch.arange(120) % 3
    rows = Rows(np.zeros(120), {"label": old.double().numpy()}, np.arange(120))
    features = ParentFeatures({"label": Categorical(labels=("a", "b", "c"))})
    features.start(rows)
    swap = Swap(features, rows, "label")
    new = swap.parents["label"].long()
    before, right = torch.eye(3)[old], torch.eye(3)[new]
    assert swap.share(before, right, right - before) == pytest.approx(1)
    weak = before.lerp(right, torch.where(old + new == 2, 0.3, 1.0)[:, None])
    assert swap.share(before, weak, right - before) == pytest.approx(0.3, abs=0.01)


def test_a_query_warns_of_the_parents_that_it_changes(bars_model, monkeypatch):
    model, data = copy.deepcopy(bars_model), bars(100, seed=1)[0]
    mechanism = model.mechanisms["image"]
    monkeypatch.setattr(mechanism, "_edit", lambda scaled, old, new: scaled)
    rows = Rows(
        data["image"], {name: data[name] for name in mechanism.parent_kinds}, np.arange(100)
    )
    with torch.no_grad():
        mechanism.finish(rows, rows, Budget())
    with pytest.warns(ew.diagnostics.WeakEditWarning, match="achieved 0% of") as caught:
        model.counterfactual(data[:2], {"brightness": 150})
    assert [warning.message.variables for warning in caught] == [("brightness", "image")]
    findings = ew.check(model, data[:30]).findings.set_index("subject")
    assert findings.loc["brightness on image", "verdict"] == "flagged"


def test_rows_in_pairs_are_scored_against_each_other():
    rng = np.random.default_rng(0)
    is_bright = np.arange(340) % 2 == 1
    images = rng.normal(90, 10, (170, 8, 8)).repeat(2, 0) + 60 * is_bright[:, None, None]
    frame = pd.DataFrame({"subject": np.arange(340) // 2, "bright": is_bright})
    data = ew.Dataset(frame, arrays={"image": images + rng.normal(0, 2, images.shape)})
    model = ew.SCM("bright -> image", {"image": ew.mechanisms.FlowMatching(2, width=4)})
    image = model.fit(data, groups="subject", steps=400).summary().loc["image"]
    assert image["edit_achieved"]["bright"] > 0.9 and image["edit_kept"]["bright"] > 0.9
    # Two readings with noise of spread 2 differ by 2.26 on average.
    errors = image["error_on_pairs"]["bright"]
    assert errors["unchanged"] == pytest.approx(60, abs=0.5) and errors["edit"] < 3.5
    assert errors["mean difference"] == pytest.approx(2.26, abs=0.4) and errors["ratio image"] > 4
