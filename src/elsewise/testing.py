"""The contract that every mechanism keeps, as a test to run on your own."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import special, stats
from torch import Tensor

from elsewise.data.dataset import Data, Dataset, as_dataset
from elsewise.data.rows import Parents, as_tensor, take
from elsewise.diagnostics import recording
from elsewise.errors import InputError, check_known
from elsewise.loading import load
from elsewise.mechanisms.base import Mechanism, is_built_in
from elsewise.mechanisms.linear import LinearGaussian
from elsewise.mechanisms.registry import registration_of
from elsewise.randomness import as_global, numpy_generator, torch_generator
from elsewise.scm.scm import SCM

__all__ = ["check_mechanism"]

_ROWS, _CASES, _SAMPLES = 300, 20, 20_000
# Four standard errors of a share of `_SAMPLES`, at its widest.
_MASS_TOLERANCE = 0.014


def check_mechanism(
    mechanism: Mechanism, data: Data | None = None, variable: str = "y", *, seed: int = 0
) -> None:
    """Fit a mechanism on a little data, and test what counterfactuals rely on.

    An observation must go to noise and back. New values must suit the kind. A tiny change of the
    parents must give a tiny change. Rows must not affect each other, a seed must repeat, and a
    saved model must open with the same answers. For a scalar, `log_prob` and `quantile` must
    describe what `generate` makes, and the abducted noise of samples must follow the prior.

    Args:
        mechanism: An unfitted instance.
        data: Complete rows to fit it on. By default, each of its `kinds` is simulated in turn,
            with the parents "x" (real) and "group" (categorical: "a", "b" or "c").
        variable: The variable of `data` that it models. All the others are its parents.
        seed: Seeds the data and the draws.

    Raises:
        AssertionError: It breaks the contract. The message lists each broken rule.

    >>> ew.testing.check_mechanism(ew.mechanisms.SplineFlow(), patients[["age", "dose"]], "dose")
    """
    if not isinstance(mechanism, Mechanism) or not mechanism.kinds:
        raise InputError(f"Expected an instance of Mechanism that lists its kinds: {mechanism!r}.")
    if data is None:
        data_sets = [_simulated(kind, variable, seed) for kind in mechanism.kinds]
    else:
        data_sets = [as_dataset(data)]
    failures = []
    for rows in data_sets:
        with recording(silent=True):
            trial = _Trial.fitted(mechanism, rows, variable, seed)
            broken = [rule.__doc__ for rule in _RULES if not rule(trial)]
        failures += [f"For a variable of kind {trial.mechanism.kind}: {text}" for text in broken]
    if failures:
        raise AssertionError("\n".join([f"{type(mechanism).__name__} fails:", *failures]))


@dataclass
class _Trial:
    model: SCM
    mechanism: Mechanism
    value: Tensor
    parents: Parents
    seed: int

    @classmethod
    def fitted(cls, template: Mechanism, data: Dataset, variable: str, seed: int) -> "_Trial":
        check_known([variable], data.names, "the data")
        parents = [name for name in data.names if name != variable]
        graph = [(parent, variable) for parent in parents] or variable
        quick = {name: LinearGaussian() for name in parents if data.kind(name).is_array}
        model = SCM(graph, {**quick, variable: template}).fit(data, seed=seed, steps=24)
        codes = {
            name: as_tensor(kind.encode(name, data[name][:_CASES]))
            for name, kind in model.kinds.items()
        }
        mechanism = model.mechanisms[variable]
        parent_codes = {name: codes[name] for name in mechanism.parent_kinds}
        return cls(model, mechanism, codes[variable], parent_codes, seed)

    @torch.no_grad()
    def call(self, method: str, *arguments: object, purpose: str = "") -> Tensor:
        with as_global(torch_generator(self.seed, method, purpose)):
            return getattr(self.mechanism, method)(*arguments)

    def noise(self) -> Tensor:
        return self.call("abduct", self.value, self.parents)

    def samples(self, parents: Parents, count: int) -> Tensor:
        return self.call("generate", self.call("sample_noise", count), parents)

    def is_near(self, first: Tensor, second: Tensor) -> bool:
        tolerance = 1e-3 * float(self.value.std())
        return first.shape == second.shape and bool(((first - second).abs() <= tolerance).all())


def _round_trip(trial: _Trial) -> bool:
    """generate(abduct(value)) must give the value back."""
    return trial.is_near(trial.call("generate", trial.noise(), trial.parents), trial.value)


def _support(trial: _Trial) -> bool:
    """generate and quantile must give one value a row, of the shape and range of the kind."""
    count, kind = len(trial.value), trial.mechanism.kind
    normal = torch.linspace(-2, 2, count, dtype=torch.float64)
    new = [trial.samples(trial.parents, count), trial.call("quantile", normal, trial.parents)]
    return all(
        values.shape == trial.value.shape and kind.low <= values.min() <= values.max() <= kind.high
        for values in new
    )


def _noise_shape(trial: _Trial) -> bool:
    """abduct and sample_noise must give noise of the same shape."""
    return trial.noise().shape == trial.call("sample_noise", len(trial.value)).shape


def _continuity(trial: _Trial) -> bool:
    """A tiny change of a parent must give a tiny change."""
    nudged = dict(trial.parents)
    for name, kind in trial.mechanism.parent_kinds.items():
        if kind.is_continuous:
            nudged[name] = nudged[name] + 1e-6 * nudged[name].std()
    before, after = (trial.call("generate", trial.noise(), at) for at in (trial.parents, nudged))
    return trial.is_near(before, after)


def _independent_rows(trial: _Trial) -> bool:
    """A row's value must not depend on the rows beside it."""
    noise = trial.call("sample_noise", len(trial.value))
    alone = trial.call("generate", noise[3:4], take(trial.parents, slice(3, 4)))
    return trial.is_near(alone, trial.call("generate", noise, trial.parents)[3:4])


def _repeatable(trial: _Trial) -> bool:
    """Only the noise may be random, and it must come from PyTorch's global generator."""
    first, second = (trial.call("sample_noise", len(trial.value)) for _ in range(2))
    values = [trial.call("generate", first, trial.parents, purpose=name) for name in "ab"]
    is_seeded = torch.equal(first, second) and torch.equal(trial.noise(), trial.noise())
    return is_seeded and trial.is_near(*values)


def _finite_density(trial: _Trial) -> bool:
    """log_prob must give one finite number a row."""
    log_prob = trial.call("log_prob", trial.value, trial.parents)
    return log_prob.shape == (len(trial.value),) and bool(log_prob.isfinite().all())


def _density_of_samples(trial: _Trial) -> bool:
    """log_prob must be the log density, or mass, of what generate makes from sample_noise."""
    if trial.mechanism.kind.is_array:
        return True
    same = take(trial.parents, [0] * _SAMPLES)
    samples = trial.samples(same, _SAMPLES)
    values, counts = samples.unique(return_counts=True)
    if len(values) < _SAMPLES / 10:
        masses = trial.call("log_prob", values, take(same, slice(len(values)))).exp()
        return bool(((masses - counts / _SAMPLES).abs() < _MASS_TOLERANCE).all())
    # Values that recur, as on a bound, have a mass and no density.
    grid = values[counts == 1].double().quantile(torch.linspace(0.3, 0.9, 600).double())
    density = trial.call("log_prob", grid, take(same, slice(len(grid)))).exp()
    share = ((grid[0] < samples) & (samples < grid[-1])).double().mean()
    return bool((torch.trapezoid(density, grid) - share).abs() < _MASS_TOLERANCE)


def _quantiles(trial: _Trial) -> bool:
    """quantile must turn standard normals into values like those that generate makes."""
    if trial.mechanism.kind.is_array:
        return True
    same = take(trial.parents, [0] * _SAMPLES)
    normal = torch.tensor(numpy_generator(trial.seed).normal(size=_SAMPLES))
    return _are_alike(trial.call("quantile", normal, same), trial.samples(same, _SAMPLES))


def _noise_of_samples(trial: _Trial) -> bool:
    """The abducted noise of new samples must be distributed like sample_noise."""
    if trial.mechanism.kind.is_array:
        return True
    many = take(trial.parents, torch.arange(4000) % len(trial.value))
    recovered = trial.call("abduct", trial.samples(many, 4000), many)
    return _are_alike(recovered, trial.call("sample_noise", 4000, purpose="prior"))


def _saving(trial: _Trial) -> bool:
    """A saved model must open with the same answers: keep what is learned in buffers or weights."""
    mechanism = trial.mechanism
    is_ours = is_built_in(type(mechanism)) and registration_of(type(mechanism))
    with tempfile.TemporaryDirectory() as folder:
        try:
            trial.model.save(path := Path(folder, "model.safetensors"))
            loaded = load(path, None if is_ours else {mechanism.name: mechanism})
        except InputError:
            return False
    noise = trial.call("sample_noise", len(trial.value))
    with torch.no_grad():
        again = loaded.mechanisms[mechanism.name].generate(noise, trial.parents)
    return trial.is_near(again, trial.call("generate", noise, trial.parents))


_RULES: tuple[Callable[[_Trial], bool], ...] = (
    _round_trip,
    _support,
    _noise_shape,
    _continuity,
    _independent_rows,
    _repeatable,
    _finite_density,
    _density_of_samples,
    _quantiles,
    _noise_of_samples,
    _saving,
)


def _are_alike(first: Tensor, second: Tensor) -> bool:
    columns = (values.reshape(len(values), -1)[:, 0] for values in (first, second))
    return bool(stats.ks_2samp(*columns, method="asymp").pvalue > 1e-4)


def _simulated(kind: str, variable: str, seed: int) -> Dataset:
    generator = numpy_generator(seed, "contract")
    x, group = generator.normal(size=_ROWS), generator.choice(["a", "b", "c"], _ROWS)
    signal = x + (group == "b") + generator.normal(size=_ROWS)
    grain = generator.normal(size=(_ROWS, 6, 5))
    voxels = signal[:, None, None, None] + np.stack(
        [np.roll(grain, shift, 0) for shift in range(4)], 1
    )
    by_kind = {
        "real": signal,
        "positive": np.exp(signal / 2),
        "bounded": special.expit(signal),
        "count": generator.poisson(np.exp(signal / 3 + 1)),
        "ordinal": signal.round().clip(0, 3).astype(int),
        "categorical": signal.round().clip(0, 3).astype(int),
        "vector": signal[:, None] + grain[:, 0],
        "image": (255 * special.expit((signal[:, None, None] + grain) / 2)).astype(np.uint8),
        "volume": (255 * special.expit(voxels / 2)).astype(np.uint8),
    }
    check_known([kind], by_kind, "the kinds")
    frame, values = pd.DataFrame({"x": x, "group": group}), by_kind[kind]
    if values.ndim > 1:
        return Dataset(frame, arrays={variable: values}, kinds={variable: kind})
    declared = (0, 1) if kind == "bounded" else kind
    return Dataset(frame.assign(**{variable: values}), kinds={variable: declared})
