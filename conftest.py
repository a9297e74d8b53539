"""What the docstrings' examples take as given: `np`, `pd`, `ew`, `patients` and `model`."""

import numpy as np
import pandas as pd
import pytest

import elsewise as ew


@pytest.fixture(scope="session")
def example_names():
    """A dose of one more lowers the pressure by 2, and a treatment lowers it by 5."""
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 2000)
    dose = age / 10 + rng.normal(size=2000)
    treated = rng.integers(0, 2, 2000)
    pressure = 100 + age / 2 - 2 * dose - 5 * treated + rng.normal(size=2000)
    patients = pd.DataFrame({"age": age, "dose": dose, "treated": treated, "pressure": pressure})
    model = ew.SCM("age -> dose; age, dose, treated -> pressure").fit(patients, ensemble=5)
    return {"np": np, "pd": pd, "ew": ew, "patients": patients, "model": model}


@pytest.fixture(autouse=True)
def docstring_example(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs.update(request.getfixturevalue("example_names"))
        # A class in an example is a user's, wherever the docstring stands.
        request.node.dtest.globs["__name__"] = "__main__"
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
