"""Checks of each mechanism, whose noise in a right model follows its prior whatever is known."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from elsewise.checks.dependence import Conditioning, Dependence, Features, products
from elsewise.checks.findings import (
    FALSE_ALARMS,
    FIT,
    FLAGGED,
    INDEPENDENCE,
    INVARIANCE,
    PASSED,
    UNTESTED,
    Finding,
    too_few_rows,
)
from elsewise.checks.residuals import MIN_ROWS, Residual
from elsewise.data.rows import Parents, take
from elsewise.mechanisms.base import drawing_from
from elsewise.randomness import random_subset
from elsewise.scm.engine.worlds import World

_LARGEST_GAP, _LARGEST_DEPENDENCE, _LARGEST_IDENTITY_ERROR = 0.08, 0.15, 0.05
_PRIOR_DRAWS = 20_000
_CALLS, _COPIES_A_CALL, _MANY_LEVELS = 12, 5, 100
_MAX_PAIRED_PARENTS = 8
_MIN_EXPECTED_COUNT = 5


def fit_findings(residuals: Mapping[str, Residual]) -> Iterator[Finding]:
    for name, residual in residuals.items():
        if len(residual) < MIN_ROWS:
            yield too_few_rows(FIT, name, _LARGEST_GAP, len(residual), MIN_ROWS)
        elif residual.identity_error is not None:
            yield _identity_finding(name, residual.identity_error)
        else:
            yield _distribution_finding(name, residual, tests=len(residuals))


def parent_findings(residuals: Mapping[str, Residual], skipped: set[str]) -> Iterator[Finding]:
    """Whether each mechanism takes in all of its parents' effect."""
    children = {
        name: residual
        for name, residual in residuals.items()
        if residuals.keys() & residual.parents.keys() and name not in skipped
    }
    for name, residual in children.items():
        subject = f"{name} and its parents"
        if len(residual) < MIN_ROWS:
            yield too_few_rows(INDEPENDENCE, subject, _LARGEST_DEPENDENCE, len(residual), MIN_ROWS)
        elif residual.identity_error is None:
            problem = (
                "Its noise depends on {cause}, so its mechanism misses part of that effect. Fit "
                "it on more rows, or choose another with mechanisms=."
            )
            causes = _parent_features(residual)
            yield _noise_finding(INDEPENDENCE, subject, residual, causes, len(children), problem)


def invariance_findings(residuals: Mapping[str, Residual], seen: World) -> Iterator[Finding]:
    """Whether experiments on other variables leave each mechanism alone."""
    targets = {name: rows.numpy() for name, rows in seen.is_set.items() if rows.any()}
    for name, residual in residuals.items():
        experiments = {
            repr(target): Features(rows[residual.rows, None].astype(float), is_ordered=False)
            for target, rows in targets.items()
            if rows[residual.rows].any()
        }
        if not experiments:
            continue
        if len(residual) < MIN_ROWS:
            yield too_few_rows(INVARIANCE, name, _LARGEST_DEPENDENCE, len(residual), MIN_ROWS)
        elif residual.identity_error is None or residual.identity_error > _LARGEST_IDENTITY_ERROR:
            problem = (
                "Its mechanism differs between conditions, most where {cause} is set. If that "
                "experiment hits it too, mark it as a target there; if not, look for a missing "
                "parent."
            )
            yield _noise_finding(INVARIANCE, name, residual, experiments, len(residuals), problem)


def _parent_features(residual: Residual) -> dict[str, Features]:
    """Of each scalar parent, and of each pair's interaction, by how a message names them."""
    alone = {
        repr(name): Features.of(residual.parents[name].numpy(), kind)
        for name, kind in residual.mechanism.parent_kinds.items()
        if not kind.is_array
    }
    if len(alone) > _MAX_PAIRED_PARENTS:
        return alone
    trends = {name: features.up_to(1)[:, :4] for name, features in alone.items()}
    centred = {name: trend - trend.mean(0) for name, trend in trends.items()}
    together = {
        f"{first} and {second} together": Features(products(centred[first], centred[second]), False)
        for first, second in combinations(centred, 2)
    }
    return alone | together


def _noise_finding(
    check: str,
    subject: str,
    residual: Residual,
    causes: Mapping[str, Features],
    variables: int,
    problem: str,
) -> Finding:
    """The noise against each of `causes`, in one of as many findings as there are `variables`."""
    nothing = Conditioning([], len(residual))
    noise = nothing.residuals(residual.features)
    results: dict[str, Dependence] = {}
    for cause, features in causes.items():
        result = nothing.test(noise, nothing.residuals(features), residual.worth)
        if not np.isnan(result.strength):
            results[cause] = residual.discounted(result)
    if not results:
        message = f"Give rows in which both it and {', '.join(causes)} vary."
        return Finding(check, subject, UNTESTED, np.nan, _LARGEST_DEPENDENCE, message)
    failed = {
        cause: result
        for cause, result in results.items()
        if result.strength > _LARGEST_DEPENDENCE
        and result.p_value * len(results) * variables < FALSE_ALARMS
    }
    worst = max(failed or results, key=lambda cause: results[cause].strength)
    verdict, message = PASSED, "No dependence beyond chance or the limit."
    if failed:
        verdict, message = FLAGGED, problem.format(cause=worst)
    return Finding(check, subject, verdict, results[worst].strength, _LARGEST_DEPENDENCE, message)


def _identity_finding(name: str, error: float) -> Finding:
    message = (
        "Its mechanism has next to no noise, and misses these rows by "
        f"{error:.1%} of its weakest parent's effect."
    )
    verdict = PASSED
    if error > _LARGEST_IDENTITY_ERROR:
        verdict = FLAGGED
        message += (
            " Look for rows that break the rule. If none does, write the rule down as a Function."
        )
    return Finding(FIT, name, verdict, error, _LARGEST_IDENTITY_ERROR, message)


def _distribution_finding(name: str, residual: Residual, tests: int) -> Finding:
    mechanism = residual.mechanism
    count = min(len(residual), 200 if mechanism.is_heavy else 2000)
    rows = torch.tensor(random_subset(len(residual), count))
    value, parents = residual.value[rows], take(residual.parents, rows)
    draws = _predictive_draws(residual, parents, count)
    if mechanism.kind.is_ordered:
        gap, p_value = _noise_gap(residual)
    else:
        gap, p_value = _share_gap(residual, value, draws)
    log_prob = drawing_from(residual.generator, mechanism.log_prob, value, parents)
    verdict, message = PASSED, f"Mean log density {log_prob.mean():.3g}."
    if parents:
        message += _predictive_summary(value, draws, mechanism.kind.has_labels)
    if gap > _LARGEST_GAP and p_value * tests < FALSE_ALARMS:
        verdict = FLAGGED
        message += (
            " Its values are not distributed as the model expects. If these rows are from another "
            "population, fit on that; if not, declare another kind or choose another mechanism."
        )
    return Finding(FIT, name, verdict, gap, _LARGEST_GAP, message)


def _predictive_draws(residual: Residual, parents: Parents, count: int) -> Tensor:
    """Shaped (draws, rows). A draw of a category costs as much as it has levels."""
    mechanism = residual.mechanism
    is_wide = len(mechanism.kind.labels) > _MANY_LEVELS
    copies = 1 if mechanism.is_heavy or is_wide else _COPIES_A_CALL
    repeated = take(parents, torch.arange(count).repeat(copies))
    draws = [
        mechanism.generate(residual.new_noise(copies * count), repeated) for _ in range(_CALLS)
    ]
    return torch.cat(draws).view(-1, count)


def _noise_gap(residual: Residual) -> tuple[float, float]:
    """The Kolmogorov–Smirnov distance of the noise from its prior, and its p-value."""
    prior = residual.new_noise(_PRIOR_DRAWS).reshape(_PRIOR_DRAWS, -1).numpy()
    gap = float(np.max(stats.ks_2samp(residual.noise, prior, method="asymp").statistic))
    return gap, special.kolmogorov(gap * (residual.worth * len(residual)) ** 0.5) * prior.shape[1]


def _share_gap(residual: Residual, value: Tensor, draws: Tensor) -> tuple[float, float]:
    """The total variation between the categories' shares and the model's, and a χ² p-value."""
    levels = len(residual.mechanism.kind.labels)
    seen = value.long().bincount(minlength=levels).numpy()
    expected = draws.flatten().long().bincount(minlength=levels).numpy() / len(draws)
    # The model's shares were estimated too, so both tables tell how common a level is.
    pooled = residual.worth * expected + (1 - residual.worth) * seen
    is_rare = pooled < _MIN_EXPECTED_COUNT
    seen, expected, pooled = (
        np.append(counts[~is_rare], counts[is_rare].sum()) for counts in (seen, expected, pooled)
    )
    statistic = np.sum((seen - expected) ** 2 / np.maximum(pooled, _MIN_EXPECTED_COUNT))
    # The expected counts are drawn too.
    statistic /= 1 + 1 / len(draws)
    gap = float(np.abs(seen - expected).sum() / 2 / len(value))
    return gap, special.chdtrc(max(1, len(seen) - 1), residual.worth * statistic)


def _predictive_summary(value: Tensor, draws: Tensor, has_labels: bool) -> str:
    if has_labels:
        right = (draws.mode(0).values == value).double().mean()
        commonest = value.long().bincount().max() / len(value)
        return (
            f" Its parents predict it in {right:.0%} of rows; its commonest value has "
            f"{commonest:.0%}."
        )
    explained = 1 - ((value - draws.mean(0)) ** 2 - draws.var(0) / len(draws)).mean() / value.var()
    return f" Its parents explain {explained:.0%} of its variance."
