"""Operations on batches of images or volumes, shaped (n, C, *sides)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def convolution(axes: int, *arguments: Any, **options: Any) -> nn.Module:
    return (nn.Conv2d if axes == 2 else nn.Conv3d)(*arguments, **options)


def channels_last(axes: int) -> torch.memory_format:
    """The layout in which convolutions are fastest."""
    return torch.channels_last if axes == 2 else torch.channels_last_3d


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One number a row, ready to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def coarser(sides: Sequence[int], factor: float) -> list[int]:
    return [math.ceil(side / factor) for side in sides]


def enlarged(images: Tensor, sides: Sequence[int]) -> Tensor:
    if list(images.shape[2:]) == list(sides):
        return images
    mode = "bilinear" if len(sides) == 2 else "trilinear"
    return functional.interpolate(images, list(sides), mode=mode)


def averaged(images: Tensor, sides: Sequence[int]) -> Tensor:
    """The mean over each cell of a coarser grid."""
    if list(images.shape[2:]) == list(sides):
        return images
    return functional.interpolate(images, list(sides), mode="area")


def resampled(images: Tensor, sides: Sequence[int]) -> Tensor:
    """To any resolution, without aliasing, and with every pixel's centre in its right place."""
    factors = [math.ceil(old / new) for old, new in zip(images.shape[2:], sides, strict=True)]
    multiple = [factor * side for factor, side in zip(factors, sides, strict=True)]
    return averaged(enlarged(images, multiple), sides)


def blurred(images: Tensor, times: int = 1) -> Tensor:
    """By the kernel [1, 2, 1] / 4 along each axis, with the edges repeated."""
    for axis in [*range(2, images.ndim)] * times:
        side = images.shape[axis]
        first, last = images.narrow(axis, 0, 1), images.narrow(axis, side - 1, 1)
        padded = torch.cat([first, images, last], axis)
        images = images.lerp(
            padded.narrow(axis, 0, side).lerp(padded.narrow(axis, 2, side), 0.5), 0.5
        )
    return images


def patches_to_pixels(patches: Tensor, size: int) -> Tensor:
    """(n, C·sizeᵃ, *sides) to (n, C, *sides·size), for a spatial axes."""
    if patches.ndim == 4:
        return functional.pixel_shuffle(patches, size)
    cubes = patches.unflatten(1, (-1, size, size, size)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return cubes.reshape(*cubes.shape[:2], *(side * size for side in patches.shape[2:]))


def warped(images: Tensor, displacement: Tensor, *, sharp: bool = False) -> Tensor:
    """result(y) = images(y + displacement(y)), where the whole of each axis has length 2.

    The result has the displacement's resolution. `sharp` is bicubic, which PyTorch has in 2-D only.
    """
    sides = displacement.shape[2:]
    axes = [(2 * torch.arange(side).to(displacement) + 1) / side - 1 for side in sides]
    points = displacement + torch.stack(torch.meshgrid(*axes, indexing="ij"))
    mode = "bicubic" if sharp and len(sides) == 2 else "bilinear"
    images = images.expand(len(points), *images.shape[1:])
    return functional.grid_sample(images, points.movedim(1, -1).flip(-1), mode, "border", False)


def white_noise(images: Tensor) -> Tensor:
    """The part of each image that looks like a sensor's noise, by a local Wiener filter.

    It is the finest detail, in proportion to σ² / (the detail's local variance). Edges are few, so
    the median local variance is σ².
    """
    detail = images - blurred(images)
    variance = blurred(detail.square(), 2)
    typical = variance.flatten(2).median(2).values.view(*images.shape[:2], *[1] * (images.ndim - 2))
    return detail * (1.5 * typical / (variance + 1e-12)).clamp(max=1)
