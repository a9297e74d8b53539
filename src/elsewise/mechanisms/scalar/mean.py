"""The mean of a value given its parents: a line, and a blend of curved forms beyond it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor, nn

from elsewise.mechanisms.variants import balanced
from elsewise.networks.regression import RegressionNetwork
from elsewise.stats.gaussian_process import GaussianProcess
from elsewise.stats.mars import ProductTerms
from elsewise.stats.ridge import Levels, Line, Ridge
from elsewise.stats.stacking import stacking_weights
from elsewise.training.stage import clearly_lower

Form = RegressionNetwork | ProductTerms | GaussianProcess

# A curve is followed for about this share of an input's range beyond it.
_REACH = 0.25
_STANDARD_ERRORS_TO_BEND = 1.25
_MIN_SHARE = 0.1
_MAX_LEVERAGE = 0.95
# Set so that conditional effects are covered, on the studies in docs/benchmarks.md.
_DOF_A_SEARCHED_SETTING = 4


@dataclass
class WeightedProblem:
    """A weighted least-squares problem.

    Attributes:
        pooled: The parents with many levels.
        groups: Rows that share some of their noise. Its effect is allowed for, and not kept.
    """

    x: Tensor
    pooled: list[Levels]
    y: Tensor
    root_weight: Tensor
    groups: Levels | None = None

    def line(self) -> Line:
        categories = [*self.pooled, *([self.groups] if self.groups else [])]
        return Line(self.x, categories, self.root_weight, self.y * self.root_weight)

    def level_effects(self, line: Line) -> Tensor:
        """What the pooled parents and the groups add to each row."""
        coefficients = line.ridge.coefficients
        return sum((coefficients[places] for places in line.places), torch.zeros_like(self.y))


class Mean(nn.Module):
    """line·x + the levels' effects + Σ forms(x).

    Far beyond the training rows it follows the best straight line. A curve's last slope rests on
    a few rows, and followed far it would magnify their noise.

    One form is the network of the mechanism's `LocationScale`, which holds its weights.
    """

    line: Tensor
    far_slopes: Tensor
    limits: Tensor
    reach: Tensor

    def __init__(self, inputs: int, levels: Sequence[int]) -> None:
        super().__init__()
        self.sizes = [1, inputs, *levels]
        self.terms, self.process = ProductTerms(inputs), GaussianProcess(inputs)
        endless = torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64)
        self.register_buffer("line", torch.zeros(sum(self.sizes), dtype=torch.float64))
        self.register_buffer("far_slopes", torch.zeros(inputs, dtype=torch.float64))
        self.register_buffer("limits", endless.repeat(1, inputs))
        self.register_buffer("reach", torch.ones(inputs, dtype=torch.float64))

    def forms(self, network: RegressionNetwork) -> list[Form]:
        return [network, self.terms, self.process]

    def forward(self, x: Tensor, codes: Sequence[Tensor], network: RegressionNetwork) -> Tensor:
        intercept, slopes, *effects = self.line.split(self.sizes)
        total, near = intercept.expand(len(x)), x.clamp(self.limits[0], self.limits[1])
        if not torch.equal(near, x):
            near = near + self.reach * ((x - near) / self.reach).tanh()
            total = total + (x - near) @ self.far_slopes
        total = total + near @ slopes
        for effect, code in zip(effects, codes, strict=True):
            total = total + effect[code]
        for form in self.forms(network):
            if form.coefficients.any():
                total = total + form(near)
        return total

    def cover(self, x: Tensor) -> None:
        self.limits = torch.stack([x.amin(0), x.amax(0)])
        self.reach = (_REACH * (self.limits[1] - self.limits[0])).clamp(min=1e-6)

    def search(self, problem: WeightedProblem, tick: Callable[[], None]) -> None:
        """Find the shapes of the forms. Their coefficients are left to `Blend`."""
        line, weight = problem.line(), problem.root_weight
        self.terms.search(problem.x, problem.y - problem.level_effects(line), weight, tick)
        left = line.residuals((problem.y * weight)[:, None])[:, 0] / weight
        self.process.search(problem.x, left, weight, tick)

    def shift(self, coefficients: Tensor) -> None:
        """Add an intercept and slopes."""
        self.line[: len(coefficients)] += coefficients
        self.far_slopes += coefficients[1:]


class _FormFit:
    """One form beside the line. With M the line's residual maker, β = (FᵀMF + Λ)⁻¹ FᵀMy."""

    def __init__(
        self, form: Form, problem: WeightedProblem, line: Line, line_leverage: Tensor
    ) -> None:
        self.form, self.prior, weight = form, form.prior(), problem.root_weight
        self.columns = form.columns(problem.x).double() * weight[:, None]
        features = self.columns @ self.prior.root
        y = problem.y * weight - self.columns @ self.prior.fixed
        self.features, left = line.residuals(features), line.residuals(y[:, None])[:, 0]
        gram, dof = features.T @ self.features, len(y) - int((~line.is_learned).sum())
        self.ridge = Ridge.by_evidence(
            (gram + gram.T) / 2, features.T @ left, float(y @ left), dof, self.prior.groups
        )
        self.residual = left - self.features @ self.ridge.coefficients
        own_leverage = (self.features @ self.ridge.inverse * self.features).sum(1)
        self.leverage = line_leverage + own_leverage
        # A fit's variance is in proportion to its degrees of freedom, and the search spent some.
        searched = _DOF_A_SEARCHED_SETTING * form.searched_dof
        self.inflation = math.sqrt(1 + searched / max(float(own_leverage.sum()), 1))

    def coefficients(self, moments: Tensor | None = None) -> Tensor:
        """One column, or one for each change in `moments`."""
        whitened = self.ridge.coefficients[:, None]
        if moments is not None:
            whitened = whitened + self.inflation * self.ridge.inverse @ moments
        return self.prior.fixed[:, None] + self.prior.root @ whitened


class Blend:
    """Each form is fitted by least squares, and they are averaged by how they predict each row
    when it is left out (Hansen and Racine 2012). That residual is r / (1 − leverage).
    """

    def __init__(self, mean: Mean, network: RegressionNetwork, problem: WeightedProblem) -> None:
        self.mean, self.problem, self.line = mean, problem, problem.line()
        self.forms, self.y = mean.forms(network), (problem.y * problem.root_weight)[:, None]
        leverage = self.line.leverage()
        self.fits = [
            _FormFit(form, problem, self.line, leverage) for form in self.forms if form.is_found
        ]
        # The first column of these is the line alone.
        self.residuals = torch.column_stack(
            [self.line.residuals(self.y), *(fit.residual for fit in self.fits)]
        )
        self.leverages = torch.column_stack([leverage, *(fit.leverage for fit in self.fits)])
        self.leverages.clamp_(0, _MAX_LEVERAGE)
        # Leaving a row out does not undo the search that it took part in.
        searched = self.y.new_tensor([0, *(fit.form.searched_dof for fit in self.fits)])
        self.left_out = self.residuals / (1 - self.leverages) * (1 + searched / len(self.y))
        self.shares = self._chosen_shares()
        shares = zip(self.fits, self.shares[1:], strict=True)
        self.curves = [fit.coefficients() * share for fit, share in shares]

    def apply(self) -> None:
        """Set the mean's coefficients."""
        line, far_slopes = self._lines(self.curves, self.y)
        for form in self.forms:
            form.coefficients.zero_()
        for fit, coefficients in zip(self.fits, self.curves, strict=True):
            fit.form.coefficients[: len(coefficients)] = coefficients[:, 0]
        self.mean.line, self.mean.far_slopes = line[: len(self.mean.line), 0], far_slopes[:, 0]

    def optimism(self) -> Tensor:
        """How many times larger each row's residual would be, had the row been new."""
        if self.problem.groups:
            # The leverage is then mostly that of the groups' effects, which are not kept.
            return torch.ones_like(self.problem.y)
        return 1 / (1 - self.leverages @ self.shares)

    def vary(
        self, multipliers: Tensor, generator: Generator | None
    ) -> tuple[dict[Tensor, Tensor], Tensor]:
        """For each column of ±1, the coefficients after a wild bootstrap (Wu 1986).

        Each draw also blends the forms anew, on half of the rows, and then keeps one of them. It
        gives each buffer's values, and the mean in each row, with the draws along the last axis.
        """
        count, residual = multipliers.shape[1], self.residuals @ self.shares
        # A residual lacks the share of its noise that the fit absorbed.
        absorbed = (self.leverages @ self.shares) * (
            residual * self.left_out.mv(self.shares)
        ).mean()
        restored = (residual**2 + absorbed.clamp(min=0)).sqrt().copysign(residual)
        errors = self._with_group_effects(restored)[:, None]
        noise = errors * balanced(multipliers, self.line.dense * self.line.root_weight * errors)
        halves = (self.left_out[side > 0].numpy() for side in multipliers.T)
        shares = torch.tensor(np.column_stack([stacking_weights(half) for half in halves]))
        shares[1:] = _one_form_a_draw(shares[1:], generator)
        curves = [
            fit.coefficients(fit.features.T @ noise + fit.ridge.prior_draws(count, generator))
            * share
            for fit, share in zip(self.fits, shares[1:], strict=True)
        ]
        line, far_slopes = self._lines(curves, self.y + noise)
        kept = len(self.mean.line)
        from_prior = self.line.ridge.prior_draws(count, generator) * self.line.is_learned[:, None]
        from_prior[kept:] = 0
        line += self.line.ridge.inverse @ from_prior
        line[kept:] = 0
        values = {self.mean.line: line[:kept], self.mean.far_slopes: far_slopes}
        for fit, coefficients in zip(self.fits, curves, strict=True):
            unused = len(fit.form.coefficients) - len(coefficients)
            values[fit.form.coefficients] = nn.functional.pad(coefficients, (0, 0, 0, unused))
        means = self.line.fitted(line) + self._curved(curves)
        return values, means / self.problem.root_weight[:, None]

    def _chosen_shares(self) -> Tensor:
        shares = torch.tensor(stacking_weights(self.left_out.numpy()))
        # A form with a slight share would cost more in queries than it gives.
        shares[shares < _MIN_SHARE] = 0
        shares /= shares.sum()
        blended, straight = (self.left_out @ shares) ** 2, self.left_out[:, 0] ** 2
        if clearly_lower(blended, straight, _STANDARD_ERRORS_TO_BEND):
            return shares
        return torch.eye(len(shares), dtype=torch.float64)[0]

    def _curved(self, curves: Sequence[Tensor]) -> Tensor:
        parts = (fit.columns @ curve for fit, curve in zip(self.fits, curves, strict=True))
        return sum(parts, torch.zeros_like(self.y))

    def _lines(self, curves: Sequence[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        """The line through what the curves leave, and the slopes of the one through everything."""
        slopes = self.line.coefficients(y)[1 : self.line.sizes[0]]
        return self.line.coefficients(y - self._curved(curves)), slopes

    def _with_group_effects(self, residual: Tensor) -> Tensor:
        if not self.problem.groups:
            return residual
        effects = self._lines(self.curves, self.y)[0][self.line.places[-1], 0]
        return residual + effects * self.problem.root_weight


def _one_form_a_draw(shares: Tensor, generator: Generator | None) -> Tensor:
    """Each column's total goes to one row, drawn by its share.

    Two forms with independent errors differ by about twice the error of their mean, so the draws
    then spread by as much as the blend is off. A bootstrap alone sees no error in a form's shape.
    """
    if len(shares) < 2:
        return shares
    chosen = (shares.T + 1e-300).multinomial(1, generator=generator).T
    return torch.zeros_like(shares).scatter(0, chosen, shares.sum(0, keepdim=True))
