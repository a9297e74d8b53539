"""A user's classifier, as numbers to average and decisions to compare."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from elsewise.data.kinds import Kind
from elsewise.data.tensors import network_input
from elsewise.errors import InputError

_MAX_LABELS = 1000
_WANTED = "It must give each image a score, a label, or a row of scores."


class Classifier:
    """Called on images, it gives (images, outputs). A label is given as its place in `labels`."""

    def __init__(self, function: Any, kind: Kind) -> None:
        if not callable(function) or isinstance(function, type):
            raise InputError(
                "classifier must be a function of a batch of images, or a torch module, not "
                f"{type(function).__name__}. For a scikit-learn model, wrap its predict_proba."
            )
        self.function, self.kind = function, kind
        self.labels: dict[Any, int] = {}
        self._names: list[Any] = []

    @property
    def outputs(self) -> list[Any]:
        """Their names. Each label that was seen is an output."""
        return sorted(self.labels, key=str) or (["score"] if self._names == [0] else self._names)

    def output(self, place: int, scores: np.ndarray) -> np.ndarray:
        if self.labels:
            return (scores[..., 0] == self.labels[self.outputs[place]]).astype(float)
        return scores[..., place]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        is_module = isinstance(self.function, torch.nn.Module)
        given = self._by_module(images) if is_module else self.function(images)
        given = getattr(given, "logits", given)
        if isinstance(given, torch.Tensor):
            given = (given.double() if given.is_floating_point() else given).numpy(force=True)
        if not isinstance(given, dict | pd.DataFrame) and np.ndim(given) not in (1, 2):
            raise InputError(f"The classifier gave an array of shape {np.shape(given)}. {_WANTED}")
        table = pd.DataFrame(given)
        if len(table) != len(images) or table.isna().any(axis=None):
            raise InputError(
                f"The classifier gave {len(table.dropna())} answers for {len(images)} images. "
                + _WANTED
            )
        self._names = list(table)
        if table.shape[1] > 1 or table.dtypes.iloc[0].kind in "fb":
            return table.to_numpy(float)
        places = [self.labels.setdefault(label, len(self.labels)) for label in table.iloc[:, 0]]
        if len(self.labels) > _MAX_LABELS:
            raise InputError(f"The classifier gave over {_MAX_LABELS} labels. A score is a float.")
        return np.array(places, float)[:, None]

    def decisions(self, scores: np.ndarray, threshold: float | None) -> tuple[np.ndarray, str]:
        """For each output, what is decided; and the rule, in words."""
        is_probability = scores.min() >= 0 and scores.max() <= 1
        are_rivals = not is_probability or np.allclose(scores.sum(-1), 1, atol=0.01)
        if self.labels:
            return scores, "the label"
        if threshold is None and scores.shape[-1] > 1 and are_rivals:
            return np.broadcast_to(scores.argmax(-1)[..., None], scores.shape), "the largest output"
        if threshold is None and not is_probability and not scores.min() < 0 < scores.max():
            return np.full(scores.shape, np.nan), "unknown without a threshold"
        threshold = (0.5 if is_probability else 0.0) if threshold is None else threshold
        return scores > threshold, f"whether an output is above {threshold:g}"

    def _by_module(self, images: np.ndarray) -> Any:
        module, inputs = self.function, network_input(self.kind, images)
        modes = {part: part.training for part in module.modules()}
        try:
            # In training mode, dropout would pass for an effect, and batch statistics would move.
            module.eval()
            with torch.no_grad():
                return module(inputs.to(next(module.parameters(), inputs)))
        finally:
            for part, is_training in modes.items():
                part.training = is_training
