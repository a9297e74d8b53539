"""A fitted model as a Pyro program. Importing this needs the `peers` extra."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution, TransformedDistribution, constraints
from torch import Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents
from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.base import drawing_from
from elsewise.randomness import torch_generator
from elsewise.scm.engine.worlds import Equations


def pyro_model(equations: Equations) -> Callable[..., dict[str, Tensor]]:
    frozen = {
        name: copy.deepcopy(mechanism).requires_grad_(False)
        for name, mechanism in equations.items()
    }

    def model(rows: int | None = None) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        with contextlib.nullcontext() if rows is None else pyro.plate("rows", rows, dim=-1):
            for name, mechanism in frozen.items():
                parents = {
                    parent: torch.as_tensor(values[parent]) for parent in mechanism.parent_kinds
                }
                noise = _Noise(mechanism, _plate_shape())
                values[name] = pyro.sample(name, _Variable(noise, _Equation(mechanism, parents)))
        return values

    return model


def _plate_shape() -> torch.Size:
    """Of the ordinary plates around a site, which leave out ChiRho's worlds."""
    frames = (frame for frame in pyro.poutine.runtime.get_plates() if frame.dim is not None)
    return torch.broadcast_shapes(*((frame.size, *[1] * (-frame.dim - 1)) for frame in frames))  # type: ignore[operator]


def _noise_shape(mechanism: Mechanism) -> torch.Size:
    return drawing_from(torch_generator(0), mechanism.sample_noise, 1).shape[1:]


def _range(low: float, high: float, is_discrete: bool) -> Any:
    if is_discrete and math.isfinite(high):
        return constraints.integer_interval(int(low), int(high))
    if is_discrete:
        return constraints.nonnegative_integer if low >= 0 else constraints.integer
    if math.isinf(high):
        return constraints.real if math.isinf(low) else constraints.greater_than_eq(low)
    return constraints.less_than(high) if math.isinf(low) else constraints.interval(low, high)


def _support(kind: Kind) -> Any:
    """Of a variable's codes. Pyro's guides map their parameters into it."""
    if kind.has_labels:
        return constraints.integer_interval(0, len(kind.labels) - 1)
    is_discrete = not (kind.is_continuous or kind.is_array)
    entry = _range(kind.low, kind.high, is_discrete)
    return constraints.independent(entry, len(kind.shape)) if kind.shape else entry


class _Noise(TorchDistribution):
    # ChiRho finds the device from a parameter.
    arg_constraints = {"origin": constraints.real}
    origin = torch.zeros(())
    has_rsample = True

    def __init__(self, mechanism: Mechanism, batch_shape: tuple[int, ...] = ()) -> None:
        self.mechanism = mechanism
        super().__init__(torch.Size(batch_shape), _noise_shape(mechanism), validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        each = _range(*self.mechanism.noise_support())
        return constraints.independent(each, len(self.event_shape)) if self.event_shape else each

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Noise":
        return _Noise(self.mechanism, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size([*sample_shape, *self.batch_shape])
        return self.mechanism.sample_noise(shape.numel()).view((*shape, *self.event_shape))

    def log_prob(self, noise: Tensor) -> Tensor:
        batch = noise.shape[: noise.ndim - len(self.event_shape)]
        return self.mechanism.noise_log_prob(noise.reshape(-1, *self.event_shape)).view(batch)


class _Equation(torch.distributions.Transform):
    """Noise to value, given the parents."""

    bijective = True

    def __init__(self, mechanism: Mechanism, parents: Parents) -> None:
        super().__init__()
        self.mechanism, self.parents = mechanism, parents
        self.noise_shape, self.value_shape = _noise_shape(mechanism), mechanism.kind.shape
        self.domain, self.codomain = (
            constraints.independent(constraints.real, len(shape))
            for shape in (self.noise_shape, self.value_shape)
        )

    def forward_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[: len(shape) - len(self.noise_shape)], *self.value_shape])

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[: len(shape) - len(self.value_shape)], *self.noise_shape])

    def _call(self, noise: Tensor) -> Tensor:
        return self.batched(self.mechanism.generate, noise, self.noise_shape)

    def _inverse(self, value: Tensor) -> Tensor:
        return self.batched(self.mechanism.abduct, value.double(), self.value_shape)

    def log_abs_det_jacobian(self, noise: Tensor, value: Tensor) -> Tensor:
        return _Noise(self.mechanism).log_prob(noise) - self.batched(
            self.mechanism.log_prob, value.double(), self.value_shape
        )

    def batched(
        self, function: Callable[[Tensor, Parents], Tensor], tensor: Tensor, event: tuple[int, ...]
    ) -> Tensor:
        """Pyro broadcasts over any batch shape; mechanisms take one row axis."""
        events = {name: kind.shape for name, kind in self.mechanism.parent_kinds.items()}
        given = [
            (tensor, event),
            *((self.parents[name].double(), shape) for name, shape in events.items()),
        ]
        batch = torch.broadcast_shapes(
            *(value.shape[: value.ndim - len(shape)] for value, shape in given)
        )
        first, *parents = (
            value.expand((*batch, *shape)).reshape(-1, *shape) for value, shape in given
        )
        result = function(first, dict(zip(events, parents, strict=True)))
        return result.reshape((*batch, *result.shape[1:]))


class _Variable(TransformedDistribution):
    """Its batch shape spans the parents' worlds, but its noise does not: all worlds share that."""

    def __init__(
        self, noise: _Noise, equation: _Equation, batch_shape: tuple[int, ...] = ()
    ) -> None:
        kinds = equation.mechanism.parent_kinds
        worlds = (
            value.shape[: value.ndim - len(kinds[name].shape)]
            for name, value in equation.parents.items()
        )
        whole = torch.broadcast_shapes(noise.batch_shape, batch_shape, *worlds)
        # ChiRho would redraw recovered noise in any world that the base does not span.
        super().__init__(noise.expand(whole), [equation], validate_args=False)
        self.noise, self.kind = noise, equation.mechanism.kind

    @constraints.dependent_property
    def support(self) -> Any:
        return _support(self.kind)

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return not self.support.is_discrete

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        return self.kind.has_labels

    def enumerate_support(self, expand: bool = True) -> Tensor:
        codes = torch.arange(len(self.kind.labels), dtype=torch.float64)
        codes = codes.view(-1, *[1] * len(self.batch_shape))
        return codes.expand(-1, *self.batch_shape) if expand else codes

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Variable":
        return _Variable(self.noise, self.transforms[0], batch_shape)  # type: ignore[arg-type]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        plates = self.noise.batch_shape
        noise = self.noise.expand([1] * (len(self.batch_shape) - len(plates)) + [*plates])
        return self.transforms[0](noise.rsample(sample_shape)).expand(self.shape(sample_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        (equation,) = self.transforms
        return equation.batched(equation.mechanism.log_prob, value.double(), equation.value_shape)
