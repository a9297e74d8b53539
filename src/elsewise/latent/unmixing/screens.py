"""Linear unmixing where only the targets are known, as in a knockout screen."""

from dataclasses import replace

import numpy as np

from elsewise.latent.screening import escaped
from elsewise.latent.unmixing.discriminant import Discriminants
from elsewise.latent.unmixing.experiments import Experiments
from elsewise.latent.unmixing.linear import alike_effects, linear_recovery, no_effect
from elsewise.latent.unmixing.recovery import Recovery

_ROUGHNESS = 0.125


def without_escapes(
    experiments: Experiments, y: np.ndarray, generator: np.random.Generator
) -> Experiments:
    """Rows that an experiment of unknown value failed to change count as not set."""
    was_set, count = experiments.was_set.copy(), experiments.was_set.sum(1)
    for node in np.flatnonzero(np.isnan(experiments.values).all(0)):
        rows = np.flatnonzero(was_set[:, node] & (count == 1))
        was_set[rows, node] = ~escaped(y[count == 0], y[rows], generator)
    return replace(experiments, was_set=was_set)


def screen_recovery(
    experiments: Experiments, generator: np.random.Generator
) -> tuple[Recovery, Experiments]:
    """For an x that varies in more ways than there are variables. Each distinct effect gets one."""
    names, latents = experiments.names, len(experiments.names)
    found = Discriminants.of(experiments.sensors, experiments.was_set, experiments.conditions())
    groups = found.distinct_groups()
    obstacles = {int(node): no_effect(names[node]) for node in np.flatnonzero(~found.has_effect)}
    for group in (group for group in groups if len(group) > 1):
        obstacles |= dict.fromkeys(group, alike_effects(names[node] for node in group))
    nothing = Recovery.of_nothing(
        experiments.linear_encoder(found.directions * 0, found.centre), latents
    )
    if not groups:
        return replace(nothing, obstacles=obstacles), experiments

    firsts = [group[0] for group in groups]
    reduced = replace(
        experiments,
        names=[names[first] for first in firsts],
        was_set=np.column_stack([experiments.was_set[:, group].any(1) for group in groups]),
        values=experiments.values[:, firsts],
        anchors={
            firsts.index(node): one for node, one in experiments.anchors.items() if node in firsts
        },
    )
    projection = found.projection(experiments.sensors, groups)
    reduced = without_escapes(reduced, projection.y, generator)
    part = linear_recovery(reduced, projection, generator)
    # Such an x is only roughly linear, which can leak one variable into another.
    part.unexplained += _ROUGHNESS * part.error.diagonal()
    was_set = np.zeros_like(experiments.was_set)
    was_set[:, firsts] = reduced.was_set
    recovery = nothing.filled(part, firsts)
    for first, *others in groups:
        for array in (recovery.encoder.matrix.T, recovery.encoder.offset):
            array[others] = array[first]
    recovery.obstacles |= obstacles
    return recovery, replace(experiments, was_set=was_set)
