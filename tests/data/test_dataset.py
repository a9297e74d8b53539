import numpy as np
import pandas as pd
import pytest

import elsewise as ew


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["b", "a"], "categorical ('a', 'b')"),
        ([True, False], "categorical (False, True)"),
        (pd.Categorical(["low"], ["low", "high"], ordered=True), "ordinal ('low', 'high')"),
        ([0, 1], "ordinal (0, 1)"),
        ([0, 1, np.nan], "ordinal (0.0, 1.0)"),
        (range(21), "positive"),
        (range(-1, 20), "real"),
        ([0.0, 0.5], "positive"),
    ],
)
def test_kinds_are_inferred_and_shown(values, kind):
    assert f"x: {kind}" in repr(ew.Dataset(pd.DataFrame({"x": values})))


def test_a_guessed_ordinal_warns_and_names_kinds():
    frame = pd.DataFrame({"x": [1, 2, 3] * 5})
    with pytest.warns(UserWarning, match="'x' as ordinal.*kinds="):
        ew.SCM("x").fit(frame)


def test_rows_keep_their_index_arrays_marks_and_kinds():
    frame = pd.DataFrame({"x": range(30)}, index=range(100, 130))
    data = ew.Dataset(frame, arrays={"v": np.arange(60).reshape(30, 2)}, intervened=frame > 27)
    for rows in (slice(27, 29), [27, -2], frame["x"].isin([27, 28])):
        part = data[rows]
        assert part.to_frame().index.tolist() == [127, 128] and part["v"][:, 0].tolist() == [54, 56]
        assert part.intervened["x"].tolist() == [False, True] and part.kind("x").name == "positive"
    assert len(data[3]) == 1 and len(data[[]]) == 0 and data[["v"]].names == ["v"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arrays": {"v": np.zeros((2, 4))}}, "2 entries for 3 rows"),
        ({"arrays": {"x": np.zeros((3, 4))}}, "used twice"),
        ({"arrays": {"v": np.zeros((3, 3, 9, 9))}}, "channels-first"),
        ({"intervened": np.zeros((3, 1))}, "boolean DataFrame"),
        ({"intervened": pd.DataFrame({"x": [0, 1, 2]})}, "only true and false"),
        ({"intervened": pd.DataFrame({"z": [True] * 3})}, "'z' is not in the data"),
        ({"intervened": pd.DataFrame({"x": [True] * 3}, [2, 1, 0])}, "another order"),
        ({"kinds": {"x": "postive"}}, "Did you mean 'positive'"),
        ({"kinds": {"x": "count"}}, "is a count"),
        ({"kinds": {"x": (0, 1)}}, "2.5, outside its support"),
        ({"kinds": {"x": (1, 0)}}, "low < high"),
        ({"kinds": {"word": "ordinal"}}, "ew.Ordinal"),
        ({"kinds": {"word": ew.Ordinal(["a", "b"])}}, "no category 'c'"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ew.InputError, match=message):
        ew.Dataset(pd.DataFrame({"x": [0.5, 1, 2.5], "word": list("abc")}), **options)


def test_a_stray_word_matters_only_in_a_column_that_is_used():
    frame = pd.DataFrame({"x": np.linspace(-1, 1, 30), "dose": [*range(29), "oops"]})
    assert ew.SCM("x").fit(frame).rows_used["x"] == 30
    with pytest.raises(ew.InputError, match="'dose' is mostly numbers, but also holds 'oops'"):
        ew.SCM("x -> dose").fit(frame)


def test_labels_that_differ_only_in_spelling_warn():
    with pytest.warns(UserWarning, match="differ only in case.*'North', 'north', 'north.'"):
        ew.SCM("site").fit(pd.DataFrame({"site": ["north", "North", "north.", "south"] * 3}))
