"""Warnings of sure edges that the data contradict when they are looked at in another way."""

import numpy as np

from elsewise.diagnostics import AssumptionWarning, warn
from elsewise.discovery.design import MIN_GROUP_ROWS, ExperimentalDesign
from elsewise.discovery.residuals import Regressions
from elsewise.discovery.score_choice import Choice, build_score
from elsewise.discovery.scores import building
from elsewise.discovery.scores.scorer import Scorer, local_score
from elsewise.errors import listing
from elsewise.stats.least_squares import least_squares
from elsewise.stats.moments import centred

SURE = 0.95
_STANDARD_ERRORS = 4.0


def warn_of_failed_experiments(choice: Choice, best: np.ndarray, is_sure: np.ndarray) -> None:
    """Where an experiment on the cause gives under half of the response that the edge predicts."""
    design = choice.columns.design
    failed = [
        (cause, effect)
        for cause, effect in np.argwhere(is_sure & best & design.was_set.any(0, keepdims=True).T)
        if _fails_to_respond(choice.regressions, design, best, cause, effect, choice.is_curved)
    ]
    _warn(
        choice,
        failed,
        "in an experiment that set the cause, the effect did not follow as it does elsewhere. The "
        "two may share a hidden cause, or the experiment may not have set what was measured.",
    )


def warn_of_flips(choice: Choice, best: np.ndarray, is_suspect: np.ndarray, power: float) -> None:
    """Where the reverse edge is likelier once every number is replaced by its normal rank."""
    ranked = ~choice.columns.is_discrete
    if not (is_suspect & best).any() or (ranked == choice.ranked).all():
        return
    score = build_score(choice.score.likelihood, choice.columns, ranked)
    score = score._replace(groups=score.groups._replace(log_priors=choice.score.groups.log_priors))
    scorer = Scorer.of(building.for_a_quick_search(building.tempered(score, power)))

    def weight(cause: int, effect: int, others: np.ndarray) -> float:
        parents = np.union1d(others, cause)
        return local_score(scorer, cause, others) + local_score(scorer, effect, parents)

    flipped = []
    for cause, effect in np.argwhere(is_suspect & best).tolist():
        # With the same other parents, only the direction of this one edge differs.
        others = np.setdiff1d(np.flatnonzero(best[:, cause] | best[:, effect]), cause)
        if weight(effect, cause, others) > weight(cause, effect, others) + np.log(3):
            flipped.append((cause, effect))
    _warn(
        choice,
        flipped,
        "the direction flips if the values are replaced by their ranks, so it rests on the scale "
        "on which they were measured. An experiment would settle it.",
    )


def _warn(choice: Choice, edges: list[tuple[int, int]], reason: str) -> None:
    if edges:
        names = choice.columns.names
        shown = listing(f"{names[cause]} -> {names[effect]}" for cause, effect in edges)
        variables = dict.fromkeys(names[node] for edge in edges for node in edge)
        warn(AssumptionWarning(f"Doubt {shown}, whatever the probability: {reason}", variables))


def _fails_to_respond(
    regressions: Regressions,
    design: ExperimentalDesign,
    graph: np.ndarray,
    cause: int,
    effect: int,
    curved: bool,
) -> bool:
    """The effect should follow the cause both in its mean, and from row to row."""
    is_free = ~design.was_set[:, effect] & ~design.left_out[:, effect]
    is_usual, is_trial = is_free & ~design.was_set[:, cause], is_free & design.was_set[:, cause]
    parents = [cause, *np.setdiff1d(np.flatnonzero(graph[:, effect]), cause)]
    features = [regressions.features(parent, curved) for parent in parents]
    inputs, target = np.hstack(features), regressions.blocks[effect][:, 0]
    group = design.group[is_usual]
    within = centred(np.column_stack([inputs, target])[is_usual], group)
    if len(within) < MIN_GROUP_ROWS * inputs.shape[1] or within[:, 0].std() < 1e-9:
        return False
    slopes = least_squares(within[:, :-1], within[:, -1])
    drive, residual = features[0] @ slopes[: features[0].shape[1]], target - inputs @ slopes
    usual_drive, usual = drive[is_usual], residual[is_usual]
    # A batch moves the mean too, by about as much as the other conditions differ.
    batch_variance = (usual - centred(usual[:, None], group)[:, 0]).var()
    noise = usual.var() - batch_variance
    drive_error = noise / (centred(usual_drive[:, None], group) ** 2).sum().clip(1e-300)

    for trial in np.flatnonzero(np.bincount(design.group[is_trial]) >= MIN_GROUP_ROWS):
        rows = is_trial & (design.group == trial)
        variance = max(noise, residual[rows].var())
        moved, spread = drive[rows].mean() - usual_drive.mean(), drive[rows] - drive[rows].mean()
        mean_variance = variance * (1 / rows.sum() + 1 / len(usual)) + batch_variance
        for missed, predicted, error in (
            (moved * (usual.mean() - residual[rows].mean()), moved**2, mean_variance),
            (-spread @ residual[rows], spread @ spread, variance),
        ):
            # `missed / predicted` is the share of the predicted response that did not come.
            if predicted > 0 and missed > predicted / 2:
                standard_error = np.sqrt(error / predicted + drive_error)
                if missed / predicted > _STANDARD_ERRORS * standard_error:
                    return True
    return False
