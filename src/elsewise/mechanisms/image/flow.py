"""A conditional flow between standard normal noise and arrays in their standard form."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from elsewise.mechanisms.image.base import normal_like
from elsewise.networks.conditional import NetworkMaker, embedder
from elsewise.networks.grids import blurred, per_row
from elsewise.stats.transforms import normal_log_density

_FREQUENCIES = (0.5, 1.0, 2.0, 4.0)
_LARGEST_EXACT_TRACE = 8
_DENSITY_STEPS = 16
_FAINT = 0.3


class Condition(NamedTuple):
    """What the flow is told of the parents, and the standard values that an image may take."""

    features: Tensor
    bounds: tuple[Tensor, Tensor] | None = None
    mean: Tensor | None = None


class Flow(nn.Module):
    """Flow matching (Lipman et al. 2023): dx/dt = v(x, t, parents), from noise at 0 to data at 1.

    The velocity is trained to predict (data − noise) from (1 − t)·noise + t·data.
    """

    def __init__(
        self, shape: tuple[int, ...], features: int, steps: int, make_network: NetworkMaker
    ) -> None:
        super().__init__()
        self.shape, self.size, is_image = shape, math.prod(shape), len(shape) > 1
        # An image's steps shorten towards the data, where its fine detail is decided.
        times = [1 - (1 - step / steps) ** (1.5 if is_image else 1) for step in range(steps + 1)]
        self.schedule = [(start, end - start) for start, end in pairwise(times)]
        self.data_spread = 0.7 if is_image else 1.0
        # More pixels give an image's layout away under more noise, so training moves there.
        # Moved further than this, it would leave the steps near the data untrained.
        pixels = min(max(math.prod(shape[1:]), 28**2), 64**2)
        self.time_centre = 0.8 - math.log(pixels / 28**2)
        self.embed = embedder(features + 2 * len(_FREQUENCIES) + 1)
        self.sizes = [shape[0], 1 if is_image else shape[0]]
        self.network = make_network(shape[0], sum(self.sizes))

    def losses(self, standard: Tensor, condition: Condition, generator: Generator | None) -> Tensor:
        """One for each value."""
        data = standard * self.data_spread
        noise = normal_like(data, generator)
        logits = normal_like(data.new_empty(len(data)), generator)
        time = torch.sigmoid(self.time_centre + 1.5 * logits)
        velocity = self.velocity(torch.lerp(noise, data, per_row(time, data)), time, condition)
        return (velocity - (data - noise)).square()

    def velocity(self, point: Tensor, time: Tensor | float, condition: Condition) -> Tensor:
        """The exact answer for Gaussian data, plus the network's correction."""
        time = torch.as_tensor(time, dtype=point.dtype, device=point.device).expand(len(point))
        angles = math.pi * time[:, None].sqrt() * time.new_tensor(_FREQUENCIES)
        clock = [angles.sin(), angles.cos(), 2 * time[:, None] - 1]
        embedding = self.embed(torch.cat([condition.features, *clock], 1))
        time = per_row(time, point)
        variance = (time * self.data_spread) ** 2 + (1 - time) ** 2
        gaussian = point * ((time * self.data_spread**2 - (1 - time)) / variance)
        return gaussian + self._correction(point / variance.sqrt(), embedding, condition)

    def generate(self, code: Tensor, condition: Condition) -> Tensor:
        for time, length in self.schedule:
            code = code + length * self._bounded_velocity(code, time, condition)
        return code / self.data_spread

    def invert(self, standard: Tensor, condition: Condition) -> tuple[Tensor, list[Tensor]]:
        """Walk back from the data. Gives the noise, and each step's velocity along that path."""
        # At t = 1 the noise averages out, so the velocity is the point itself.
        point = standard * self.data_spread
        velocities = [point]
        for time, length in reversed(self.schedule):
            point = point - length * velocities[-1]
            velocities.append(self._bounded_velocity(point, time, condition))
        return point, velocities[::-1]

    def edit(self, standard: Tensor, old: Condition, new: Condition, guidance: Tensor) -> Tensor:
        """Retrace the case's path, adding only the *difference* that the new parents make.

        The round trip is therefore exact, and a few steps integrate that difference well. A small
        flow heeds its parents too little, so its edits fall short. Each row's `guidance` pushes
        that much further from the old parents' velocity to the new ones' (Ho and Salimans 2021).
        """
        point, velocities = self.invert(standard, old)
        for (time, length), (before, taken) in zip(
            self.schedule, pairwise(velocities), strict=True
        ):
            velocity = self.velocity(point, time, new)
            if guidance.any():
                velocity += per_row(guidance, point) * (velocity - self.velocity(point, time, old))
            point = point + length * (taken + self._bounded(velocity, point, time, new) - before)
        change = point / self.data_spread - standard
        if change.ndim > 2 and guidance.any():
            # Guidance lengthens the network's error too, which is faint and everywhere.
            energy = blurred(change.square().mean(1, keepdim=True), 2)
            peak = per_row(energy.flatten(1).amax(1), energy)
            faint = peak * per_row(_FAINT * guidance.clamp(max=1), energy) ** 2
            change = change * (energy + 1e-20) / (energy + faint + 1e-20)
        return standard + change

    def log_density(
        self, standard: Tensor, condition: Condition, generator: Generator | None
    ) -> Tensor:
        """log N(x₀) − ∫ div v dt, by midpoint steps that shorten where the flow is stiffest."""
        point = standard * self.data_spread
        total = point.new_full((len(point),), self.size * math.log(self.data_spread))
        times = [1 - (step / _DENSITY_STEPS) ** 2 for step in range(_DENSITY_STEPS + 1)]
        for start, end in pairwise(times):
            middle = point + (end - start) / 2 * self.velocity(point, start, condition)
            velocity, divergence = self._with_divergence(
                middle, (start + end) / 2, condition, generator
            )
            point, total = point + (end - start) * velocity, total + (end - start) * divergence
        return total + normal_log_density(point).flatten(1).sum(1)

    def _correction(self, scaled: Tensor, embedding: Tensor, condition: Condition) -> Tensor:
        # A gate passes each value straight through, which a network of patches could not.
        offset, gate = self.network(scaled, embedding).float().split(self.sizes, 1)
        return torch.addcmul(offset, gate, scaled)

    def _bounded_velocity(self, point: Tensor, time: float, condition: Condition) -> Tensor:
        return self._bounded(self.velocity(point, time, condition), point, time, condition)

    def _bounded(
        self, velocity: Tensor, point: Tensor, time: float, condition: Condition
    ) -> Tensor:
        """The velocity, aimed at an image that the kind allows.

        The network has no normalisation, so its gate grows with its input and the velocity with
        the square. A path that strays would otherwise stray faster at each step, and blow up.
        """
        if condition.bounds is None:
            return velocity
        low, high = (end * self.data_spread for end in condition.bounds)
        return ((point + (1 - time) * velocity).clamp(low, high) - point) / (1 - time)

    def _with_divergence(
        self, point: Tensor, time: float, condition: Condition, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The trace of ∂v/∂x: exact for a few values, else Hutchinson's estimate εᵀ(∂v/∂x)ε."""
        if self.size <= _LARGEST_EXACT_TRACE:
            probes = torch.eye(self.size).view(self.size, 1, *self.shape).expand(-1, *point.shape)
        else:
            probes = torch.randn(1, *point.shape, dtype=point.dtype, generator=generator).sign()
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            velocity = self.velocity(point, time, condition)
            terms = [
                torch.autograd.grad(velocity, point, probe, retain_graph=True)[0] * probe
                for probe in probes.to(point)
            ]
        return velocity.detach(), torch.stack(terms, 1).flatten(1).sum(1)
