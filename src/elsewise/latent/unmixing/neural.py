"""Neural unmixing: an encoder learns each variable from the rows where it was set."""

import time

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from elsewise.data.kinds import Image, Kind, Vector
from elsewise.errors import InputError
from elsewise.latent.experiments import Experiments
from elsewise.latent.unmixing.projection import MAX_LINEAR_DIMENSIONS
from elsewise.latent.unmixing.recovery import (
    ENCODER_WIDTH,
    POOR_QUALITY,
    Reader,
    Recovery,
    poor_recovery,
)
from elsewise.mechanisms.array.predictor import training_steps
from elsewise.mechanisms.base import Rows, Stage
from elsewise.networks.encoders import ArrayEncoder, hidden_matrices
from elsewise.randomness import seeded
from elsewise.training.trainer import Trainer, share_of

_MIN_HELD_OUT = 8
_SCOUT_EFFORT = 0.25
_LEAST_AGREEMENT = 0.75
_HOPELESS_QUALITY = 0.5
_MAX_COMPONENTS = 256


def held_out_rows(experiments: Experiments, generator: np.random.Generator) -> np.ndarray:
    return generator.random(len(experiments.x)) < min(0.12, 2000 / len(experiments.x))


def check_has_values(experiments: Experiments) -> None:
    if not experiments.varying().any():
        raise InputError(
            "Neural mixing needs the values that the experiments set, and they must vary: pass "
            "them as values= (NaN where unknown). Without them, only mixing='linear' can work."
        )


def neural_recovery(
    experiments: Experiments, held_out: np.ndarray, seed: int, deadline: float
) -> Recovery:
    """Two encoders train: a quick scout, then the real one."""
    names, values, hidden = experiments.names, experiments.values, len(experiments.names)
    tested = ~np.isnan(values) & held_out[:, None]
    is_read = experiments.varying() & (tested.sum(0) >= _MIN_HELD_OUT)
    if not is_read.any():
        raise InputError(
            "Neural mixing needs about 100 rows with a known value for each hidden variable. Add "
            "rows."
        )
    obstacles = {
        int(node): (
            f"{names[node]!r} has too few known values that vary: add rows that set it to widely "
            "spread known values"
        )
        for node in np.flatnonzero(~is_read)
    }
    now = time.monotonic()
    with seeded(seed, "encoder"):
        scout, quality = _trained(
            experiments, is_read, held_out, _SCOUT_EFFORT, now + (deadline - now) / 5
        )
        # A variable that does not show in x could only be memorised, at the others' expense.
        if (is_hopeful := quality > _HOPELESS_QUALITY).any() and (is_hopeful != is_read).any():
            is_read, now = is_hopeful, time.monotonic()
            scout, _ = _trained(
                experiments, is_read, held_out, _SCOUT_EFFORT, now + (deadline - now) / 5
            )
        reader, final = _trained(experiments, is_read, held_out, 1.0, deadline)
    readings, second_opinion = reader(experiments.x), scout(experiments.x)
    error = np.zeros(hidden)
    for node in np.flatnonzero(is_read):
        own, unlabelled = tested[:, node], np.isnan(values[:, node])
        # Error can be measured only where the variable was set. Elsewhere it is taken to
        # grow as much as the two encoders' disagreement does.
        gaps = (readings[:, node] - second_opinion[:, node]) ** 2
        growth = max(1, gaps[unlabelled].mean() / gaps[own].mean()) if unlabelled.any() else 1
        error[node] = growth * np.var(readings[own, node] - values[own, node])
        quality[node] = min(final[node], np.sqrt(max(0, 1 - error[node] / readings[:, node].var())))
    for node in np.flatnonzero(quality < POOR_QUALITY):
        obstacles[int(node)], is_read[node] = poor_recovery(names[node], quality[node]), False
    leaks, nowhere = np.zeros((hidden,) * 3), np.zeros(hidden, bool)
    return Recovery(
        reader,
        np.diag(error),
        leaks,
        error,
        quality,
        is_read,
        nowhere,
        is_read,
        obstacles,
        bool(obstacles),
    )


def _trained(
    experiments: Experiments,
    wanted: np.ndarray,
    held_out: np.ndarray,
    effort: float,
    deadline: float,
) -> tuple[Reader, np.ndarray]:
    """A calibrated reader of the `wanted` variables, and its held-out correlation with each."""
    x, kind, components, values = experiments.x, experiments.kind, None, experiments.values
    if isinstance(kind, Vector) and kind.shape[0] <= MAX_LINEAR_DIMENSIONS:
        components = _components(x)
        x, kind = x @ components, Vector(shape=components.shape[1:])
    standard = (values[:, wanted] - np.nanmean(values[:, wanted], 0)) / np.nanstd(
        values[:, wanted], 0
    )
    rows, labelled = Rows(x, {"values": standard}, np.arange(len(x))), ~np.isnan(standard).all(1)
    rivals = [
        _Training(kind, int(wanted.sum()), rebuilds)
        for rebuilds in (False, True)[: 1 + (isinstance(kind, Vector))]
    ]
    stages = [rival.stage(int((labelled & ~held_out).sum()), effort) for rival in rivals]
    test = rows[labelled & held_out]
    for position, rival in enumerate(rivals):
        train = rows[~held_out & (labelled | (rival.decoder is not None))]
        rival.start(train)
        own_end = share_of(deadline, [stage.share for stage in stages[position:]])
        Trainer().run(rival, "the encoder", stages[position], train, test, own_end)
    encoder = _better(rivals, rows.at_most(4000), test).encoder
    reader = Reader(
        experiments.kind, np.eye(len(wanted))[wanted], np.zeros(len(wanted)), encoder, components
    )
    outputs, quality = reader(experiments.x[held_out]), np.full(len(wanted), np.nan)
    for node in np.flatnonzero(wanted):
        truth, output = (
            own[~np.isnan(values[held_out, node]), node] for own in (values[held_out], outputs)
        )
        quality[node] = np.corrcoef(truth, output)[0, 1] if truth.std() and output.std() else 0
        # Undo the regression to the mean, so that the error is independent of the truth.
        gain = truth.std() / (output.std() or 1) / max(quality[node], POOR_QUALITY)
        reader.matrix[:, node] *= gain
        reader.offset[node] = truth.mean() - gain * output.mean()
    return reader, quality


@torch.no_grad()
def _better(rivals: list["_Training"], rows: Rows, test: Rows) -> "_Training":
    plain, rebuilding = rivals[0], rivals[-1]
    if rebuilding is plain or rebuilding.miss(test).mean() > plain.miss(test).mean():
        return plain
    first, second = (pd.DataFrame(rival.encoder(rows.value).numpy()) for rival in rivals)
    return rebuilding if first.corrwith(second).min() > _LEAST_AGREEMENT else plain


class _Training(nn.Module):
    """An encoder, perhaps with a decoder that must rebuild x from the encoder's outputs.

    Rebuilding teaches the encoder about rows where a variable was not set. But the pair can also
    settle on another code for each condition, so it has to beat the plain encoder and broadly
    agree with it. Images never use it: the variables leave most of their content unexplained.
    """

    def __init__(self, kind: Kind, hidden: int, rebuilds: bool) -> None:
        super().__init__()
        self.is_image = isinstance(kind, Image)
        self.encoder, self.decoder = ArrayEncoder(kind, hidden, ENCODER_WIDTH), None
        if rebuilds:
            self.decoder = ArrayEncoder(Vector(shape=(hidden,)), kind.shape[0], ENCODER_WIDTH)

    def start(self, rows: Rows) -> None:
        scaling = self.encoder.scaling
        scaling.start(rows.at_most(256 if self.is_image else 20_000).value)
        if not self.is_image:
            # Full whitening would blow the components that are only noise up to full size.
            partial = scaling.spread**0.3
            scaling.spread = partial * (scaling.spread / partial).square().mean().sqrt()

    def stage(self, rows: int, effort: float) -> Stage:
        steps, batch_size, loss = training_steps(rows, 40), 64, self.miss
        if not self.is_image:
            steps, batch_size = 700, min(512, max(32, rows // 8))
        if self.decoder is not None:
            steps, loss = min(3500, max(600, rows // 2)), self.miss_and_rebuild
        ends = [
            end
            for part in (self.encoder, self.decoder)
            if part
            for end in (part.shortcut, part.head[-1])
        ]
        matrices = hidden_matrices(self, ends)
        return Stage(
            loss,
            self,
            int(effort * steps),
            batch_size,
            2e-3,
            matrices,
            share=steps,
            heavy=True,
            criterion=self.miss,
        )

    def miss(self, rows: Rows) -> Tensor:
        return self._against_values(rows)[0]

    def miss_and_rebuild(self, rows: Rows) -> Tensor:
        assert self.decoder is not None
        miss, completed = self._against_values(rows)
        rebuilding = self.decoder(completed) - self.encoder.scaling(rows.value)
        return miss + 2 * rebuilding.square().mean(1)

    def _against_values(self, rows: Rows) -> tuple[Tensor, Tensor]:
        output, values = self.encoder(rows.value), rows.parents["values"].float()
        completed = torch.where(values.isnan(), output, values.nan_to_num())
        misses = nn.functional.smooth_l1_loss(output, completed, reduction="none", beta=0.2)
        return misses.mean(1), completed


def _components(x: np.ndarray) -> np.ndarray:
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    standard = (x - x.mean(0)) / spread
    sizes, directions = np.linalg.eigh(standard.T @ standard / len(x))
    return directions[:, sizes > 1e-10 * sizes[-1]][:, -_MAX_COMPONENTS:] / spread[:, None]
