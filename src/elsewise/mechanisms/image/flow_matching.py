"""The default mechanism for images, volumes and vectors."""

from collections.abc import Callable, Mapping

import torch
from torch import Generator, Tensor, nn

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError, check_count
from elsewise.mechanisms.image.base import ArrayMechanism
from elsewise.mechanisms.image.distillation import Distillation
from elsewise.mechanisms.image.flow import Condition, Flow
from elsewise.mechanisms.image.flow_trials import FlowTrials
from elsewise.mechanisms.image.parent_effects import ImageEffects, effects_for
from elsewise.mechanisms.image.predictor import training_steps
from elsewise.mechanisms.registry import register
from elsewise.networks.conditional import USUAL_WIDTH, network_maker
from elsewise.networks.editor import Editor
from elsewise.networks.encoders import hidden_matrices
from elsewise.training.budget import Budget
from elsewise.training.devices import size_factor
from elsewise.training.stage import Stage


def _usual_batch_size(kind: Kind) -> int:
    return min(64, max(4, 2**18 // kind.size)) if kind.spatial_axes else 256


@register("FlowMatching", version=2)
class FlowMatching(ArrayMechanism):
    """What the parents do to every case, learned directly, and then a flow for what is left.

    For images the first part is a mean image and a gain, or the deformation of a template; for
    vectors it is a linear trend. The flow (Lipman et al. 2023) gives samples and densities. It also
    takes part in counterfactuals if what is left depends on the parents. Its edits of images are
    then distilled into one pass of an *editor*, which answers if it reproduces them on held-out
    images. docs/images.md says how each part is chosen.

    The noise of a new case is a standard normal code. That of an observed case also holds the case
    and its parents, so `generate` gives exactly the counterfactual that any other route gives.

    Args:
        steps: The flow's Euler steps. By default 8 for images and 48 for vectors.
        distil: False trains no editor, and leaves its time and its answers to the flow.
        width: The channels of the network's first level. By default 32, and more on a large GPU.
        batch_size: Rows in each step of training. By default it follows from their size.
        network: Your own, in place of the built-in U-Net: a function
            `(in_channels, out_channels, sides, embedding_size)` that makes a `torch.nn.Module`.
            It is called as `module(x, embedding)`, with x of shape (n, in_channels, *sides), and
            gives (n, out_channels, *sides). It trains best if its output starts at zero.
        encoder: Your own network for inferring the parents from an image: a function
            `(in_channels, sides, outputs)` that makes a module from (n, in_channels, *sides) to
            (n, outputs).

    >>> data = ew.Dataset(patients[["age"]], arrays={"panel": patients[["dose", "pressure"]]})
    >>> scm = ew.SCM("age -> panel", {"panel": ew.mechanisms.FlowMatching()}).fit(data, steps=10)
    >>> scm.counterfactual(data[:3], {"age": 60})["panel"].shape
    (3, 2)
    """

    density_caveat = "an estimate, by integrating the flow's divergence"
    flow_edits: Tensor
    is_distilled: Tensor
    acts_by_gain: Tensor
    visible_step: Tensor
    held_out_fit: Tensor

    def __init__(
        self,
        steps: int | None = None,
        distil: bool = True,
        *,
        width: int | None = None,
        batch_size: int | None = None,
        network: Callable[..., nn.Module] | None = None,
        encoder: Callable[..., nn.Module] | None = None,
    ) -> None:
        for name, count in {"steps": steps, "width": width, "batch_size": batch_size}.items():
            if count is not None:
                check_count(count, name, maximum=1024 if name == "width" else 10_000)
        for name, maker in {"network": network, "encoder": encoder}.items():
            if isinstance(maker, nn.Module) or not (maker is None or callable(maker)):
                raise InputError(
                    f"{name} must be a function or class that makes a torch.nn.Module."
                )
        if network is not None and width is not None:
            raise InputError("width is that of the built-in network. Give either it or network.")
        super().__init__(
            steps=steps,
            distil=distil,
            width=width,
            batch_size=batch_size,
            network=network,
            encoder=encoder,
        )

    def for_device(self, device: torch.device) -> "FlowMatching":
        """Wider, and with larger batches, where there is room. As settings, a file keeps both."""
        factor, settings = size_factor(device), dict(self.settings)
        if factor == 1 or type(self) is not FlowMatching:
            return self
        if settings["network"] is None:
            settings["width"] = settings["width"] or 8 * round(USUAL_WIDTH * factor**0.5 / 8)
        settings["batch_size"] = settings["batch_size"] or factor * _usual_batch_size(self.kind)
        return FlowMatching(**settings)

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        is_image, features, settings = bool(kind.spatial_axes), self.features.size, self.settings
        self.code_size, self.residual_size = self.size, 1 + features + self.size
        self.effects = effects_for(kind, self.scaling, self.features, may_deform=True)
        make_network = network_maker(self.shape, settings["width"], settings["network"])
        make_shallow = network_maker(self.shape, settings["width"], settings["network"], depth=1)
        steps = settings["steps"] or (8 if is_image else 48)
        self.flow = Flow(self.shape, features, steps, make_network)
        self.batch_size = settings["batch_size"] or _usual_batch_size(kind)
        distils = settings["distil"] and is_image and parents
        self.editor = Editor(self.shape[0], features, make_shallow) if distils else None
        self.register_buffer("flow_edits", torch.tensor(not is_image))
        self.register_buffer("is_distilled", torch.tensor(False))
        self.register_buffer("acts_by_gain", torch.zeros(len(parents), dtype=torch.bool))
        self.register_buffer("visible_step", torch.eye(features))
        self.register_buffer("held_out_fit", torch.tensor(torch.nan))

    @property
    def form(self) -> str:
        parts = self.effects.describe()
        if self.flow_edits:
            parts.append("editor" if self.is_distilled else "flow")
        return " + ".join(parts)

    def start(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        super().start(train, held_out, budget)
        self.effects.start(train, budget)

    def generator_stages(self, rows: int) -> list[Stage]:
        modules = nn.ModuleList([self.features, self.flow])
        effects = self.effects
        is_determined = isinstance(effects, ImageEffects) and bool(effects.is_determined)
        flow = Stage(
            self.loss,
            modules,
            # Where the parents fix the image, little is left for the flow to learn.
            training_steps(rows, 30) // (4 if is_determined else 1),
            self.batch_size,
            3e-3,
            hidden_matrices(modules),
            heavy=True,
            name="flow",
        )
        stages = [*effects.stages(rows), flow]
        if isinstance(effects, ImageEffects) and self.parent_kinds and not is_determined:
            flow.conclude = FlowTrials(self, effects).decide
            if self.editor is not None:
                stages.append(Distillation(self, self.editor).stage(rows))
        return stages

    def finish(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        super().finish(train, held_out, budget)
        rows = held_out.at_most(max(8, min(500, 2**21 // self.size)))
        scaled, features = self.scaling(rows.value), self.features(rows.parents, len(rows))
        missed = (scaled - self.effects.expected(features)).square().mean()
        self.held_out_fit.fill_(1 - missed / scaled.var(0, correction=min(1, len(rows) - 1)).mean())

    def loss(self, rows: Rows) -> Tensor:
        features = self.features(rows.parents, len(rows))
        with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            standard = self.effects.remove(self.scaling(rows.value), features)
        return self.flow.loss(standard, self.condition(features), rows.generator)

    def condition(self, features: Tensor) -> Condition:
        if not isinstance(self.effects, ImageEffects):
            return Condition(features)
        with torch.no_grad():
            return Condition(features, self.effects.mean(features), self.effects.bounds(features))

    @property
    def can_edit_directly(self) -> bool:
        return True

    def edit_directly(self, value: Tensor, parents: Parents, new_parents: Parents) -> Tensor:
        return self._bounded(self._in_chunks(self._edited_values, value, parents, new_parents))

    def as_the_flow_sees(self, old: Tensor, new: Tensor) -> Tensor:
        """The new features, without the change of any parent that acts through the gain alone.

        The flow could only add error to that. Such a parent follows the others as it does in the
        data, so that the flow stays where it was trained.
        """
        with torch.autocast(old.device.type, enabled=False):
            return old + (new - old) @ self.visible_step

    def _edit(self, scaled: Tensor, old: Tensor, new: Tensor) -> Tensor:
        effects = self.effects
        if not isinstance(effects, ImageEffects):
            edited = self.flow.edit(effects.remove(scaled, old), Condition(old), Condition(new))
            return effects.restore(edited, new)
        if not self.flow_edits:
            return effects.edit(scaled, old, new)
        standard, seen = effects.remove(scaled, old), self.as_the_flow_sees(old, new)
        if self.editor is not None and self.is_distilled:
            edited = self.editor(standard, old, seen, (effects.mean(old), effects.mean(seen)))
        else:
            edited = self.flow.edit(standard, self.condition(old), self.condition(seen))
        if effects.deforms:
            # Warping there and back would blur the case, so the flow's change is added instead.
            return effects.edit(scaled, old, new) + edited - standard
        return effects.restore(edited, new)

    def _edited_values(self, value: Tensor, old: Parents, new: Parents) -> Tensor:
        features = self.features(old, len(value)), self.features(new, len(value))
        return self._unscaled(self._edit(self.scaling(value), *features))

    def _encode(self, value: Tensor, parents: Parents) -> Tensor:
        scaled, features = self.scaling(value), self.features(parents, len(value))
        code, _ = self.flow.invert(self.effects.remove(scaled, features), self.condition(features))
        is_observed = code.new_ones(len(code), 1)
        return torch.cat([code.flatten(1), is_observed, features, scaled.flatten(1)], 1)

    def _decode(self, noise: Tensor, parents: Parents) -> Tensor:
        code, is_observed, old, case = noise.split([self.size, 1, self.features.size, self.size], 1)
        features, seen = self.features(parents, len(noise)), is_observed[:, 0] > 0
        scaled = noise.new_empty(len(noise), *self.shape)
        if seen.any():
            scaled[seen] = self._edit(case[seen].view(-1, *self.shape), old[seen], features[seen])
        if not seen.all():
            condition = self.condition(features[~seen])
            standard = self.flow.generate(code[~seen].view(-1, *self.shape), condition)
            scaled[~seen] = self.effects.restore(standard, condition.features)
        return self._unscaled(scaled)

    def _log_density(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        features = self.features(parents, len(value))
        standard = self.effects.remove(self.scaling(self._dequantised(value, generator)), features)
        log_determinant = self.effects.log_determinant(features) + self.scaling.log_determinant()
        return (
            self.flow.log_density(standard, self.condition(features), generator) + log_determinant
        )
