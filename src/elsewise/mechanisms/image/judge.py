"""Whether edits of held-out cases do what was asked, and nothing else."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from elsewise.data.rows import Parents, Rows
from elsewise.mechanisms.image.predictor import Predictor
from elsewise.mechanisms.image.swaps import EdgeReader, Swap
from elsewise.mechanisms.image.verdicts import Verdict
from elsewise.networks.features import ParentFeatures
from elsewise.networks.grids import averaged, blurred
from elsewise.randomness import torch_generator

Edit = Callable[[Tensor, Parents, Parents], Tensor]
"""From values, their parents and new parents, to new values."""

_MAX_PAIRS = 48
# The size and sharpness of a curve around a line.
_KERNELS = ((0.25, 1.0), (4.0, 1.0), (16.0, 6.0))
_REFERENCE_ROWS, _REFERENCE_VALUES = 768, 2**24


class Judge:
    """Compares edits with real cases in three ways, of which the worst counts.

    The predictor's reading and the edges' must each move as in real cases. And so must many
    *traits*, the predictor's inner layers among them, which a blur or a stray mark would upset.

    Args:
        real: Rows that tell how the traits follow the parents.
    """

    def __init__(self, predictor: Predictor, real: Rows) -> None:
        self.predictor, self.features = predictor, ParentFeatures(predictor.targets)
        size = predictor.encoder.scaling.kind.size
        real = real.at_most(min(_REFERENCE_ROWS, max(64, _REFERENCE_VALUES // size)))
        self.real = real[torch.randperm(len(real), generator=torch_generator(0)).numpy()]
        self.features.to(real.device).start(real)
        self.places = self.features.of(self.real)
        self.edges = EdgeReader(predictor.encoder.scaling, self.features, self.real)
        traits = torch.cat([self._traits(batch.value) for batch in self.real.batches(64)])
        # Two estimates from different rows, whose errors cancel in a product.
        parts = [(self.places[half::2], traits[half::2]) for half in (0, 1)]
        fits = []
        for kernel in _KERNELS:
            halves = [_Smoother(*part, *kernel) for part in parts]
            misses = [
                half(places) - own for half, (places, own) in zip(halves, parts[::-1], strict=True)
            ]
            # The floor keeps a trait that the parents all but fix from outweighing the rest.
            spread = (torch.cat(misses).square().mean(0) + traits.var(0) / 4 + 1e-8).sqrt()
            fits.append((kernel, halves, spread))
        self.kernel, self.halves, self.spread = min(fits, key=lambda fit: float(fit[2].log().sum()))

    def verdict(self, rows: Rows, parent: str, edit: Edit) -> Verdict:
        trial = Trial(self, rows, parent)
        outcome = trial.outcome(edited := edit(rows.value, rows.parents, trial.parents))
        misses = (1 - outcome.shares).abs()
        worst = max(float(misses.nan_to_num().max()), trial.gap(outcome))
        achieved = math.nan if misses.isnan().all() else max(1 - worst, 0.0)
        return Verdict(
            achieved, trial.kept(edited, outcome), *self._errors_on_pairs(rows, parent, edit)
        )

    def explained(self, rows: Rows) -> float:
        """The share of the values' variance that a smooth function of the parents explains."""
        missed = (rows.value - self._mean_values(rows)).square().mean()
        return float(1 - missed / rows.value.var(0, correction=0).mean())

    def _mean_values(self, rows: Rows) -> Tensor:
        smoother = _Smoother(self.places, self.real.value.flatten(1), *self.kernel)
        return smoother(self.features.of(rows)).view_as(rows.value)

    def traits(self, values: Tensor) -> Tensor:
        return self._traits(values) / self.spread

    def expected_traits(self, places: Tensor) -> Tensor:
        """For these standardised parents, by each half of the real rows: (2, n, traits)."""
        return torch.stack([half(places) for half in self.halves]) / self.spread

    def _traits(self, values: Tensor) -> Tensor:
        encoder = self.predictor.encoder
        traits, images = [encoder.summary(values)], encoder.scaling(values)
        if images.ndim > 2:
            # How bright and how sharp each part is, whether or not the predictor cares.
            cells, smooth = [min(4, side) for side in images.shape[2:]], blurred(images)
            for part in (images, (images - smooth).abs(), (smooth - blurred(smooth, 3)).abs()):
                traits.append(averaged(part, cells).flatten(1))
        return torch.cat(traits, 1).double()

    def _errors_on_pairs(self, rows: Rows, parent: str, edit: Edit) -> list[float]:
        """Of pairs of rows in one group that differ more in this parent than in all the others."""
        if rows.groups is None:
            return []
        places, groups = self.features.of(rows).cpu(), torch.tensor(rows.groups[rows.positions])
        gaps = (places - places[:, None]).square()
        own = gaps[..., self.features.slices()[parent]].sum(2)
        pairs = ((groups == groups[:, None]) & (2 * own > gaps.sum(2))).nonzero()
        if not len(pairs):
            return []
        pairs = pairs[torch.randperm(len(pairs), generator=torch_generator(0))[:_MAX_PAIRS]]
        start, end = (rows[side.numpy()] for side in pairs.T)
        before, after = self._mean_values(start + end).chunk(2)
        kind, floor = self.predictor.encoder.scaling.kind, before.abs().mean() / 100
        guesses = (
            edit(start.value, start.parents, end.parents),
            start.value,
            start.value + after - before,
            start.value * (after.abs() + floor) / (before.abs() + floor),
        )
        return [float((one.clamp(kind.low, kind.high) - end.value).abs().mean()) for one in guesses]


class Outcome(NamedTuple):
    """Of edits: each one's change in traits, and the shares that the two readers find."""

    change: Tensor
    shares: Tensor


class Trial(Swap):
    def __init__(self, judge: Judge, rows: Rows, parent: str) -> None:
        super().__init__(judge.features, rows, parent)
        self.judge, self.before = judge, judge.traits(rows.value)
        old, new = judge.expected_traits(self.old), judge.expected_traits(self.new)
        self.own, self.expected = self.before - old.mean(0), new - old
        asked = torch.cat([self.old[:, self.columns], self.new[:, self.columns]], 1)
        self.alike = (-torch.cdist(asked, asked).square()).exp().fill_diagonal_(0)

    def outcome(self, edited: Tensor) -> Outcome:
        predictor, name, rows = self.judge.predictor, self.parent, self.rows
        before, after = (predictor.readings(values)[name] for values in (rows.value, edited))
        old, new = (
            predictor.ideal_reading(name, own[name]) for own in (rows.parents, self.parents)
        )
        shares = [self.share(before, after, new - old), self.judge.edges.share(self, edited)]
        return Outcome(self.judge.traits(edited) - self.before, torch.tensor(shares))

    def gap(self, outcome: Outcome) -> float:
        """The squared miss in traits that like edits share: one for no edit at all.

        What is a case's own, or chance, cancels in the products between different cases.
        """
        left, whole = (
            (self.alike * (first @ second.T)).sum()
            for first, second in (self.expected - outcome.change, self.expected)
        )
        return float(left.clamp(min=0) / whole) if whole > 0 else 0.0

    def miss(self, outcome: Outcome) -> float:
        """One squared miss for all three comparisons, to choose between ways to edit."""
        return self.gap(outcome) / 2 + float((1 - outcome.shares).square().nansum())

    def kept(self, edited: Tensor, outcome: Outcome) -> float:
        """The share of edits that are most like their own case, by fine detail or by traits."""
        before, after = (
            self.judge.predictor.encoder.scaling(own) for own in (self.rows.value, edited)
        )
        views = [
            ((before - blurred(before)).sign(), (after - blurred(after)).sign()),
            (self.own, self.own + outcome.change - self.expected.mean(0)),
        ]
        rows, is_found = self.rows, np.zeros(len(edited), bool)
        cases = rows.positions if rows.groups is None else rows.groups[rows.positions]
        for view in views:
            old, new = (functional.normalize((own - own.mean(0)).flatten(1)) for own in view)
            is_found |= cases[(new @ old.T).argmax(1).cpu().numpy()] == cases
        return float(is_found.mean())


class _Smoother:
    """Kernel ridge regression on the parents: a line, and a smooth curve around it."""

    def __init__(self, places: Tensor, values: Tensor, size: float, sharpness: float) -> None:
        self.places, self.mean, self.size, self.sharpness = places, values.mean(0), size, sharpness
        gram = self._kernel(places) + torch.eye(len(places), device=places.device)
        self.weights = torch.linalg.inv(gram).to(values) @ (values - self.mean)

    def _kernel(self, places: Tensor) -> Tensor:
        squares = torch.cdist(places, self.places).square() / max(1, places.shape[1] / 2)
        return 1 + places @ self.places.T + self.size * (-self.sharpness * squares / 2).exp()

    def __call__(self, places: Tensor) -> Tensor:
        return self.mean + self._kernel(places).to(self.weights) @ self.weights
