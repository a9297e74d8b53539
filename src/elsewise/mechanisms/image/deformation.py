"""What the parents do to cases that are all warped copies of one template, such as scans."""

import torch
from torch import Tensor, nn

from elsewise.mechanisms.image.look import Look
from elsewise.networks.encoders import VALUES_A_CHUNK
from elsewise.networks.grids import blurred, enlarged, warped, white_noise
from elsewise.networks.registration import displacement_sides, inverted, registered
from elsewise.randomness import torch_generator
from elsewise.stats.least_squares import least_squares, with_intercept
from elsewise.training.budget import Budget, Clock

_TRIAL_CASES, _TEMPLATE_CASES = 16, 64
_MAX_WEIGHTS = 2**24


class Deformation(nn.Module):
    """A deformable template whose shape and shading follow the parents (Dalca et al. 2019).

        image(z + ψ(z)) ≈ template(z) + shading(z; parents),   ψ = the case's own + shift(parents)

    Both effects are regressions on the parents, in the template's coordinates. They reach a case
    through its own registration, so they land on its anatomy and keep it sharp.
    """

    template: Tensor
    shift: Tensor
    shading: Tensor
    is_used: Tensor

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.sides = shape[1:]
        cells = (len(self.sides), *displacement_sides(self.sides))
        self.register_buffer("template", torch.zeros(1, *shape))
        self.register_buffer("shift", torch.zeros(2 * features, *cells))
        self.register_buffer("shading", torch.zeros(2 * features, *shape))
        self.register_buffer("is_used", torch.tensor(False))

    @staticmethod
    def can_hold(shape: tuple[int, ...], features: int) -> bool:
        return min(shape[1:]) >= 12 and 0 < 2 * features * torch.Size(shape).numel() <= _MAX_WEIGHTS

    def fit(self, images: Tensor, features: Tensor, budget: Budget) -> None:
        """It stays unused unless the cases differ from each other by warps."""
        min_cases = 10 * (1 + features.shape[1])
        # The rows may be sorted, and the template and a short budget take only the first.
        order = torch.randperm(len(images), generator=torch_generator(0))
        images, features = images[order], features[order]
        if len(images) < min_cases or not _are_warped_copies(images[: 3 * _TRIAL_CASES]):
            return
        self.template = _template(images[:_TEMPLATE_CASES], rounds=2)
        displacement, aligned = _aligned(images, self.template, budget.clock(), at_least=min_cases)
        features = features[: len(aligned)]
        terms = _terms(features)
        if not _squares_matter(features, displacement, aligned):
            terms[:, features.shape[1] :] = 0
        self.shift = _without_chance_warps(*_regression(terms, displacement))
        slopes, variances, residuals = _regression(terms, aligned)
        self.shading = _shrunk(slopes, variances, residuals)
        self.is_used.fill_(True)

    def forward(self, images: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """The same cases with the features `new`. Sensor noise stays where it is."""
        step = _terms(new) - _terms(old)
        displacement, shift = (
            registered(images, self.template),
            torch.tensordot(step, self.shift, 1),
        )
        before, after = (inverted(field) for field in (displacement, displacement + shift))
        movement = enlarged(-warped(shift, after), self.sides)
        noise = white_noise(
            images - warped(self.template, enlarged(before, self.sides), sharp=True)
        )
        shading = warped(torch.tensordot(step, self.shading, 1), enlarged(after, self.sides))
        return warped(images - noise, movement, sharp=True) + noise + shading

    def look(self, features: Tensor) -> Look:
        """The same for a case that is taken to lie as the template does."""
        channels, terms = self.template.shape[1], _terms(features)
        line = features.new_tensor([0, 1]).repeat(channels, 1)
        return Look(
            knots=line,
            black=line[:, :1],
            curves=line.repeat(len(features), 1, 1),
            warp=torch.tensordot(terms, self.shift, 1),
            shading=torch.tensordot(terms, self.shading, 1),
        )


def _terms(features: Tensor) -> Tensor:
    """The features and their squares, which go on in a straight line beyond the data."""
    inside = features.clamp(-2, 2)
    return torch.cat([features, inside * (2 * features - inside)], 1)


def _template(images: Tensor, rounds: int) -> Tensor:
    """The mean of the images once they are registered to it, which each round sharpens."""
    template = images.mean(0, keepdim=True)
    for _ in range(rounds):
        template = _aligned(images, template)[1].mean(0, keepdim=True)
    return template


def _aligned(
    images: Tensor, template: Tensor, clock: Clock | None = None, at_least: int = 0
) -> tuple[Tensor, Tensor]:
    displacements, aligned = [], []
    for chunk in images.split(max(1, VALUES_A_CHUNK // template.numel())):
        displacements.append(registered(chunk, template))
        aligned.append(warped(chunk, enlarged(displacements[-1], images.shape[2:]), sharp=True))
        done = sum(map(len, aligned))
        if clock is not None and clock.has_run_out(done) and done >= at_least:
            break
    return torch.cat(displacements), torch.cat(aligned)


def _are_warped_copies(images: Tensor) -> bool:
    """Whether a warp of the template leaves of a held-out case under half what a blend does.

    Both are blurred, so that noise neither counts nor seems to go away under interpolation.
    """
    count = min(_TRIAL_CASES, len(images) // 4)
    held_out, others = images[:count], images[count:]
    template = _template(others, rounds=1)
    displacement = enlarged(inverted(_aligned(held_out, template)[0]), images.shape[2:])
    by_warp = blurred(held_out - warped(template, displacement, sharp=True)).flatten(1).T
    basis, cases = (blurred(part - template).flatten(1).T for part in (others[:count], held_out))
    by_blend = cases - basis @ least_squares(basis.double(), cases).to(basis)
    return bool(by_warp.square().mean() < by_blend.square().mean() / 2)


def _regression(terms: Tensor, fields: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slopes; each term's sampling variance for a unit of residual variance; the residuals."""
    design = with_intercept(terms.double())
    projection = least_squares(design, torch.eye(len(design))).to(fields)
    weights = torch.tensordot(projection, fields, 1)
    residuals = fields - torch.tensordot(design.to(fields), weights, 1)
    return weights[1:], projection[1:].square().sum(1), residuals


def _squares_matter(features: Tensor, *fields: Tensor) -> bool:
    """Whether some square's slopes are, on average, twice as large as chance would make them."""
    is_continuous = torch.tensor([len(column.unique()) > 2 for column in features.T])
    for field in fields:
        slopes, variances, residuals = _regression(_terms(features), field)
        ratios = slopes.square().flatten(1).mean(1) / (
            variances * residuals.square().mean() + 1e-20
        )
        if (ratios[features.shape[1] :][is_continuous] > 2).any():
            return True
    return False


def _shrunk(slopes: Tensor, variances: Tensor, residuals: Tensor) -> Tensor:
    """James-Stein: a slope loses the share of its neighbourhood's energy that chance explains."""
    chance = torch.tensordot(variances[:, None], residuals.square().mean(0, keepdim=True), 1)
    share = blurred(chance, 2) / (blurred(slopes.square(), 2) + 1e-20)
    return slopes * (1 - share).clamp(min=0)


def _without_chance_warps(slopes: Tensor, variances: Tensor, residuals: Tensor) -> Tensor:
    """Slopes b, less the part that comes from cases' own warps following a parent by chance.

    That part is Rᵀc, with R the residual fields and c ~ N(0, variance / n). The true slopes are
    taken as N(0, τ²(z)), with τ² their own local energy. So places with no effect reveal c, and c
    cleans the others. Each round solves for c given τ², and then updates τ².
    """
    fields, cleaned = residuals.flatten(1).double(), slopes.clone()
    for term in variances.gt(1e-12).nonzero()[:, 0]:
        basis = fields * (variances[term] / len(fields)).sqrt()
        floor = 0.05 * basis.square().sum(0).mean() + 1e-20
        for _ in range(8):
            energy = blurred(cleaned[term][None].square(), 2).flatten() + floor
            # Neighbouring cells are far from independent evidence.
            weighted = basis / (10 * energy)
            gram = weighted @ basis.T + torch.eye(len(basis))
            chance = torch.linalg.solve(gram, weighted @ slopes[term].flatten().double()) @ basis
            cleaned[term] = slopes[term] - chance.view_as(slopes[term])
        # Where nothing stands out from chance, what is left is error.
        energy = blurred(cleaned[term][None].square())[0]
        cleaned[term] *= energy / (energy + 0.1 * basis.square().sum(0).view_as(energy) + 1e-20)
    return cleaned
