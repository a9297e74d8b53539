"""Data on disk, and queries in pieces, give what they give in memory."""

import numpy as np
import pytest
from helpers import bars

import elsewise as ew
from elsewise.io.writers import write_dataset


@pytest.fixture
def shrink_memory(monkeypatch):
    def shrink():
        monkeypatch.setattr("elsewise.data.large_arrays.BYTES_IN_MEMORY", 100)
        monkeypatch.setattr("elsewise.data.large_arrays.VALUES_AT_ONCE", 200)
        monkeypatch.setattr("elsewise.scm.engine.query.VALUES_A_PIECE", 7 * 64)

    return shrink


@pytest.mark.parametrize(
    "do",
    [
        {"height": np.linspace(3, 6, 30)},
        {"height": lambda own: np.roll(own, 11), "brightness": lambda own: own[::-1]},
    ],
)
def test_a_query_in_pieces_equals_the_whole(do, bars_model, shrink_memory):
    seen = bars(30, seed=1)[0]
    whole = bars_model.counterfactual(seen, do)
    shrink_memory()
    pieces = bars_model.counterfactual(seen, do)
    assert isinstance(pieces["image"].base, np.memmap)
    np.testing.assert_allclose(pieces["image"], 1.0 * whole["image"], atol=1)
    np.testing.assert_allclose(pieces.to_frame(), whole.to_frame())


@pytest.mark.parametrize("name", ["bars.npz", "folder"])
def test_large_data_is_mapped_from_disk_and_fits_the_same(name, shrink_memory, tmp_path):
    def sample_after_fit(data):
        return ew.SCM("image").fit(data, steps=3).sample(2)["image"]

    write_dataset(data := bars(40)[0], tmp_path / name)
    expected = sample_after_fit(data)
    shrink_memory()
    mapped = ew.read(tmp_path / name)
    assert isinstance(mapped["image"].base, np.memmap)
    np.testing.assert_array_equal(mapped["image"], data["image"])
    np.testing.assert_array_equal(sample_after_fit(mapped), expected)
