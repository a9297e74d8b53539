"""`check` knows training rows again, however few, and takes no ties for them."""

import numpy as np
import pandas as pd
import pytest

import elsewise as ew
from elsewise.diagnostics import TrainingRowsWarning
from elsewise.mechanisms import LinearGaussian

TABLES = {
    "fractions": lambda rng, rows: rng.normal(size=(rows, 2)),
    "many ties": lambda rng, rows: rng.normal(size=(rows, 3)).round(1),
    "whole numbers": lambda rng, rows: rng.normal(0, 9, (rows, 6)).round(),
}


def fit_lines(values):
    frame = pd.DataFrame(values).add_prefix("v")
    return ew.SCM("; ".join(frame), dict.fromkeys(frame, LinearGaussian())).fit(frame, ensemble=1)


def check(model, *parts):
    return ew.check(model, pd.DataFrame(np.vstack(parts)).add_prefix("v"))


@pytest.mark.parametrize("draw", TABLES.values(), ids=TABLES)
def test_an_overlap_of_two_fifths_is_found_and_new_rows_are_not(draw):
    rng = np.random.default_rng(0)
    model = fit_lines(train := draw(rng, 1000))
    assert not check(model, draw(rng, 500)).includes_training_rows
    with pytest.warns(TrainingRowsWarning, match=r"about 4\d%"):
        assert check(model, train[:200], draw(rng, 300)).includes_training_rows


def test_a_small_overlap_with_a_large_training_set_is_found_after_saving(tmp_path):
    rng = np.random.default_rng(0)
    fit_lines(train := rng.normal(size=(50_000, 2))).save(tmp_path / "model")
    with pytest.warns(TrainingRowsWarning):
        report = check(ew.load(tmp_path / "model"), train[:200], rng.normal(size=(1800, 2)))
    assert report.includes_training_rows


def test_no_hash_is_kept_of_rows_so_plain_that_it_would_give_them_away():
    model = fit_lines(np.random.default_rng(0).integers(0, 9, (200, 3)).astype(float))
    assert not model._state.fingerprints.hashes.size
