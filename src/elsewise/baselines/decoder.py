"""Decoder BCD (Subramanian et al. 2022): BCD Nets behind a linear decoder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from elsewise.baselines.variational import Draws, VariationalDag
from elsewise.data.kinds import as_numbers
from elsewise.errors import InputError, check_count, check_known
from elsewise.progress import progress_bar
from elsewise.randomness import torch_generator
from elsewise.stats.descent import adam_steps
from elsewise.training.devices import without_autocast

_MAX_CONDITIONS, _MAX_LATENTS = 1000, 30
# Hours of training, and 200 times what the paper takes.
_MAX_STEPS = 1_000_000


@dataclass(frozen=True)
class DecoderBCD:
    """Settings of Decoder BCD, a published baseline. Pass them as `method` to `discover_latent`.

    Args:
        order: Every latent variable, causes first. None learns the order.
        covariance: Their true covariance without experiments, to supervise with a KL term.
        fixed_weights: Causes by effects, NaN where a weight is to be learned. It needs `order`.
        steps: How many steps Adam takes.
        learning_rate: Adam's learning rate.

    >>> from elsewise.simulate.latent import chain_problem
    >>> problem = chain_problem()
    >>> method = ew.DecoderBCD(order=["z0", "z1", "z2"], steps=20)
    >>> ew.discover_latent(
    ...     problem.x, intervened=problem.intervened, values=problem.values, method=method
    ... ).method
    'decoder-bcd'
    """

    order: Sequence[str] | None = None
    covariance: pd.DataFrame | None = None
    fixed_weights: pd.DataFrame | None = None
    steps: int = 5000
    learning_rate: float = 0.002

    def __post_init__(self) -> None:
        check_count(self.steps, "steps", maximum=_MAX_STEPS)
        rate = self.learning_rate
        if not (isinstance(rate, int | float | np.number) and 0 < rate < math.inf):
            raise InputError(f"learning_rate must be a positive number, not {rate!r}.")
        if self.order is not None and not hasattr(self.order, "__len__"):
            raise InputError(f"order must be a list of names, causes first, not {self.order!r}.")


class Problem(Protocol):
    """Observations, and the experiments behind them, as `Experiments` describes them."""

    x: np.ndarray
    names: list[str]
    was_set: np.ndarray
    values: np.ndarray

    @property
    def conditions(self) -> np.ndarray: ...


class Fit(NamedTuple):
    """For each problem: drawn weights (draws, d, d), noise scales (draws, d), and the decoder."""

    weights: np.ndarray
    scales: np.ndarray
    decoder: np.ndarray


class _ConditionMoments(NamedTuple):
    """Sums over the rows of each (problem, condition), divided by the number of entries in x.

    Attributes:
        free: (d,) one where the condition leaves a variable alone, else zero.
        rows: The number of rows.
        value_scatter: (d, d) VᵀV, where V has the set values and zeros elsewhere.
        cross: (d, D) VᵀX.
        squares: The mean of X², for each problem as a whole.
    """

    free: Tensor
    rows: Tensor
    value_scatter: Tensor
    cross: Tensor
    squares: Tensor


@without_autocast
@torch.inference_mode(False)
def fit_decoder_bcd(
    problems: Sequence[Problem],
    settings: Sequence[DecoderBCD],
    seed: int,
    watch: Callable[[int, Callable[[int], Fit]], None] | None = None,
) -> Fit:
    """Problems of one size and one kind of settings, side by side. `watch` sees every step."""
    names, steps = problems[0].names, settings[0].steps
    moments = _moments(problems)
    orders = _orders(settings, names)
    fixed = _fixed_weights(settings, names, orders)
    covariance = _covariances(settings, names)
    generator = torch_generator(seed, "decoder-bcd")
    posterior = VariationalDag(len(problems), len(names), generator, orders, fixed)
    shape = (len(problems), 1, *moments.cross.shape[2:])
    start = torch.randn(shape, generator=generator, dtype=torch.float32)
    decoder = torch.nn.Parameter(start / len(names) ** 0.5)
    parameters: list[Tensor] = [*posterior.parameters(), decoder]
    rates = dict.fromkeys(parameters, settings[0].learning_rate)

    def loss() -> Tensor:
        draws = posterior(1)
        total = _squared_error(draws, decoder, moments).sum()
        if covariance is not None:
            total = total + _divergence(draws, covariance).sum()
        if not total.isfinite():
            raise InputError("decoder-bcd diverged. Lower its learning_rate, or scale x down.")
        return total

    @torch.no_grad()
    def snapshot(count: int) -> Fit:
        draws = posterior(count)
        return Fit(
            draws.weights.double().numpy(),
            draws.log_scales.exp().double().numpy(),
            decoder[:, 0].double().numpy(),
        )

    with progress_bar("Fitting Decoder BCD") as report:
        for step in adam_steps(loss, rates, steps, decay=0):
            report(step / steps)
            if watch:
                watch(step, snapshot)
    return snapshot(1000)


def _squared_error(draws: Draws, decoder: Tensor, moments: _ConditionMoments) -> Tensor:
    """Each problem's mean squared error in x, in closed form over rows and noise.

    In a condition whose cut graph has weights W, a row decodes to (v + ε) T with
    T = (I − W)⁻¹ decoder. So Σ E‖x − (v + ε) T‖² = ‖X‖² + ⟨T, VᵀV T − 2 VᵀX⟩ + n Σⱼ σⱼ² ‖Tⱼ‖²,
    where j runs over the variables that were not set.
    """
    identity = torch.eye(moments.free.shape[-1], dtype=torch.float64)
    cut_weights = draws.weights * moments.free[:, :, None]
    to_x = torch.linalg.solve(identity - cut_weights, decoder.double().expand_as(moments.cross))
    variances = moments.rows[..., None] * moments.free * (2 * draws.log_scales).exp()
    from_noise = variances[..., None] * to_x**2
    from_values = to_x * (moments.value_scatter @ to_x - 2 * moments.cross)
    return moments.squares + (from_values + from_noise).sum((1, 2, 3))


def _divergence(draws: Draws, truth: Tensor) -> Tensor:
    """KL(learned ‖ true) between the observational Gaussians."""
    variables = truth.shape[1]
    total_effects = torch.linalg.inv(torch.eye(variables, dtype=truth.dtype) - draws.weights[:, 0])
    root = draws.log_scales[:, 0, :, None].exp() * total_effects
    trace = (root * torch.linalg.solve(truth, root.mT).mT).sum((1, 2))
    return (trace - variables + truth.logdet()) / 2 - draws.log_scales[:, 0].sum(1)


def _moments(problems: Sequence[Problem]) -> _ConditionMoments:
    """Problems with fewer conditions than the rest are padded with zeros."""
    each = [_problem_moments(problem) for problem in problems]
    return _ConditionMoments(
        pad_sequence([moments.free for moments in each], batch_first=True),
        pad_sequence([moments.rows for moments in each], batch_first=True),
        pad_sequence([moments.value_scatter for moments in each], batch_first=True),
        pad_sequence([moments.cross for moments in each], batch_first=True),
        torch.stack([moments.squares for moments in each]),
    )


def _problem_moments(problem: Problem) -> _ConditionMoments:
    conditions = problem.conditions
    if np.isnan(problem.values[problem.was_set]).any():
        raise InputError(
            "decoder-bcd needs the value of every intervention. Pass values=, or use the "
            "default method."
        )
    if conditions.max() >= _MAX_CONDITIONS or len(problem.names) > _MAX_LATENTS:
        raise InputError(
            f"decoder-bcd takes at most {_MAX_LATENTS} variables and {_MAX_CONDITIONS} sets "
            "of targets. Use the default method."
        )
    x = problem.x.reshape(len(problem.x), -1).astype(float)
    free, counts, value_scatter, cross = [], [], [], []
    for condition in np.unique(conditions):
        rows = conditions == condition
        values = np.nan_to_num(problem.values[rows])
        free.append(~problem.was_set[rows][0])
        counts.append(rows.sum() / x.size)
        value_scatter.append(values.T @ values / x.size)
        cross.append(values.T @ x[rows] / x.size)
    parts = (free, counts, value_scatter, cross, np.mean(x**2))
    return _ConditionMoments._make(torch.tensor(np.array(part, float)) for part in parts)


def _orders(settings: Sequence[DecoderBCD], names: list[str]) -> Tensor | None:
    orders = []
    for setting in settings:
        if setting.order is None:
            return None
        check_known(setting.order, names, "the latent variables, but is in order")
        if sorted(setting.order) != names:
            raise InputError("order must name every latent variable once.")
        orders.append([names.index(name) for name in setting.order])
    return torch.tensor(orders)


def _fixed_weights(
    settings: Sequence[DecoderBCD], names: list[str], orders: Tensor | None
) -> Tensor | None:
    fixed = _matrices([setting.fixed_weights for setting in settings], names, "fixed_weights")
    if fixed is None:
        return None
    refusal = InputError("fixed_weights needs an order, and may hold only edges that follow it.")
    if orders is None:
        raise refusal
    for weights, order in zip(fixed, orders, strict=True):
        if weights[order][:, order].nan_to_num().tril().any():
            raise refusal
    return fixed


def _covariances(settings: Sequence[DecoderBCD], names: list[str]) -> Tensor | None:
    matrices = _matrices([setting.covariance for setting in settings], names, "covariance")
    if matrices is None:
        return None
    if not torch.allclose(matrices, matrices.mT) or torch.linalg.cholesky_ex(matrices).info.any():
        raise InputError("covariance must be symmetric and positive definite.")
    return matrices


def _matrices(frames: list[pd.DataFrame | None], names: list[str], option: str) -> Tensor | None:
    if frames[0] is None:
        return None
    matrices = []
    for frame in frames:
        if (
            not isinstance(frame, pd.DataFrame)
            or sorted(frame.index) != names
            or sorted(frame.columns) != names
        ):
            raise InputError(
                f"{option} must be a DataFrame with the latent variables as rows and columns."
            )
        cells = pd.Series(frame.loc[names, names].to_numpy().ravel())
        matrices.append(as_numbers(option, cells))
        if np.isinf(matrices[-1]).any():
            raise InputError(f"{option} holds infinity. Replace it.")
    return torch.tensor(np.array(matrices)).float().view(-1, len(names), len(names))
