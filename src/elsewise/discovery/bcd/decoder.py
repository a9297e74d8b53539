"""Decoder BCD (Subramanian et al. 2022), for comparison with the default method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from elsewise.discovery.bcd.variational import Draws, VariationalDag
from elsewise.errors import InputError, check_count, check_known
from elsewise.latent.experiments import Experiments
from elsewise.progress import progress_bar
from elsewise.randomness import seeded

_MAX_CONDITIONS, _MAX_HIDDEN = 1000, 30


@dataclass(frozen=True)
class DecoderBCD:
    """Settings for `discover_latent(..., method=DecoderBCD(...))`.

    Attributes:
        order: The hidden variables, causes first. None learns it.
        covariance: Their true observational covariance, to supervise with a KL term.
        fixed_weights: Causes by effects, NaN where a weight is to be learned.
    """

    order: Sequence[str] | None = None
    covariance: pd.DataFrame | None = None
    fixed_weights: pd.DataFrame | None = None
    steps: int = 5000
    learning_rate: float = 0.002


class Fit(NamedTuple):
    """For each problem: drawn weights (draws, d, d), noise scales (draws, d), and the decoder."""

    weights: np.ndarray
    scales: np.ndarray
    decoder: np.ndarray


def fit_decoder_bcd(
    problems: Sequence[Experiments],
    settings: Sequence[DecoderBCD],
    seed: int,
    watch: Callable[[int, Callable[[int], Fit]], None] | None = None,
) -> Fit:
    """Problems of one size and one kind of settings, side by side. `watch` sees every step."""
    names, first = problems[0].names, settings[0]
    check_count(first.steps, "steps")
    free, counts, value_scatter, cross, squares = _statistics(problems)
    orders = (
        None
        if first.order is None
        else torch.tensor([_positions(own.order or (), names) for own in settings])
    )
    fixed, truth = (
        _matrices([getattr(own, option) for own in settings], names, option)
        for option in ("fixed_weights", "covariance")
    )
    if fixed is not None and (
        orders is None
        or any(
            own[order][:, order].nan_to_num().tril().any()
            for own, order in zip(fixed, orders, strict=True)
        )
    ):
        raise InputError("fixed_weights needs an order, and may hold only edges that follow it.")
    if truth is not None and torch.linalg.cholesky_ex(truth).info.any():
        raise InputError("covariance must be positive definite.")
    identity = torch.eye(len(names), dtype=torch.float64)
    with seeded(seed, "decoder-bcd"), progress_bar("Fitting Decoder BCD") as report:
        family = VariationalDag(len(problems), len(names), True, orders, fixed)
        decoder = torch.nn.Parameter(
            torch.randn(len(problems), 1, *cross.shape[2:]) / len(names) ** 0.5
        )
        optimiser = torch.optim.Adam(
            [*family.parameters(), decoder], first.learning_rate, fused=True
        )

        @torch.no_grad()
        def snapshot(count: int) -> Fit:
            draws = family(count)
            return Fit(
                draws.weights.double().numpy(),
                draws.log_scales.exp().double().numpy(),
                decoder[:, 0].double().numpy(),
            )

        for step in range(first.steps):
            draws = family(1)
            # Ancestral sampling and decoding are linear, so the mean squared error over rows
            # and noise has a closed form in each condition.
            to_x = torch.linalg.solve(
                identity - draws.weights * free[:, :, None], decoder.double().expand_as(cross)
            )
            noise = (counts[..., None] * free * (2 * draws.log_scales).exp())[..., None] * to_x**2
            loss = (
                squares + (to_x * (value_scatter @ to_x - 2 * cross) + noise).sum((1, 2, 3))
            ).sum()
            if truth is not None:
                loss = loss + _divergence(draws, truth).sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            report(step / first.steps)
            if watch:
                watch(step + 1, snapshot)
        return snapshot(1000)


def _divergence(draws: Draws, truth: Tensor) -> Tensor:
    """KL(learned ‖ true) between the observational Gaussians."""
    root = draws.log_scales[:, 0, :, None].exp() * torch.linalg.inv(
        torch.eye(truth.shape[1]) - draws.weights[:, 0]
    )
    trace = (root * torch.linalg.solve(truth, root.mT).mT).sum((1, 2))
    return (trace - truth.shape[1] + truth.logdet()) / 2 - draws.log_scales[:, 0].sum(1)


def _statistics(problems: Sequence[Experiments]) -> list[Tensor]:
    """By (problem, condition): who is free, and the moments of values and x, for one entry of x."""
    parts = []
    for problem in problems:
        conditions, x = problem.conditions(), problem.x.reshape(len(problem.x), -1).astype(float)
        if np.isnan(problem.values[problem.was_set]).any():
            raise InputError(
                "decoder-bcd needs the value of every intervention. Pass values=, or use the "
                "default method."
            )
        if conditions.max() >= _MAX_CONDITIONS or len(problem.names) > _MAX_HIDDEN:
            raise InputError(
                f"decoder-bcd takes at most {_MAX_HIDDEN} variables and {_MAX_CONDITIONS} sets "
                "of targets. Use the default method."
            )
        own = []
        for rows in conditions == np.unique(conditions)[:, None]:
            values = np.nan_to_num(problem.values[rows])
            own.append(
                [
                    ~problem.was_set[rows][0],
                    rows.sum() / x.size,
                    values.T @ values / x.size,
                    values.T @ x[rows] / x.size,
                ]
            )
        parts.append([torch.tensor(np.array(part, float)) for part in zip(*own, strict=True)])
    padded = [
        torch.nn.utils.rnn.pad_sequence(list(part), batch_first=True)
        for part in zip(*parts, strict=True)
    ]
    return [*padded, torch.tensor([np.mean(problem.x.astype(float) ** 2) for problem in problems])]


def _positions(order: Sequence[str], names: list[str]) -> list[int]:
    check_known(order, names, "the hidden variables, but is in order")
    if sorted(order) != names:
        raise InputError("order must name every hidden variable once.")
    return [names.index(name) for name in order]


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
                f"{option} must be a DataFrame with the hidden variables as rows and columns."
            )
        matrices.append(frame.loc[names, names].to_numpy(float))
    return torch.tensor(np.array(matrices)).float()
