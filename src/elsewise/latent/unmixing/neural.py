"""Neural unmixing: an encoder learns each variable from the rows where it was set."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from elsewise.data.kinds import Image, Kind, Vector
from elsewise.data.rows import Rows
from elsewise.errors import InputError
from elsewise.latent.unmixing.encoder import ENCODER_WIDTH, MAX_LINEAR_DIMENSIONS, Encoder
from elsewise.latent.unmixing.experiments import Experiments
from elsewise.latent.unmixing.recovery import POOR_QUALITY, Recovery, poor_recovery
from elsewise.mechanisms.image.predictor import training_steps
from elsewise.networks.encoders import ArrayEncoder, hidden_matrices
from elsewise.randomness import building_layers, torch_generator
from elsewise.training.budget import Budget
from elsewise.training.cores import sharing_cores
from elsewise.training.stage import Stage
from elsewise.training.trainer import Trainer

_MIN_HELD_OUT = 8
_PILOT_EFFORT = 0.25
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


@sharing_cores()
def neural_recovery(
    experiments: Experiments, held_out: np.ndarray, seed: int, budget: Budget, trainer: Trainer
) -> Recovery:
    """A quick pilot encoder shows which variables can be learned. Then the real one trains."""
    names, values, latents = experiments.names, experiments.values, len(experiments.names)
    tested = ~np.isnan(values) & held_out[:, None]
    is_encoded = experiments.varying() & (tested.sum(0) >= _MIN_HELD_OUT)
    if not is_encoded.any():
        raise InputError(
            "Neural mixing needs about 100 rows with a known value for each latent variable. Add "
            "rows."
        )
    obstacles = {
        int(node): (
            f"{names[node]!r} has too few known values that vary: add rows that set it to widely "
            "spread known values"
        )
        for node in np.flatnonzero(~is_encoded)
    }
    generator = torch_generator(seed, "encoder")

    def train_pilot(wanted: np.ndarray, name: str) -> tuple[Encoder, np.ndarray]:
        part = budget.part(name, share=0.2)
        return _trained(experiments, wanted, held_out, _PILOT_EFFORT, part, generator, trainer)

    pilot, quality = train_pilot(is_encoded, "pilot")
    # A variable that does not show in x could only be memorised, at the others' expense.
    is_learnable = quality > _HOPELESS_QUALITY
    if is_learnable.any() and (is_learnable != is_encoded).any():
        is_encoded = is_learnable
        pilot, _ = train_pilot(is_encoded, "second pilot")
    encoder, correlations = _trained(
        experiments, is_encoded, held_out, 1.0, budget, generator, trainer
    )
    estimates, pilot_estimates = encoder(experiments.x), pilot(experiments.x)
    error = np.zeros(latents)
    for node in np.flatnonzero(is_encoded):
        rows, unlabelled = tested[:, node], np.isnan(values[:, node])
        # Error can be measured only where the variable was set. Elsewhere it is taken to
        # grow as much as the two encoders' disagreement does.
        gaps = (estimates[:, node] - pilot_estimates[:, node]) ** 2
        growth = max(1, gaps[unlabelled].mean() / gaps[rows].mean()) if unlabelled.any() else 1
        error[node] = growth * np.var(estimates[rows, node] - values[rows, node])
        reliability = max(0, 1 - error[node] / estimates[:, node].var())
        quality[node] = min(correlations[node], np.sqrt(reliability))
    for node in np.flatnonzero(quality < POOR_QUALITY):
        obstacles[int(node)], is_encoded[node] = poor_recovery(names[node], quality[node]), False
    return Recovery(
        encoder=encoder,
        error=np.diag(error),
        leaks=np.zeros((latents, latents, latents)),
        unexplained=error,
        quality=quality,
        has_units=is_encoded,
        is_noise=np.zeros(latents, bool),
        is_encoded=is_encoded,
        obstacles=obstacles,
        hides_confounding=bool(obstacles),
    )


@torch.inference_mode(False)
def _trained(
    experiments: Experiments,
    wanted: np.ndarray,
    held_out: np.ndarray,
    effort: float,
    budget: Budget,
    generator: torch.Generator,
    trainer: Trainer,
) -> tuple[Encoder, np.ndarray]:
    """A calibrated encoder of the `wanted` variables, and its held-out correlation with each."""
    x, kind, components = experiments.x, experiments.kind, None
    if isinstance(kind, Vector) and kind.shape[0] <= MAX_LINEAR_DIMENSIONS:
        components = _components(x)
        x, kind = x @ components, Vector(shape=components.shape[1:])
    values = experiments.values[:, wanted]
    standard = (values - np.nanmean(values, 0)) / np.nanstd(values, 0)
    rows = Rows(x, {"values": standard}, np.arange(len(x)), generator=generator)
    labelled = ~np.isnan(standard).all(1)
    with building_layers(generator):
        candidates = [_Candidate(kind, int(wanted.sum()), has_decoder=False)]
        if isinstance(kind, Vector):
            candidates.append(_Candidate(kind, int(wanted.sum()), has_decoder=True))
    labelled_count = int((labelled & ~held_out).sum())
    stages = [candidate.stage(labelled_count, effort) for candidate in candidates]
    test = rows[labelled & held_out]
    parts = budget.parts({f"candidate {place}": stage.share for place, stage in enumerate(stages)})
    for candidate, stage, part in zip(candidates, stages, parts, strict=True):
        # Only a decoder can learn from the rows that set nothing.
        train = rows[labelled & ~held_out] if candidate.decoder is None else rows[~held_out]
        candidate.start(train)
        trainer.run(candidate, "the encoder", [stage], train, test, part)
    network = _better(candidates, rows.at_most(4000), test).encoder.to(trainer.workers.device)
    placement = np.eye(len(wanted))[wanted]
    encoder = Encoder(experiments.kind, placement, np.zeros(len(wanted)), network, components)
    return encoder, _calibrate(encoder, experiments, wanted, held_out)


def _calibrate(
    encoder: Encoder, experiments: Experiments, wanted: np.ndarray, held_out: np.ndarray
) -> np.ndarray:
    """Put `encoder` into the set values' units, and return its correlation with each variable."""
    values, outputs = experiments.values[held_out], encoder(experiments.x[held_out])
    quality = np.full(len(wanted), np.nan)
    for node in np.flatnonzero(wanted):
        known = ~np.isnan(values[:, node])
        truth, output = values[known, node], outputs[known, node]
        quality[node] = np.corrcoef(truth, output)[0, 1] if truth.std() and output.std() else 0
        # Undo the regression to the mean, so that the error is independent of the truth.
        gain = truth.std() / (output.std() or 1) / max(quality[node], POOR_QUALITY)
        encoder.matrix[:, node] *= gain
        encoder.offset[node] = truth.mean() - gain * output.mean()
    return quality


@torch.no_grad()
def _better(candidates: list["_Candidate"], rows: Rows, test: Rows) -> "_Candidate":
    if len(candidates) == 1:
        return candidates[0]
    plain, autoencoder = candidates
    if autoencoder.value_loss(test).mean() > plain.value_loss(test).mean():
        return plain
    first = pd.DataFrame(plain.encoder(rows.value).numpy())
    second = pd.DataFrame(autoencoder.encoder(rows.value).numpy())
    return autoencoder if first.corrwith(second).min() > _LEAST_AGREEMENT else plain


class _Candidate(nn.Module):
    """An encoder, perhaps with a decoder that must rebuild x from the encoder's outputs.

    Rebuilding teaches the encoder about rows where a variable was not set. But the pair can also
    settle on another code for each condition, so it has to beat the plain encoder and broadly
    agree with it. Images never use it: the variables leave most of their content unexplained.
    """

    def __init__(self, kind: Kind, latents: int, has_decoder: bool) -> None:
        super().__init__()
        self.is_image = isinstance(kind, Image)
        self.encoder, self.decoder = ArrayEncoder(kind, latents, ENCODER_WIDTH), None
        if has_decoder:
            self.decoder = ArrayEncoder(Vector(shape=(latents,)), kind.shape[0], ENCODER_WIDTH)

    def start(self, rows: Rows) -> None:
        scaling = self.encoder.scaling
        scaling.start(rows.at_most(256 if self.is_image else 20_000).value)
        if not self.is_image:
            # Full whitening would blow the components that are only noise up to full size.
            partial = scaling.spread**0.3
            scaling.spread = partial * (scaling.spread / partial).square().mean().sqrt()

    def stage(self, rows: int, effort: float) -> Stage:
        steps, batch_size, loss = training_steps(rows, 40), 64, self.value_loss
        if not self.is_image:
            steps, batch_size = 700, min(512, max(32, rows // 8))
        if self.decoder is not None:
            steps, loss = min(3500, max(600, rows // 2)), self.value_and_reconstruction_loss
        ends = [self.encoder.shortcut, self.encoder.head[-1]]
        if self.decoder is not None:
            ends += [self.decoder.shortcut, self.decoder.head[-1]]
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
            criterion=self.value_loss,
        )

    def value_loss(self, rows: Rows) -> Tensor:
        return self._against_values(rows)[0]

    def value_and_reconstruction_loss(self, rows: Rows) -> Tensor:
        assert self.decoder is not None
        value_loss, completed = self._against_values(rows)
        residual = self.decoder(completed) - self.encoder.scaling(rows.value)
        return value_loss + 2 * residual.square().mean(1)

    def _against_values(self, rows: Rows) -> tuple[Tensor, Tensor]:
        output, values = self.encoder(rows.value), rows.parents["values"].float()
        completed = torch.where(values.isnan(), output, values.nan_to_num())
        losses = nn.functional.smooth_l1_loss(output, completed, reduction="none", beta=0.2)
        return losses.mean(1), completed


def _components(x: np.ndarray) -> np.ndarray:
    """The matrix that takes x to the leading principal components of its correlations."""
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    standard = (x - x.mean(0)) / spread
    sizes, directions = np.linalg.eigh(standard.T @ standard / len(x))
    return directions[:, sizes > 1e-10 * sizes[-1]][:, -_MAX_COMPONENTS:] / spread[:, None]
