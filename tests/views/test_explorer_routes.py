import io
import re

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import bars, linear, mixed_frame, png_bytes, png_pixels

import elsewise as ew
from elsewise.explorer.server import MAX_BYTES, make_app
from elsewise.explorer.session import Session

CASES = bars(5, seed=1)[0]


def client_for(model, data):
    data = data if isinstance(data, ew.Dataset) else ew.Dataset(data)
    return TestClient(make_app(Session(model, data, "model")), base_url="http://127.0.0.1")


def ask(client, case=0, draws=None, **do):
    return client.post("/api/counterfactual", json={"case": case, "do": do, "draws": draws})


@pytest.fixture(scope="module")
def client(bars_model):
    return client_for(bars_model, CASES)


def test_the_picture_is_the_models_counterfactual(client, bars_model):
    answer = ask(client, 2, height=6.0).json()
    expected = bars_model.counterfactual(CASES[2:3], {"height": 6.0})
    pictures = answer["arrays"]["image"]
    np.testing.assert_array_equal(png_pixels(pictures["factual"]), CASES["image"][2])
    np.testing.assert_array_equal(png_pixels(pictures["counterfactual"]), expected["image"][0])
    brightness = answer["variables"]["brightness"]["counterfactual"]
    assert brightness == pytest.approx(expected["brightness"][0])


def test_intervals_match_the_closed_form():
    model = ew.SCM("x -> m -> y", {"x": linear(), "m": linear(x=1), "y": linear(m=1)})
    y = ask(client_for(model, pd.DataFrame({"y": [3.0]})), draws=1000, x=0).json()["variables"]["y"]
    ends = [y["counterfactual_low"], y["counterfactual"], y["counterfactual_high"]]
    np.testing.assert_allclose(ends, 2 + np.array([-1.645, 0, 1.645]) * (2 / 3) ** 0.5, atol=0.2)


def test_a_cases_noise_is_recovered_once(mixed_model, monkeypatch):
    client = client_for(mixed_model, mixed_frame(3))
    assert ask(client, 1, age=40).status_code == 200
    for mechanism in mixed_model.mechanisms.values():
        monkeypatch.setattr(mechanism, "abduct", lambda *_: pytest.fail("recovered again"))
    assert ask(client, 1, age=60).json()["variables"]["score"]["change"] > 0


def test_a_value_outside_the_training_range_is_flagged(client):
    flags = [
        ask(client, height=height).json()["variables"]["height"]["outside"] for height in (4, 7.5)
    ]
    assert flags == [False, True]


def test_an_upload_has_its_variables_inferred(client):
    case = client.post("/api/uploads?name=bar.PNG", content=png_bytes(CASES["image"][0])).json()
    answer = ask(client, case["id"], brightness=150).json()
    assert set(answer["inferred"]) == {"height", "brightness"}
    assert answer["variables"]["height"]["factual"] == pytest.approx(CASES["height"][0], abs=0.5)


def test_an_upload_of_another_size_and_mode_says_what_was_changed(client):
    content = png_bytes(np.zeros((20, 30, 3), np.uint8))
    assert client.post("/api/uploads?name=a.png", content=content).json()["warnings"] == [
        "a.png was resized to 8×8.",
        "a.png was converted to grey.",
    ]


def test_exports_hold_the_answer(client):
    def export(ending):
        question = {"case": 0, "do": {"height": 6}}
        return io.BytesIO(client.post(f"/api/export/{ending}", json=question).content)

    height = pd.read_csv(export("csv"), index_col="variable").loc["height"]
    assert height["set"] and height["counterfactual"] == 6
    np.testing.assert_array_equal(np.load(export("npz"))["factual image"], CASES["image"][0])
    assert export("png").read(4) == b"\x89PNG"


@pytest.mark.parametrize(
    ("attempt", "status", "message"),
    [
        (lambda client: ask(client, heigth=3), 400, "Did you mean 'height'"),
        (lambda client: ask(client, height="tall"), 400, "height"),
        (lambda client: ask(client, image=1), 400, "image"),
        (lambda client: ask(client, 99), 400, "99"),
        (lambda client: ask(client, -1), 400, "-1"),
        (lambda client: ask(client, draws=1001), 400, "1,?000"),
        (lambda client: ask(client, draws=0), 400, "draws"),
        (lambda client: client.post("/api/counterfactual", json={}), 400, "case"),
        (lambda client: client.post("/api/uploads?name=a.png", content=b"text"), 400, "a.png"),
        (lambda client: client.post("/api/uploads?name=a.dcm", content=b"x"), 400, "PNG"),
        (lambda client: client.post("/api/uploads", content=bytes(MAX_BYTES + 1)), 413, "10 MB"),
        (lambda client: client.post("/api/uploads", content=iter([b"x"])), 411, "Length"),
        (lambda client: client.get("/", headers={"Host": "other.invalid"}), 400, "host"),
        (lambda client: client.get("/", headers={"Origin": "http://other.invalid"}), 403, "sites"),
        (lambda client: client.get("/explorer.js"), 404, "Not Found"),
        (lambda client: client.get("/docs"), 404, "Not Found"),
    ],
)
def test_bad_requests_are_refused(attempt, status, message, client):
    response = attempt(client)
    assert response.status_code == status and re.search(message, response.text)
