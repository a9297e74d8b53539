"""`discover_latent`: an encoder in front of ordinary discovery."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Image
from elsewise.diagnostics import AssumptionWarning, IdentificationWarning, warn
from elsewise.discovery.observed import SCORES, check_size
from elsewise.discovery.bcd.variational import thresholded
from elsewise.errors import InputError, check_known
from elsewise.discovery.bcd.decoder import DecoderBCD, fit_decoder_bcd
from elsewise.latent.experiments import Experiments
from elsewise.latent.unmixing.linear import linear_recovery
from elsewise.latent.model import Hidden, LatentModel
from elsewise.latent.unmixing.neural import check_has_values, held_out_rows, neural_recovery
from elsewise.latent.posterior import LatentPosterior
from elsewise.latent.unmixing.projection import MAX_LINEAR_DIMENSIONS, Projection
from elsewise.latent.unmixing.recovery import Reader, Recovery
from elsewise.latent.structure import Structure, find_structure
from elsewise.mechanisms import LinearGaussian
from elsewise.randomness import numpy_generator
from elsewise.scm.averaged import AveragedModel
from elsewise.scm.fitting import FitOptions, deadline_after
from elsewise.training.distributed import Workers

_ENCODER_SHARE = {"image": 0.25, "vector": 0.8}
_LINEAR_MISFIT = 1e-3


def discover_latent(
    x: Any,
    *,
    intervened: pd.DataFrame,
    values: pd.DataFrame | None = None,
    mixing: str = "auto",
    method: str | DecoderBCD = "auto",
    seed: int = 0,
    time_limit: float | None = None,
    score: str = "auto",
) -> LatentPosterior:
    """The posterior over graphs of variables that show only through `x`.

    Args:
        x: Vectors (n, D), or images (n, H, W) or (n, H, W, C).
        intervened: Boolean, one column for each hidden variable: true where it was set.
        values: What it was set to, NaN where unknown.
        mixing: "linear" or "neural". "auto" takes a network only if it fits held-out rows better.
        method: "auto", "exact" or "mcmc" as in `discover`; or "decoder-bcd" or a `DecoderBCD`.
        time_limit: A ceiling in seconds on the networks: the encoder and the generator of x.
        score: "linear", "nonlinear" or "auto", as in `discover`.
    """
    deadline, generator = deadline_after(time_limit), numpy_generator(seed)
    check_known([mixing], ("auto", "linear", "neural"), "the mixings")
    check_known([score], SCORES, "the scores")
    experiments = Experiments.checked(x, intervened, values)
    names = experiments.names
    if isinstance(method, DecoderBCD) or method == "decoder-bcd":
        if mixing == "neural" or score == "nonlinear":
            raise InputError("decoder-bcd is linear throughout. Use the default method.")
        recovery, structure = _by_decoder_bcd(
            experiments, DecoderBCD() if isinstance(method, str) else method, seed, generator
        )
        z = recovery.reader(experiments.x)
    else:
        check_known([method], ("auto", "exact", "mcmc", "decoder-bcd"), "the methods")
        check_size(len(names), method)
        recovery = _recover(experiments, mixing, seed, deadline, generator)
        is_exact = ~np.isnan(experiments.values) & recovery.has_units
        z = recovery.reader(experiments.x)
        completed = np.where(is_exact, experiments.values, z)
        structure = find_structure(
            names, completed, experiments.was_set, is_exact, recovery, score, method, generator
        )
    if recovery.obstacles:
        warn(
            IdentificationWarning(
                "Not identified, so their edges stay uncertain: "
                f"{'; '.join(recovery.obstacles.values())}."
            )
        )
    hidden = Hidden(
        names, recovery.reader, recovery.identified, recovery.has_units & recovery.identified
    )
    is_eager = isinstance(experiments.kind, Image) and time_limit is not None
    kept = experiments if is_eager else replace(experiments, x=experiments.x.copy())
    seconds = None if math.isinf(deadline) else max(deadline - time.monotonic(), 1e-3)
    posterior = LatentPosterior(
        names,
        structure.graphs,
        structure.weights,
        structure.score,
        names if structure.score == "linear" else [],
        [str(name) for name in intervened.columns],
        hidden=hidden,
        quality=recovery.quality,
        make_model=partial(_fit_model, kept, z, structure, hidden, recovery.is_read, seed, seconds),
    )
    if is_eager:
        _ = posterior.model
    return posterior


def _recover(
    experiments: Experiments,
    mixing: str,
    seed: int,
    deadline: float,
    generator: np.random.Generator,
) -> Recovery:
    linear = None
    if mixing == "linear" or (mixing == "auto" and experiments.x[0].size <= MAX_LINEAR_DIMENSIONS):
        projection = Projection.of(experiments)
        linear = linear_recovery(experiments, projection, generator)
        spread = linear.reader(experiments.x).var(0)
        misfits = (linear.unexplained > _LINEAR_MISFIT * spread).any()
        fits = not misfits and (
            not projection.has_surplus or (linear.quality**2 > 1 - _LINEAR_MISFIT).all()
        )
        if fits:
            return linear
        if mixing == "linear" or not (
            experiments.varying().any() or isinstance(experiments.kind, Image)
        ):
            warn(
                AssumptionWarning(
                    "x does not look like a linear mixture of these variables plus sensor noise, so "
                    "the answer may be wrong. mixing='neural' can do better, given the varying "
                    "values that the experiments set."
                )
            )
            return linear
    check_has_values(experiments)
    held_out, now = held_out_rows(experiments, generator), time.monotonic()
    neural = neural_recovery(
        experiments, held_out, seed, now + (deadline - now) * _ENCODER_SHARE[experiments.kind.name]
    )
    if linear is None:
        return neural
    truth = experiments.values[held_out][:, neural.is_read]
    linear_miss, neural_miss = (
        np.sum(
            np.nanmean(
                (own.reader(experiments.x[held_out])[:, neural.is_read] - truth) ** 2, axis=0
            )
            / np.nanvar(truth, axis=0)
        )
        for own in (linear, neural)
    )
    return neural if neural_miss < 0.9 * linear_miss else linear


def _by_decoder_bcd(
    experiments: Experiments, settings: DecoderBCD, seed: int, generator: np.random.Generator
) -> tuple[Recovery, Structure]:
    # The rank test says what no method could identify.
    recovery = linear_recovery(experiments, Projection.of(experiments), generator)
    fit, hidden = fit_decoder_bcd([experiments], [settings], seed), len(experiments.names)
    graphs, weights = thresholded(fit.weights[0], np.ones(hidden), "decoder-bcd")
    reader = Reader(experiments.kind, np.linalg.pinv(fit.decoder[0]), np.zeros(hidden))
    readings = pd.DataFrame(reader(experiments.x))
    quality = (
        readings.corrwith(pd.DataFrame(recovery.reader(experiments.x))).abs().to_numpy()
        * recovery.quality
    )
    if not recovery.identified.all():
        warn(
            IdentificationWarning(
                "decoder-bcd reports its graphs as published, however little the data supports them."
            )
        )
    working = np.concatenate([graphs.best[None], graphs.samples[:99]])
    return replace(recovery, reader=reader, quality=quality), Structure(
        graphs, weights, "linear", working
    )


def _fit_model(
    experiments: Experiments,
    z: np.ndarray,
    structure: Structure,
    hidden: Hidden,
    is_read: np.ndarray,
    seed: int,
    time_limit: float | None,
) -> LatentModel:
    names = [name for name, read in zip(experiments.names, is_read, strict=True) if read]
    observation = experiments.observation
    data = Dataset(
        pd.DataFrame(z[:, is_read], columns=names),
        arrays={observation: experiments.x},
        intervened=pd.DataFrame(
            experiments.was_set[:, is_read] & ((~experiments.was_set[:, is_read]).sum(0) >= 5),
            columns=names,
        ),
        kinds=dict.fromkeys(names, "real"),
    )
    graphs = []
    for adjacency in structure.working[:, is_read][:, :, is_read]:
        graphs.append(nx.relabel_nodes(nx.DiGraph(adjacency), dict(enumerate(names))))
        graphs[-1].add_edges_from((name, observation) for name in names)
    chosen = {observation: LinearGaussian()} if hidden.reader.network is None else {}
    # Alone even under torchrun: the other processes may never ask for the model.
    options = FitOptions(seed, time_limit, workers=Workers())
    model = AveragedModel.fitted(
        graphs, data, chosen, names if structure.score == "linear" else [], options
    )
    return LatentModel(model.state, hidden)
