"""A mechanism's life before its first query: built, fitted, and made ready."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.data.rows import Rows
from elsewise.mechanisms.base import Mechanism, is_built_in
from elsewise.networks.features import ParentFeatures
from elsewise.randomness import as_global, building_layers
from elsewise.training.budget import Budget
from elsewise.training.checkpoint import prefixed
from elsewise.training.devices import CPU
from elsewise.training.trainer import Trainer

_SECONDS_TO_FINISH, _SHARE_TO_FINISH = 2.0, 0.03


def built(
    template: Mechanism,
    name: str,
    kind: Kind,
    parents: Mapping[str, Kind],
    generator: torch.Generator,
) -> Mechanism:
    """A new mechanism with the settings of `template`, and its first weights."""
    ancestors = (cls for cls in type(template).__mro__ if cls is not Mechanism)
    has_our_layers = any(map(is_built_in, ancestors))
    with building_layers(generator) if has_our_layers else as_global(generator):
        mechanism = template.unfitted()
        mechanism.build(name, kind, parents)
    return mechanism


def fit_mechanism(
    mechanism: Mechanism,
    train: Rows,
    held_out: Rows,
    generator: torch.Generator,
    budget: Budget,
    trainer: Trainer,
    key: str = "",
) -> None:
    """Call `start`, train the `stages`, and call `finish`. `key` names it in the checkpoint."""
    mechanism.eval()
    if weights := trainer.checkpoint.get(f"{key}/fitted"):
        mechanism.load_state_dict(weights)
    else:
        with _drawing(mechanism, generator) as source, torch.no_grad():
            train, held_out = replace(train, generator=source), replace(held_out, generator=source)
            mechanism.start(train, held_out, budget.part("start"))
            training = budget.part(share=1 - _SHARE_TO_FINISH, reserve=_SECONDS_TO_FINISH)
            stages = mechanism.stages(len(train))
            trainer.run(mechanism, mechanism.name, stages, train, held_out, training, key)
            mechanism.finish(train, held_out, budget.part("finish"))
        trainer.workers.align(mechanism)
        state = prefixed("fitted", mechanism.state_dict())
        trainer.checkpoint.put(key, state, at_once=mechanism.is_heavy)
    make_ready(mechanism, trainer.workers.device)


def can_refit(mechanism: Mechanism) -> bool:
    return type(mechanism).refit is not Mechanism.refit and not mechanism.is_heavy


def refit_mechanism(mechanism: Mechanism, rows: Rows, generator: torch.Generator) -> None:
    with _drawing(mechanism, generator) as source, torch.no_grad():
        mechanism.refit(replace(rows, generator=source))


def make_ready(mechanism: Mechanism, device: torch.device) -> None:
    """For queries, which give a mechanism tensors on the CPU and want the same back."""
    mechanism.eval().zero_grad()
    if device == CPU:
        return
    if mechanism.computes_on_device:
        mechanism.to(device)
        return
    # Any other computes on the CPU, apart from the encoders of its parents.
    for module in mechanism.modules():
        if isinstance(module, ParentFeatures):
            for encoder in module.encoders.to(device):
                encoder.register_forward_pre_hook(_inputs_to_device)
                encoder.register_forward_hook(_output_to_cpu)


def _inputs_to_device(encoder: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    device = next(encoder.parameters()).device
    return tuple(tensor.to(device) for tensor in inputs)


def _output_to_cpu(encoder: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.cpu()


@contextmanager
def _drawing(mechanism: Mechanism, generator: torch.Generator) -> Iterator[torch.Generator | None]:
    """The generator for its `Rows`. A user's code may draw from the global one, so it gets that."""
    has_users_networks = any(map(callable, mechanism.settings.values()))
    if is_built_in(type(mechanism)) and not has_users_networks:
        yield generator
    else:
        with as_global(generator):
            yield None
