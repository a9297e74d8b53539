"""Composition, reversibility and effectiveness (Monteiro et al. 2023), for images and vectors."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from elsewise.checks.findings import (
    COMPOSITION,
    EFFECTIVENESS,
    FLAGGED,
    PASSED,
    REVERSIBILITY,
    UNTESTED,
    Finding,
    too_few_rows,
)
from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Categorical
from elsewise.data.rows import Rows, as_tensor, take
from elsewise.diagnostics import recording
from elsewise.mechanisms.image.base import ArrayMechanism
from elsewise.mechanisms.image.predictor import Predictor
from elsewise.randomness import building_layers
from elsewise.scm.engine.worlds import World
from elsewise.scm.model import CausalModel
from elsewise.training.budget import Budget
from elsewise.training.cores import sharing_cores
from elsewise.training.distributed import Workers
from elsewise.training.trainer import Trainer

_MIN_ROWS, _MAX_TESTED = 60, 200
_LIMIT = 0.5
# Reversibility pays the error of rebuilding twice.
_TRIP_LIMITS = {COMPOSITION: 0.5, REVERSIBILITY: 0.9}
_UNREADABLE = 0.75
_SHOWN = 8


@dataclass
class ArrayChecks:
    """`examples` are labelled rows of images, for the report."""

    findings: list[Finding] = field(default_factory=list)
    examples: list[tuple[str, np.ndarray]] = field(default_factory=list)


@sharing_cores()
def check_array(
    model: CausalModel, data: Dataset, seen: World, name: str, generator: torch.Generator
) -> ArrayChecks:
    mechanism = model.mechanisms[name]
    usable = seen.usable(name, mechanism.parent_kinds).nonzero()[:, 0]
    if len(usable) < _MIN_ROWS:
        return ArrayChecks([too_few_rows(EFFECTIVENESS, name, _LIMIT, len(usable), _MIN_ROWS)])
    usable = usable[torch.randperm(len(usable), generator=generator)]
    tested, rest = usable.tensor_split([min(_MAX_TESTED, len(usable) // 4)])
    checks = ArrayChecks(
        examples=[("observed", mechanism.kind.decode(seen.values[name][tested[:_SHOWN]].numpy()))]
    )
    if isinstance(mechanism, ArrayMechanism):
        with torch.no_grad():
            checks.findings += _round_trips(mechanism, seen[tested], checks.examples)
    if any(not kind.is_array for kind in mechanism.parent_kinds.values()):
        checks.findings += _effectiveness(
            model, data, seen, name, tested, rest, checks.examples, generator
        )
    return checks


def _round_trips(
    mechanism: ArrayMechanism, seen: World, examples: list[tuple[str, np.ndarray]]
) -> Iterator[Finding]:
    """Without the residual, and without skipping unchanged parents: with those, both are exact."""
    value = seen.values[mechanism.name]
    parents = {name: seen.values[name] for name in mechanism.parent_kinds}
    others = take(parents, torch.arange(len(value)).roll(1))

    def move(start: Tensor, before: dict[str, Tensor], after: dict[str, Tensor]) -> Tensor:
        if mechanism.can_edit_directly and after is not before:
            return mechanism.edit_directly(start, before, after)
        return mechanism.generate(
            mechanism.without_residual(mechanism.abduct(start, before)), after
        )

    between_cases = float((value - value.roll(1, 0)).abs().mean()) or 1.0
    trips = {
        COMPOSITION: ("rebuilt", "Rebuilding a case from its noise", move(value, parents, parents)),
        REVERSIBILITY: (
            "there and back",
            "Changing its parents and changing them back",
            move(move(value, parents, others), others, parents),
        ),
    }
    for check, (label, action, result) in trips.items():
        error = float((result - value).abs().mean())
        examples.append((label, mechanism.kind.decode(result[:_SHOWN].numpy())))
        message = (
            f"{action} moves it by {error:.3g} on average; two cases differ by {between_cases:.3g}."
        )
        share, limit = error / between_cases, _TRIP_LIMITS[check]
        if share > limit:
            message += " Fit it for longer or on more cases, or choose another mechanism."
        yield Finding(
            check, mechanism.name, FLAGGED if share > limit else PASSED, share, limit, message
        )


def _effectiveness(
    model: CausalModel,
    data: Dataset,
    seen: World,
    name: str,
    tested: Tensor,
    rest: Tensor,
    examples: list[tuple[str, np.ndarray]],
    generator: torch.Generator,
) -> Iterator[Finding]:
    mechanism = model.mechanisms[name]
    targets = {parent: kind for parent, kind in mechanism.parent_kinds.items() if not kind.is_array}
    real = Rows(
        seen.values[name].numpy(),
        {parent: seen.values[parent].numpy() for parent in targets},
        rest.numpy(),
        generator=generator,
    )
    # A judge of its own, which has seen real cases only and none of those it is to score.
    with building_layers(generator):
        judge = Predictor(mechanism.kind, targets)
    held_out = len(real) // 8
    judge.start(real)
    device = model._state.device
    Trainer(Workers(device=device)).run(
        judge,
        f"a judge for {name}",
        [judge.stage(len(real))],
        real[held_out:],
        real[:held_out],
        Budget(),
    )
    judge.to(device)

    @torch.no_grad()
    def miss(images: Tensor, parent: str, wanted: Tensor) -> float:
        reading = judge.best_guesses(judge(images.to(device)))[parent].cpu()
        return float(
            (reading != wanted).double().mean()
            if isinstance(targets[parent], Categorical)
            else (reading - wanted).abs().mean()
        )

    for parent, kind in targets.items():
        actual, subject = seen.values[parent][tested], f"{parent} on {name}"
        floor, unchanged = (
            miss(seen.values[name][tested], parent, wanted) for wanted in (actual, actual.roll(1))
        )
        if floor >= _UNREADABLE * unchanged or not model.can_set(parent):
            yield Finding(
                EFFECTIVENESS,
                subject,
                UNTESTED,
                np.nan,
                _LIMIT,
                f"{parent!r} cannot be read well enough off real cases. Give more of them, or "
                "look at some edits yourself.",
            )
            continue
        with recording(silent=True):
            edited = model.counterfactual(
                data[tested.numpy()], {parent: np.asarray(kind.decode(actual.roll(1).numpy()))}
            )[name]
        examples.append((f"{parent} of the\ncase to the left", edited[:_SHOWN]))
        missed = miss(as_tensor(edited), parent, actual.roll(1))
        left = (missed - floor) / (unchanged - floor)
        message = (
            f"The judge's reading misses the value asked for by {missed:.3g}; by {floor:.3g} on "
            f"real cases, and {unchanged:.3g} with no edit."
        )
        if left > _LIMIT:
            message += f" Fit for longer or on more cases before you trust edits of {parent!r}."
        yield Finding(
            EFFECTIVENESS, subject, FLAGGED if left > _LIMIT else PASSED, left, _LIMIT, message
        )
