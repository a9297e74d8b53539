"""The pose, warp, shading and tones that make an image from its standard form."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from elsewise.networks.grids import pixel_centres, sampled

MAX_LOG_GAIN = math.log(30)
# In standard deviations of the pixels. A ratio of levels darker than this is mostly noise.
_DIM = 0.1


@dataclass
class Look:
    """The way from the standard form to an image, for each row's parents. None is no change.

    `remove` and `restore` take whole images, of any resolution. The steps that they are made of
    take values of shape (n, C, P), at points of shape (n, axes, P).

    Attributes:
        knots: The levels at which a tone curve may bend: (C, knots).
        black: The level that a gain leaves alone: (C, 1).
        curves: What each knot becomes: (n, C, knots).
        colour: The matrix that mixes the channels: (n, C, C).
        pose: An affine map, less the identity: (n, axes, axes + 1).
        warp: A smooth displacement that comes before it: (n, axes, *cells).
        shading: What is added to the `template`, which is (1, C, *cells): (n, C, *cells).
        power: A case's difference from the template grows as this power of the brightness. It is
            zero for something added, such as a haze, and one for light.
    """

    knots: Tensor
    black: Tensor
    curves: Tensor
    colour: Tensor | None = None
    pose: Tensor | None = None
    warp: Tensor | None = None
    shading: Tensor | None = None
    template: Tensor | None = None
    power: Tensor | None = None

    @property
    def moves(self) -> bool:
        return self.pose is not None or self.warp is not None

    def in_image(self, places: Tensor) -> Tensor:
        """Where places of the standard form lie in the image."""
        if self.warp is not None:
            places = places + sampled(self.warp, places)
        if self.pose is not None:
            places = places + self.pose[..., :-1] @ places + self.pose[..., -1:]
        return places

    def in_standard(self, points: Tensor) -> Tensor:
        """The reverse. The warp is undone by fixed-point iteration."""
        if self.pose is not None:
            points = _inverse(plus_identity(self.pose[..., :-1])) @ (points - self.pose[..., -1:])
        if self.warp is None:
            return points
        places = points
        for _ in range(3):
            places = points - sampled(self.warp, places.detach())
        return places

    def shaded(self, values: Tensor, places: Tensor) -> Tensor:
        gain, offset = self.gain_and_offset(places)
        return torch.addcmul(offset, values, gain)

    def unshaded(self, values: Tensor, places: Tensor) -> Tensor:
        gain, offset = self.gain_and_offset(places)
        return (values - offset) / gain

    def gain_and_offset(self, places: Tensor) -> tuple[Tensor, Tensor]:
        added = places.new_zeros(()) if self.shading is None else sampled(self.shading, places)
        if self.template is None or self.power is None:
            return torch.ones_like(added), added
        template = sampled(self.template, places)
        lit, usual = ((own - self.black).abs() + _DIM for own in (template + added, template))
        gain = (self.power * (lit / usual).log()).clamp(-MAX_LOG_GAIN, MAX_LOG_GAIN).exp()
        return gain, added + (1 - gain) * template

    def toned(self, values: Tensor) -> Tensor:
        values = values if self.colour is None else self.colour @ values
        return _through(values, self.knots.expand_as(self.curves), self.curves)

    def untoned(self, values: Tensor) -> Tensor:
        values = _through(values, self.curves, self.knots.expand_as(self.curves))
        return values if self.colour is None else _inverse(self.colour) @ values

    def remove(self, images: Tensor) -> Tensor:
        """The standard form."""
        places = pixel_centres(images)
        values = sampled(images, self.in_image(places), sharp=True) if self.moves else images
        return self.unshaded(self.untoned(values.flatten(2)), places).view_as(images)

    def restore(self, standard: Tensor) -> Tensor:
        places = self.in_standard(pixel_centres(standard))
        values = sampled(standard, places, sharp=True) if self.moves else standard
        return self.toned(self.shaded(values.flatten(2), places)).view_as(standard)

    def log_determinant(self, images: Tensor) -> Tensor:
        """Of `remove`, for each row. The change of volume by the pose and warp is left out."""
        values = images.flatten(2)
        slopes = (self.knots.diff() / self.curves.diff()).gather(2, _piece(values, self.curves))
        gain, _ = self.gain_and_offset(self.in_standard(pixel_centres(images)))
        total = (slopes / gain).log().sum((1, 2))
        if self.colour is None:
            return total
        return total - values.shape[2] * self.colour.slogdet()[1]


def plus_identity(matrices: Tensor) -> Tensor:
    return matrices + torch.eye(matrices.shape[1]).to(matrices)


def _inverse(matrices: Tensor) -> Tensor:
    """A singular one gives infinities, which a query reports as an overflow."""
    return torch.linalg.inv_ex(matrices)[0]


def _piece(values: Tensor, knots: Tensor) -> Tensor:
    return torch.searchsorted(knots[..., 1:-1].contiguous(), values.contiguous())


def _through(values: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    """The piecewise linear map that takes `inputs` to `outputs`, and goes straight on beyond."""
    slopes, piece = outputs.diff() / inputs.diff(), _piece(values, inputs)
    intercepts = outputs[..., :-1] - slopes * inputs[..., :-1]
    return torch.addcmul(intercepts.gather(2, piece), slopes.gather(2, piece), values)
