"""What the parents do to every image alike: they move it, shade it, and change its tones."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from elsewise.mechanisms.image.look import MAX_LOG_GAIN, Look, plus_identity
from elsewise.networks.encoders import ArrayScaling, zeroed
from elsewise.networks.grids import (
    averaged,
    coarser,
    enlarged,
    pixel_centres,
    sampled,
    white_noise,
    working_sides,
)
from elsewise.stats.least_squares import least_squares

_KNOTS, _BENDS = 17, (-1.5, -0.5, 0.5, 1.5)
# Of the log slope. Between two values of a parent, that still allows slopes from 1/5 to 5.
_MAX_BEND = 0.8
_WARP_CELLS = {2: 16, 3: 12}
_MAX_HEAD_WEIGHTS = 2**21


class Part(nn.Module):
    """Some numbers of an edit, as a function of the parents. It starts at zero: no edit.

    Args:
        scale: What a unit of the network's output is worth, which sets how fast it learns.
        frequencies: Sines of the features, with which it can change quickly.

    Attributes:
        uses: From the features to those that it sees. One that it does not follow is replaced by
            its regression on the others.
        centre: The mean of its last hidden layer, so that the average case is not edited.
    """

    uses: Tensor
    centre: Tensor

    def __init__(
        self,
        features: int,
        outputs: int,
        scale: float,
        width: int = 32,
        frequencies: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.scale, self.frequencies = scale, frequencies
        inner = min(width, 192)
        self.body = nn.Sequential(
            nn.Linear(1 + features * (1 + 2 * len(frequencies)), inner),
            nn.SiLU(),
            *([nn.Linear(inner, inner), nn.SiLU()] if frequencies else []),
            nn.Linear(inner, width),
            nn.SiLU(),
        )
        self.head = nn.Linear(features + width, outputs, bias=False)
        zeroed(self.head)
        self.register_buffer("uses", torch.eye(features))
        self.register_buffer("centre", torch.zeros(features + width))

    def ignore(self, columns: slice, features: Tensor) -> None:
        """Stop following some of the features, whose values in many rows are given."""
        follows = self.uses.diagonal() > 0
        follows[columns] = False
        regression = least_squares((features * follows).double(), features).to(features)
        self.uses = torch.diag(follows.float()).where(follows, regression * follows[:, None])

    def hidden(self, features: Tensor) -> Tensor:
        used, frequencies = features @ self.uses, features.new_tensor(self.frequencies)
        angles = used[..., None] * frequencies
        waves = torch.cat([angles.sin(), angles.cos()], 2) / frequencies.sqrt().repeat(2)
        inputs = torch.cat([used.new_ones(len(used), 1), used, waves.flatten(1)], 1)
        return torch.cat([used, self.body(inputs)], 1)

    def forward(self, features: Tensor, typical: Tensor | None = None) -> Tensor:
        """While it learns, its centre is taken anew from the `typical` features."""
        if typical is None:
            return self.scale * self.head(self.hidden(features) - self.centre)
        hidden, others = self.hidden(torch.cat([features, typical])).tensor_split([len(features)])
        return self.head(self.scale * (hidden - others.mean(0)))


class AdditivePart(Part):
    """A sum of one smooth curve for each feature, which holds in combinations never seen."""

    def __init__(self, features: int, outputs: int, scale: float) -> None:
        super().__init__(features, outputs, scale, width=len(_BENDS) * features)
        del self.body

    def hidden(self, features: Tensor) -> Tensor:
        used = features @ self.uses
        return torch.cat([used, *(functional.softplus(bend - used, 2) for bend in _BENDS)], 1)


class SharedEdit(nn.Module):
    """image(u) = tone(gain(z) · standard(z) + offset(z)), where the pose and warp take z to u.

    To edit a case is to undo these at its old parents and do them at the new ones. So it keeps
    everything that is its own, and a tiny change of a parent is a tiny edit. Images are scaled, and
    may have any resolution.

    Attributes:
        region: One in the places of the standard form that move, and zero in a still background.
    """

    knots: Tensor
    black: Tensor
    template: Tensor
    region: Tensor

    def __init__(self, shape: tuple[int, ...], features: int, may_move: bool) -> None:
        super().__init__()
        channels, *sides = shape
        self.channels, self.axes, self.sides = channels, len(sides), working_sides(sides)
        self.warp_cells = coarser(sides, max(4, max(sides) / _WARP_CELLS[self.axes]))
        self.broad_cells = coarser(self.sides, 4)
        fine, broad = (channels * math.prod(own) for own in (self.sides, self.broad_cells))
        self.shading_sizes = [fine, broad]
        width = 32 * max(2, min(fine // 3, _MAX_HEAD_WEIGHTS // fine, 512) // 32)
        self.parts = nn.ModuleDict(
            {
                "gain": AdditivePart(features, channels, 2.0),
                "tone": Part(features, channels * (_KNOTS + channels), 0.6),
                "pose": Part(features, self.axes * (self.axes + 1), 0.2),
                "warp": Part(features, self.axes * math.prod(self.warp_cells), 0.015),
                "shading": Part(features, fine + broad, 0.5, width, (1, 2, 4, 8, 16)),
            }
        )
        if not may_move:
            del self.parts["pose"], self.parts["warp"]
        self.register_buffer("knots", torch.linspace(-3, 3, _KNOTS).repeat(channels, 1))
        self.register_buffer("black", torch.zeros(channels, 1))
        self.power = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("template", torch.zeros(1, channels, *self.sides))
        self.register_buffer("region", torch.ones(1, 1, *self.sides))

    def start(self, scaling: ArrayScaling, values: Tensor) -> None:
        """Put the knots halfway between even steps and the quantiles of `values`."""
        ordered = scaling(values).transpose(0, 1).flatten(1).sort().values
        steps = torch.linspace(0, 1, _KNOTS)
        levels = ordered[:, (steps.clamp(0.001, 0.999) * (ordered.shape[1] - 1)).long()]
        even = levels[:, :1] + steps * (levels[:, -1:] - levels[:, :1]).clamp(min=1)
        self.knots.copy_((levels + even) / 2)
        self.template.copy_(averaged(scaling(values), self.sides).mean(0))
        self.black.copy_(scaling.scaled_number(0.0).view(-1, 1))

    def centre_on(self, typical: Tensor) -> None:
        for part in map(self.part, self.parts):
            part.centre.copy_(part.hidden(typical).mean(0))

    def part(self, name: str) -> Part:
        return self.parts[name]  # type: ignore[return-value]

    def describe(self) -> list[str]:
        """The parts that follow some parent."""
        return [name for name in self.parts if self.part(name).uses.any()]

    def look(
        self, features: Tensor, typical: Tensor | None = None, only: Collection[str] | None = None
    ) -> Look:
        count, channels, axes = len(features), self.channels, self.axes
        own = {name: self.part(name)(features, typical) for name in only or self.describe()}
        tone = own.get("tone", features.new_zeros(count, channels * (_KNOTS + channels)))
        shift, slopes, colour = tone.unflatten(1, (channels, -1)).split(
            [1, _KNOTS - 1, channels], 2
        )
        # In cosines that fade with their frequency: plateaus and steps would magnify any error.
        order = torch.arange(1, _KNOTS).to(slopes)
        slopes = (
            (slopes / order) @ (math.pi * order[:, None] * (order - 0.5) / len(order)).cos() / 2
        )
        slopes = _MAX_BEND * (slopes / _MAX_BEND).tanh()
        # The curve leaves its overall slope to the gain.
        widths = self.knots.diff() / self.knots.diff().sum(1, keepdim=True)
        slopes = slopes - (widths * slopes.exp()).sum(2, keepdim=True).log()
        if "gain" in own:
            slopes = slopes + own["gain"][..., None]
        rises = self.knots.diff() * slopes.clamp(-MAX_LOG_GAIN, MAX_LOG_GAIN).exp()
        curves = torch.cat([self.knots[:, :1] + shift / 2, rises], 2).cumsum(2)
        look = Look(self.knots, self.black, curves)
        if channels > 1 and "tone" in own:
            look.colour = plus_identity(colour / 3)
        if "pose" in own:
            look.pose = own["pose"].view(count, axes, axes + 1)
        if "warp" in own:
            look.warp = own["warp"].view(count, axes, *self.warp_cells)
        if "shading" in own:
            look.shading, look.template = self.as_shading(own["shading"]), self.template
            look.power = self.power
        return look

    def as_shading(self, outputs: Tensor) -> Tensor:
        """A coarse copy is added to the fine one, since it learns what is smooth sooner."""
        fine, broad = outputs.split(self.shading_sizes, 1)
        broad = enlarged(broad.view(len(outputs), self.channels, *self.broad_cells), self.sides)
        return (broad + fine.view_as(broad)) * self.region

    def edit(self, images: Tensor, old: Look, new: Look) -> Tensor:
        """The same cases with a new look. They are resampled once, and sensor noise stays put."""
        points, values = pixel_centres(images), images.flatten(2)
        before, after = old.in_standard(points), new.in_standard(points)
        still = moved = old.untoned(values)
        if old.moves:
            # As a difference, the error of undoing the warp cancels.
            sources = points + old.in_image(after) - new.in_image(after)
            noise = white_noise(images)
            moved = old.untoned(sampled(images - noise, sources, sharp=True) + noise.flatten(2))
        edited = new.shaded(old.unshaded(moved, after), after)
        if old.moves:
            share = torch.maximum(sampled(self.region, before), sampled(self.region, after))
            edited = still.lerp(edited, share)
        return new.toned(edited).view_as(images)
