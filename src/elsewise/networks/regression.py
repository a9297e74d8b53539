"""A small regression network, fitted by Gauss-Newton steps with its own evidence-based prior.

With a hundred or so weights, Levenberg-Marquardt converges in tens of steps, and MacKay's
(1992) re-estimation of the prior precisions switches off what the rows do not support.
"""

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn

from elsewise.stats.ridge import Prior, learned_precisions

_WEIGHT_BUDGET = 320
_CHUNK = 32_768


class RegressionNetwork(nn.Module):
    """bias + linear·x + curve·x² + outer·√(1 + (inner·warp(x) + offset)²), in one weight vector.

    Every term continues in a straight line beyond the training rows.

    Once fitted it is used as its tangent in the weights, c₀·f(x) + ∂f/∂w(x)·c, which is linear in
    the `coefficients` c. Those can be refitted and drawn in closed form (Immer et al. 2021).
    """

    name = "network"
    searched_dof = 2.0
    coefficients: Tensor
    weights: Tensor
    precisions: Tensor
    median: Tensor
    width: Tensor
    limits: Tensor

    def __init__(self, inputs: int, units: int, *, shrink_slopes: bool) -> None:
        super().__init__()
        self.inputs, self.first_shrunk = inputs, 1 if shrink_slopes else 1 + inputs
        self.units = min(units, max(3, _WEIGHT_BUDGET // (inputs + 2))) if inputs else 0
        self.sizes = [1, inputs, self.units, self.units, inputs, self.units * inputs]
        self.register_buffer("weights", torch.zeros(sum(self.sizes), dtype=torch.float64))
        self.register_buffer("precisions", torch.full_like(self.weights, 0.2))
        self.register_buffer("median", torch.zeros(inputs, dtype=torch.float64))
        self.register_buffer("width", torch.ones(inputs, dtype=torch.float64))
        self.register_buffer("limits", torch.zeros(2, inputs, dtype=torch.float64))
        self.register_buffer("coefficients", self.weights.new_zeros(1 + len(self.weights)))
        self.precisions[0], self.coefficients[0] = 1e-3, 1

    @property
    def is_bent(self) -> bool:
        return bool(self.weights[1 + self.inputs :].any())

    is_found = is_bent

    def bend(self, x: Tensor, generator: Generator | None) -> None:
        """Switch on the curved terms, with the hidden units spread over where the rows lie."""
        low, self.median, high = x.quantile(x.new_tensor([0.16, 0.5, 0.84]), dim=0)
        self.width = torch.where(high > low, (high - low).clamp(min=0.2), 2.0)
        self.limits = torch.stack([x.amin(0), x.amax(0)])
        _, _, outer, offset, _, inner = self.weights.split(self.sizes)
        inner.normal_(0, 1 / self.inputs**0.5, generator=generator)
        anchors = self._warped(x[torch.randint(len(x), (self.units,), generator=generator)])
        offset.copy_(-(inner.view(self.units, -1) * anchors).sum(1))
        outer.normal_(0, 0.01, generator=generator)
        self.precisions[self.first_shrunk :] = 1.0

    def forward(self, x: Tensor) -> Tensor:
        share, step = self.coefficients[0], self.coefficients[1:]
        if not step.any():
            return share * self.at_weights(x)
        bias, linear, outer, _, curve, _ = (share * self.weights + step).split(self.sizes)
        straight = bias + x @ linear
        if not self.is_bent:
            return straight
        _, _, _, offset_step, _, inner_step = step.float().split(self.sizes)
        parts = []
        for chunk in x.split(_CHUNK):
            drive, hidden = self._hidden(warped := self._warped(chunk))
            moved = torch.addmm(offset_step, warped, inner_step.view(self.units, -1).T)
            turned = moved.mul_(drive).div_(hidden) @ self.weights.split(self.sizes)[2].float()
            parts.append(self._squares(chunk) @ curve + hidden @ outer.float() + turned)
        return straight + torch.cat(parts)

    def columns(self, x: Tensor) -> Tensor:
        """What the `coefficients` multiply."""
        return torch.column_stack([self.at_weights(x), self.jacobian(x)])

    def prior(self) -> Prior:
        """That of the curved terms' weights themselves. A line is fitted beside them."""
        root = self.precisions.rsqrt().diag()[:, 1 + self.inputs :]
        fixed = torch.cat([self.weights.new_ones(1), -self.weights])
        groups = torch.zeros(root.shape[1], dtype=torch.long)
        return Prior(fixed, nn.functional.pad(root, (0, 0, 1, 0)), groups)

    def at_weights(self, x: Tensor) -> Tensor:
        bias, linear, outer, _, curve, _ = self.weights.split(self.sizes)
        straight = bias + x @ linear
        if not self.is_bent:
            return straight
        return straight + torch.cat(
            [
                self._squares(chunk) @ curve + self._hidden(self._warped(chunk))[1] @ outer.float()
                for chunk in x.split(_CHUNK)
            ]
        )

    def jacobian(self, x: Tensor) -> Tensor:
        """Of the output by the weights in use, which come first in `weights`."""
        straight = torch.cat([x.new_ones(len(x), 1), x], 1)
        if not self.is_bent:
            return straight
        warped = self._warped(x)
        drive, hidden = self._hidden(warped)
        slope = drive / hidden * self.weights.split(self.sizes)[2].float()
        by_input = (slope[:, :, None] * warped[:, None, :]).flatten(1)
        return torch.cat([straight.float(), hidden, slope, self._squares(x).float(), by_input], 1)

    def prior_groups(self) -> Tensor:
        """Weights that share a precision. Each input has its own, so that idle ones fade."""
        shared = torch.repeat_interleave(torch.arange(4), torch.tensor(self.sizes[:4]))
        by_input = torch.arange(self.inputs)
        return torch.cat([shared, 4 + by_input, 4 + self.inputs + by_input.repeat(self.units)])

    def _squares(self, x: Tensor) -> Tensor:
        inside = x.clamp(self.limits[0], self.limits[1])
        return inside * (2 * x - inside)

    def _warped(self, x: Tensor) -> Tensor:
        # Long tails would otherwise squeeze most rows into one end of every unit. This is
        # asinh, written out because PyTorch's is several times slower.
        standard = ((x - self.median) / (2 * self.width)).clamp(-1e6, 1e6).float()
        return 4 * (standard.abs() + (1 + standard**2).sqrt()).log().copysign(standard)

    def _hidden(self, warped: Tensor) -> tuple[Tensor, Tensor]:
        _, _, _, offset, _, inner = self.weights.float().split(self.sizes)
        drive = torch.addmm(offset, warped, inner.view(self.units, -1).T)
        return drive, drive.square().add_(1).sqrt_()


class GaussNewton:
    """Damped steps on one network. `output` is its current value on the rows `x`."""

    def __init__(self, network: RegressionNetwork, x: Tensor) -> None:
        self.network, self.x = network, x
        self.output = network.at_weights(x)
        self.damping = 1e-3 * len(x) if network.is_bent else 1e-9
        self.occam_factor = 0.0

    def step(
        self, loss: Callable[[Tensor], Tensor], slope: Tensor, curvature: Tensor, adapt: bool
    ) -> None:
        """Lower the summed `loss` of the output, given its first two derivatives in each row."""
        jacobian = self.network.jacobian(self.x)
        size = jacobian.shape[1]
        weights, precisions = self.network.weights[:size], self.network.precisions[:size]
        gradient = (slope.to(jacobian) @ jacobian).double()
        jacobian *= curvature.sqrt().to(jacobian)[:, None]
        hessian = (jacobian.T @ jacobian).double()
        # Rounding in float32 could leave the matrix slightly indefinite.
        hessian.diagonal().mul_(1 + 10 * torch.finfo(jacobian.dtype).eps * size**0.5)
        self._weigh_evidence(hessian, weights, precisions, adapt and self.network.is_bent)
        before, start = loss(self.output) + precisions @ weights**2 / 2, weights.clone()
        for _ in range(8):
            factor, failed = torch.linalg.cholesky_ex(
                hessian + torch.diag(precisions + self.damping)
            )
            if not failed:
                move = torch.cholesky_solve((gradient + precisions * start)[:, None], factor)[:, 0]
                weights.copy_(start - move)
                output = self.network.at_weights(self.x)
                if loss(output) + precisions @ weights**2 / 2 <= before + 1e-9:
                    self.output, self.damping = output, self.damping / 4
                    return
            self.damping = max(self.damping * 6, 1e-2)
        weights.copy_(start)
        self.damping = min(self.damping, float(hessian.diagonal().max()))

    def _weigh_evidence(
        self, hessian: Tensor, weights: Tensor, precisions: Tensor, adapt: bool
    ) -> None:
        """Laplace's approximation, with H the Hessian of the loss and A = diag(precisions):

            Occam factor = (log|H + A| − log|A| + wᵀAw) / 2

        To `adapt` moves the precisions half of the way to those of the best evidence.
        """
        factor, failed = torch.linalg.cholesky_ex(hessian + torch.diag(precisions))
        if failed:
            return
        volume = 2 * factor.diagonal().log().sum() - precisions.log().sum()
        self.occam_factor = float(volume + precisions @ weights**2) / 2
        if adapt:
            groups = self.network.prior_groups()
            determined = 1 - precisions * torch.cholesky_inverse(factor).diagonal()
            estimate = learned_precisions(determined, weights**2, groups)
            # Offsets only place the units: shrinking them would pile all units on the median.
            estimate = torch.where(groups == 3, 0.25, estimate).clamp(1e-3, 1e4)
            first = self.network.first_shrunk
            precisions[first:] = (precisions * estimate).sqrt()[first:]
