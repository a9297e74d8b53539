"""`help()` explains every public argument and result, with an example that pytest runs."""

import inspect
import re
from functools import cached_property
from types import WrapperDescriptorType

import pytest

import elsewise as ew

# A subclass writes or calls these, so the class's one example serves for all.
PROTOCOLS = [ew.mechanisms.Mechanism, ew.mechanisms.Rows, ew.mechanisms.Kind]
PROTOCOLS += [ew.mechanisms.ParentFeatures]

# Users are given these, and never make one.
RETURNED = [ew.Answer, ew.Effect, ew.Sensitivity, ew.Identification, ew.Report, ew.StepsTaken]
RETURNED += [ew.Samples, ew.Counterfactuals, ew.CausalModel, ew.LatentPosterior, ew.Audit]

EXPORTS = [
    exported
    for module in (ew, ew.mechanisms, ew.testing)
    for name in module.__all__
    if callable(exported := getattr(module, name)) and exported not in RETURNED
]


def members(*classes):
    ours = [base for cls in classes for base in cls.__mro__ if "elsewise" in base.__module__]
    return [
        getattr(base, name)
        for base in dict.fromkeys(ours)
        for name in vars(base)
        if not name.startswith("_")
    ]


def functions(objects):
    return [found for found in objects if inspect.isfunction(found) or inspect.ismethod(found)]


def arguments(found):
    function = found.__init__ if inspect.isclass(found) else found
    names = inspect.signature(function).parameters if inspect.isroutine(function) else []
    if isinstance(function, WrapperDescriptorType):
        return []
    return [name for name in names if name != "self"]


RESULTS = members(ew.SCM, ew.Dataset, ew.LatentPosterior, ew.Audit, ew.Report)


@pytest.mark.parametrize("found", EXPORTS + functions(RESULTS), ids=lambda one: one.__qualname__)
def test_help_explains_each_argument_and_the_result_with_an_example(found):
    text = found.__doc__ or ""
    assert ">>>" in text
    if inspect.isclass(found) and issubclass(found, ew.mechanisms.Kind):
        text += ew.mechanisms.Kind.__doc__  # For the fields that every kind has.
    # Users are given a posterior, and never make one.
    if found is not ew.GraphPosterior:
        assert not [name for name in arguments(found) if not re.search(rf"\n +{name}: ", text)]
    if inspect.isroutine(found) and inspect.signature(found).return_annotation is not None:
        assert "Returns:" in text


def test_each_property_and_each_method_of_a_protocol_is_explained():
    assert all(found.__doc__ for found in RESULTS if isinstance(found, property | cached_property))
    for method in functions(members(*PROTOCOLS)):
        for name in arguments(method):
            assert re.search(rf"`{name}`|\n +{name}: ", method.__doc__), (method, name)
