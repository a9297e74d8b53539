"""Smooth registration of images to a template, by Gauss-Newton steps on a coarse grid."""

import torch
from torch import Tensor

from elsewise.networks.grids import averaged, blurred, coarser, enlarged, resampled, warped

_CELL_PIXELS = 3
_MAX_CELLS_A_SIDE = {2: 32, 3: 16}
# From coarse to fine: whether images have several pixels a cell, their blurs, and the steps taken.
_LEVELS = ((False, 4, 3), (False, 1, 4), (True, 1, 7))
_MAX_PIXELS_A_CELL = 4
_SWEEPS = 10
# Near the best on simulated slices and volumes. More holds a displacement short of the truth.
_STIFFNESS = 5.0


def displacement_sides(sides: tuple[int, ...]) -> list[int]:
    return coarser(sides, max(_CELL_PIXELS, max(sides) / _MAX_CELLS_A_SIDE[len(sides)]))


def registered(images: Tensor, template: Tensor) -> Tensor:
    """The displacement ψ on a coarse grid for which `warped(images, ψ)` is most like `template`.

    With e the warped image less the template, and G the template's gradient, a step δ minimises
    (e + G·δ)² + λ|ψ + δ − ψ̄|² in each cell, where ψ̄ is the neighbours' mean (Horn and Schunck
    1981). It needs no gradient descent, so a new case is registered in a few milliseconds.
    """
    sides = tuple(images.shape[2:])
    cells, axes = displacement_sides(sides), len(sides)
    displacement = images.new_zeros(len(images), axes, *cells)
    for is_fine, blurs, steps in _LEVELS:
        # Cells of unequal numbers of pixels would put a ripple into the displacement.
        pixels_a_cell = min(_MAX_PIXELS_A_CELL, round(max(sides) / max(cells))) if is_fine else 1
        level = [pixels_a_cell * count for count in cells]
        moving, fixed = (blurred(resampled(part, level), blurs) for part in (images, template))
        spacing = [2 / side for side in level]
        gradient = torch.stack(torch.gradient(fixed, spacing=spacing, dim=[*range(2, 2 + axes)]), 1)
        curvature = averaged((gradient[:, :, None] * gradient[:, None]).sum(3).flatten(1, 2), cells)
        curvature = curvature[0].movedim(0, -1).unflatten(-1, (axes, axes))
        stiffness = _STIFFNESS * curvature.diagonal(0, -2, -1).mean() + 1e-9
        inverse = torch.linalg.inv(curvature + stiffness * torch.eye(axes).to(curvature))
        curvature, inverse = (
            part.movedim((-2, -1), (0, 1)).contiguous() for part in (curvature, inverse)
        )
        for _ in range(steps):
            miss = warped(moving, enlarged(displacement, level)) - fixed
            pull = _times(curvature, displacement) - averaged(
                (gradient * miss[:, None]).sum(2), cells
            )
            for _ in range(_SWEEPS):
                displacement = _times(inverse, pull + stiffness * blurred(displacement))
    return displacement


def inverted(displacement: Tensor) -> Tensor:
    """The φ that undoes it: the fixed point of φ(y) = −ψ(y + φ(y))."""
    inverse = -displacement
    for _ in range(4):
        inverse = -warped(displacement, inverse)
    return inverse


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Matrices of shape (axes, axes, *cells), times each image's vector in each cell."""
    return (matrices * vectors[:, None]).sum(2)
