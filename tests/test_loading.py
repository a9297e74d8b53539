import json
import lzma
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import bars, chain_frame, linear, mixed_frame
from saved_examples import answers, blobs
from user_mechanisms import Slope

import elsewise as ew
from elsewise.io.model_file import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"


def test_labels_dtypes_and_answers_survive(mixed_model, tmp_path):
    mixed_model.save(tmp_path / "model")
    loaded, frame = ew.load(tmp_path / "model"), mixed_frame(30, seed=1)
    before, after = (
        model.counterfactual(frame, {"age": 60}, draws=2).to_frame()
        for model in (mixed_model, loaded)
    )
    pd.testing.assert_frame_equal(before, after, check_exact=True)
    assert isinstance(loaded, ew.SCM) and loaded.kinds == mixed_model.kinds


def test_an_image_model_survives(bars_model, tmp_path):
    bars_model.save(tmp_path / "model")
    before, after = (
        model.counterfactual(bars(3)[0], {"height": 4})["image"]
        for model in (bars_model, ew.load(tmp_path / "model"))
    )
    assert np.array_equal(before, after)


def test_a_users_function_is_asked_for(tmp_path):
    ew.SCM("x -> m", {"m": linear(x=2)}).fit(chain_frame(100)).save(tmp_path / "model")
    with pytest.raises(ew.InputError, match="your own code for 'm'"):
        ew.load(tmp_path / "model")
    loaded = ew.load(tmp_path / "model", mechanisms={"m": linear(x=2)})
    assert loaded.counterfactual(pd.DataFrame({"x": [0.0], "m": [1.0]}), {"x": 1})[
        "m"
    ] == pytest.approx(3)


def test_damaged_and_newer_files_are_refused(mixed_model, tmp_path):
    path = tmp_path / "model"
    mixed_model.save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-10], "truncated"),
        (whole[:100], "truncated"),
        (b"", "truncated"),
        (safetensors.numpy.save({"w": np.zeros(1)}), "not an Elsewise model"),
        (safetensors.numpy.save({}, {"elsewise": json.dumps({"format": 99})}), "99, newer"),
        (safetensors.numpy.save({}, {"elsewise": json.dumps({"format": 1})}), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ew.InputError, match=message):
            ew.load(path)


def test_a_flipped_bit_is_refused_wherever_it_falls(mixed_model, tmp_path):
    mixed_model.save(path := tmp_path / "model")
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    version = whole.index(b'format\\": %d' % FORMAT_VERSION) + len(b'format\\": ')
    for position, bit in [
        (version, 1),
        *zip(rng.integers(len(whole), size=200), rng.integers(8, size=200), strict=True),
    ]:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << bit
        path.write_bytes(damaged)
        with pytest.raises(ew.InputError, match="damaged"):
            ew.load(path)


def test_a_missing_file_is_reported_before_pytorch_loads():
    program = """
import sys, elsewise as ew
try:
    ew.load("absent.safetensors")
except ew.InputError:
    print({"torch", "pandas"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_failed_save_leaves_the_earlier_file_whole(mixed_model, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "model"
    path.write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError):
            mixed_model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [path]


def test_every_format_has_examples():
    assert all((SAVED / f"format-{n + 1}/answers.json").exists() for n in range(FORMAT_VERSION))


def test_a_mechanism_of_an_earlier_version_is_fitted_anew_as_its_successor(tmp_path):
    packed = (SAVED / "format-1/distilled.safetensors.xz").read_bytes()
    (tmp_path / "model").write_bytes(lzma.decompress(packed))
    model = ew.load(tmp_path / "model")
    assert model.summary().loc["image", "form"] == "version 1, editor"
    assert type(model.fit(blobs()[:60], steps=3).mechanisms["image"]) is ew.mechanisms.FlowMatching


@pytest.mark.parametrize(
    ("format_", "name"),
    [
        (folder.name, name)
        for folder in sorted(SAVED.glob("format-*"))
        for name in json.loads((folder / "answers.json").read_text())
    ],
)
def test_files_of_every_format_keep_their_answers(format_, name, tmp_path):
    folder = SAVED / format_
    (tmp_path / name).write_bytes(lzma.decompress((folder / f"{name}.safetensors.xz").read_bytes()))
    expected = json.loads((folder / "answers.json").read_text())[name]
    loaded = ew.load(tmp_path / name, {"reading": Slope(gain=2.0)} if name == "users" else None)
    np.testing.assert_allclose(answers(name, loaded), expected, rtol=2e-3, atol=2e-3)
    loaded.save(tmp_path / "again")
    again = ew.load(tmp_path / "again", {"reading": Slope(gain=2.0)} if name == "users" else None)
    np.testing.assert_allclose(answers(name, again), expected, rtol=2e-3, atol=2e-3)
