"""What every mechanism promises."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from elsewise import mechanisms
from elsewise.data.kinds import (
    Bounded,
    Categorical,
    Count,
    Image,
    OrderedLabels,
    Positive,
    Real,
    Vector,
)
from elsewise.mechanisms.base import Rows, take
from elsewise.randomness import seeded
from elsewise.training.trainer import Trainer

ROWS = 300
PARENTS = {"x": Real(), "group": Categorical(labels=("a", "b", "c"), dtype="object")}
LEVELS = (0, 1, 2, 3)


def pixels(shape, dtype, top):
    kind = Image(low=0, high=top, shape=shape, dtype=dtype)
    return kind, lambda signal, rng: (
        top
        * stats.norm.cdf(
            signal.reshape(-1, *[1] * len(shape)) / 3 + rng.normal(size=(ROWS, *shape)) / 3
        )
    ).astype(dtype)


ARRAYS = {
    "grey": pixels((6, 5), "uint8", 255),
    "colour": pixels((4, 4, 3), "float32", 1),
    "vector": (
        Vector(shape=(3,)),
        lambda signal, rng: signal[:, None] + rng.normal(size=(ROWS, 3)),
    ),
}
CASES = {
    "linear": (mechanisms.LinearGaussian(), Real(), lambda signal, rng: signal),
    "real": (mechanisms.SplineFlow(), Real(), lambda signal, rng: np.sinh(signal / 2)),
    "positive": (
        mechanisms.SplineFlow(),
        Positive(),
        lambda signal, rng: np.exp(signal / 2),
    ),
    "censored": (mechanisms.SplineFlow(), Positive(), lambda signal, rng: signal.clip(0)),
    "bounded": (
        mechanisms.SplineFlow(),
        Bounded(low=2, high=3),
        lambda signal, rng: 2 + stats.logistic.cdf(signal),
    ),
    "categorical": (
        mechanisms.GumbelMax(),
        Categorical(labels=LEVELS),
        lambda signal, rng: signal.round().clip(0, 3),
    ),
    "ordinal": (
        mechanisms.OrderedSteps(),
        OrderedLabels(labels=LEVELS),
        lambda signal, rng: signal.round().clip(0, 3),
    ),
    "count": (
        mechanisms.CountSteps(),
        Count(),
        lambda signal, rng: 1.0 * rng.poisson(np.exp(signal / 3 + 1)),
    ),
    "function": (
        mechanisms.Function(
            lambda parents, noise: parents["x"] + (parents["group"] == "b") + noise,
            stats.norm(0, 2),
        ),
        Real(),
        lambda signal, rng: signal,
    ),
    **{
        f"{family.__name__}-{name}": (family(), *array)
        for family in (mechanisms.FlowMatching, mechanisms.ConditionalVAE, mechanisms.CouplingFlow)
        for name, array in ARRAYS.items()
    },
}


@functools.cache
def fit(case):
    template, kind, make = CASES[case]
    rng = np.random.default_rng(0)
    parents = {"x": rng.normal(size=ROWS), "group": 1.0 * rng.integers(0, 3, ROWS)}
    rows = Rows(
        make(parents["x"] + (parents["group"] == 1) + rng.normal(size=ROWS), rng),
        parents,
        np.arange(ROWS),
    )
    mechanism = template.unfitted()
    with seeded(0), pytest.MonkeyPatch.context() as patch:
        mechanism.build("y", kind, PARENTS)
        stages = [replace(stage, steps=8) for stage in mechanism.stages(ROWS)]
        patch.setattr(mechanism, "stages", lambda rows: stages)
        Trainer().fit(mechanism, rows[:250], rows[250:], np.inf, "y")
    return mechanism, rows[:20].value, rows[:20].parents


@pytest.fixture
def fitted(request):
    result = fit(request.param)
    with torch.no_grad(), seeded(1):
        yield result


every = pytest.mark.parametrize("fitted", CASES, indirect=True)
scalars = pytest.mark.parametrize(
    "fitted", [case for case in CASES if "-" not in case], indirect=True
)


def tolerance(value):
    return 1e-3 * float(value.std())


@every
def test_an_observation_goes_to_noise_and_back(fitted):
    mechanism, value, parents = fitted
    again = mechanism.generate(mechanism.abduct(value, parents), parents)
    np.testing.assert_allclose(again, value, atol=tolerance(value))


@every
def test_new_values_have_the_shape_and_support_of_their_kind(fitted):
    mechanism, value, parents = fitted
    for new in (
        mechanism.generate(mechanism.sample_noise(20), parents),
        mechanism.quantile(torch.randn(20).double(), parents),
    ):
        assert new.shape == value.shape and new.isfinite().all()
        assert mechanism.kind.low <= new.min() and new.max() <= mechanism.kind.high
    assert mechanism.abduct(value, parents).shape == mechanism.sample_noise(20).shape


@every
def test_a_tiny_intervention_gives_a_tiny_change(fitted):
    mechanism, value, parents = fitted
    nudged = mechanism.generate(
        mechanism.abduct(value, parents), {**parents, "x": parents["x"] + 1e-6}
    )
    np.testing.assert_allclose(nudged, value, atol=tolerance(value))


@every
def test_rows_do_not_affect_each_other(fitted):
    mechanism, value, parents = fitted
    noise = mechanism.sample_noise(20)
    alone = mechanism.generate(noise[3:4], take(parents, slice(3, 4)))
    np.testing.assert_allclose(
        alone, mechanism.generate(noise, parents)[3:4], atol=tolerance(value)
    )


@every
def test_each_row_has_a_finite_log_density(fitted):
    mechanism, value, parents = fitted
    log_prob = mechanism.log_prob(value, parents)
    assert log_prob.shape == (20,) and log_prob.isfinite().all()


@every
def test_the_weights_are_all_of_its_state(fitted):
    mechanism, value, parents = fitted
    twin = mechanism.unfitted()
    twin.build("y", mechanism.kind, PARENTS)
    twin.load_state_dict(mechanism.state_dict())
    noise = mechanism.sample_noise(20)
    assert torch.equal(twin.eval().generate(noise, parents), mechanism.generate(noise, parents))


@scalars
def test_the_density_of_a_scalar_is_that_of_its_samples(fitted):
    mechanism, _, parents = fitted
    count = 20_000
    same = take(parents, [0] * count)
    samples = mechanism.generate(mechanism.sample_noise(count), same)
    if mechanism.kind.is_continuous:
        low, high = samples.quantile(torch.tensor([0.7, 0.95]).double())
        grid = torch.linspace(low, high, 400).double()
        mass = torch.trapezoid(mechanism.log_prob(grid, take(same, slice(400))).exp(), grid)
        assert mass == pytest.approx(0.25, abs=0.012)
    else:
        values, counts = samples.unique(return_counts=True)
        masses = mechanism.log_prob(values, take(same, slice(len(values)))).exp()
        np.testing.assert_allclose(masses, counts / count, atol=0.012)


@scalars
def test_abduction_of_a_scalar_sample_gives_back_the_prior(fitted):
    mechanism, _, parents = fitted
    many = take(parents, list(range(20)) * 200)
    recovered = mechanism.abduct(mechanism.generate(mechanism.sample_noise(4000), many), many)
    first, second = (
        noise.reshape(4000, -1)[:, 0] for noise in (recovered, mechanism.sample_noise(4000))
    )
    assert stats.ks_2samp(first, second).pvalue > 1e-3
