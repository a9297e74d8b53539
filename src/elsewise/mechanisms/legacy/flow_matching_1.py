"""Version 1 of `FlowMatching`."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Image, Kind
from elsewise.data.rows import Parents
from elsewise.mechanisms.image import flow_matching as current
from elsewise.mechanisms.legacy.base import FirstArrayMechanism
from elsewise.mechanisms.legacy.editor_1 import Editor
from elsewise.mechanisms.legacy.landmarks import Landmarks
from elsewise.mechanisms.registry import register
from elsewise.networks.conditional import UNet, embedder, network_maker
from elsewise.stats.transforms import normal_log_density

_FREQUENCIES = (0.5, 1.0, 2.0, 4.0)
_LARGEST_EXACT_TRACE = 8


@register("FlowMatching", version=1)
class FlowMatching(FirstArrayMechanism):
    """Its noise holds what each Euler step back from an observation missed, and the guidance."""

    successor = current.FlowMatching
    density_caveat = "an estimate, by integrating the flow's divergence"
    guidance: Tensor
    is_distilled: Tensor

    def __init__(self, steps: int | None = None, distil: bool = True) -> None:
        super().__init__(steps=steps, distil=distil)

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        is_image = isinstance(kind, Image)
        self.steps = self.settings["steps"] or (8 if is_image else 48)
        self.code_size, self.residual_size = self.size, self.steps * self.size + 1
        # An image's steps shorten towards the data, where its fine detail is decided.
        times = (1 - torch.linspace(1, 0, self.steps + 1) ** (1.5 if is_image else 1)).tolist()
        self.schedule = [(start, end - start) for start, end in pairwise(times)]
        self.register_buffer("guidance", torch.zeros(()))
        self.data_spread = 0.7 if is_image else 1.0
        self.embed = embedder(self.features.size + 2 * len(_FREQUENCIES) + 1)
        self.network = network_maker(self.shape)(self.shape[0], 2 * self.shape[0])
        self.landmarks = None
        if isinstance(self.network, UNet):
            self.landmarks = Landmarks(self.features.size, self.network)
        distils = self.settings["distil"] and is_image and parents
        self.editor = Editor(self.shape, self.features.size) if distils else None
        self.register_buffer("is_distilled", torch.tensor(False))

    @property
    def form(self) -> str:
        return "version 1, editor" if self.is_distilled else "version 1, flow"

    @property
    def can_edit_directly(self) -> bool:
        return bool(self.is_distilled)

    def edit_directly(self, value: Tensor, parents: Parents, new_parents: Parents) -> Tensor:
        def edit(chunk: Tensor, old: Parents, new: Parents) -> Tensor:
            assert self.editor is not None
            features = self.features(old, len(chunk)), self.features(new, len(chunk))
            return self._restored(self.editor(self.standard(chunk, old), *features), new)

        return self._bounded(self._in_chunks(edit, value, parents, new_parents))

    def _velocity(self, point: Tensor, time: Tensor | float, features: Tensor) -> Tensor:
        time = torch.as_tensor(time, dtype=point.dtype, device=point.device).expand(len(point))
        angles = math.pi * time[:, None].sqrt() * time.new_tensor(_FREQUENCIES)
        embedding = self.embed(
            torch.cat([features, angles.sin(), angles.cos(), 2 * time[:, None] - 1], 1)
        )
        time = self._per_row(time)
        variance = (time * self.data_spread) ** 2 + (1 - time) ** 2
        scaled = point / variance.sqrt()
        # The exact answer for Gaussian data, plus a correction. Its gate passes each value
        # straight through, which a network of patches could not.
        gaussian = point * (time * self.data_spread**2 - (1 - time)) / variance
        hints = () if self.landmarks is None else (self.landmarks(features, embedding),)
        offset, gate = self.network(scaled, embedding, *hints).chunk(2, 1)
        return gaussian + offset + gate * scaled

    def _encode(self, value: Tensor, parents: Parents) -> Tensor:
        features = self.features(parents, len(value))
        # At t = 1 the noise averages out, so the velocity is the point itself.
        point = velocity = self.standard(value, parents) * self.data_spread
        guidance, residuals = self.guidance.expand(len(value)), []
        for time, length in reversed(self.schedule):
            point = point - length * velocity
            later, velocity = velocity, self._velocity(point, time, features)
            residuals.append(length * (later - self._push(guidance, time) * velocity))
        return torch.cat(
            [torch.stack([point, *residuals[::-1]], 1).flatten(1), guidance[:, None]], 1
        )

    def _decode(self, noise: Tensor, parents: Parents) -> Tensor:
        features = self.features(parents, len(noise))
        point, *residuals = noise[:, :-1].unflatten(1, (-1, *self.shape)).unbind(1)
        for (time, length), residual in zip(self.schedule, residuals, strict=True):
            velocity = self._push(noise[:, -1], time) * self._velocity(point, time, features)
            point = point + length * velocity + residual
        return self._restored(point / self.data_spread, parents)

    def _push(self, guidance: Tensor, time: float) -> Tensor:
        return self._per_row(1 + guidance * (0.5 + time))

    def _log_density(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        features = self.features(parents, len(value))
        point = self.standard(self._dequantised(value, generator), parents) * self.data_spread
        total = self.standardise.log_determinant(self.features.plain(parents, len(value)))
        total = total + self.size * math.log(self.data_spread)
        # Midpoint steps that shorten towards the data, where the flow is stiffest.
        times = (1 - torch.linspace(0, 1, 17, dtype=torch.float32) ** 2).tolist()
        for start, end in pairwise(times):
            middle = point + (end - start) / 2 * self._velocity(point, start, features)
            velocity, divergence = self._with_divergence(
                middle, (start + end) / 2, features, generator
            )
            point, total = point + (end - start) * velocity, total + (end - start) * divergence
        return total + normal_log_density(point).flatten(1).sum(1)

    def _with_divergence(
        self, point: Tensor, time: float, features: Tensor, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The trace of ∂v/∂x: exact for a few values, else Hutchinson's estimate εᵀ(∂v/∂x)ε."""
        if self.size <= _LARGEST_EXACT_TRACE:
            probes = torch.eye(self.size).view(self.size, 1, *self.shape).expand(-1, *point.shape)
        else:
            probes = torch.randn(1, *point.shape, dtype=point.dtype, generator=generator).sign()
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            velocity = self._velocity(point, time, features)
            terms = [
                torch.autograd.grad(velocity, point, probe, retain_graph=True)[0] * probe
                for probe in probes.to(point)
            ]
        return velocity.detach(), torch.stack(terms, 1).flatten(1).sum(1)

    def _per_row(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * len(self.shape))
