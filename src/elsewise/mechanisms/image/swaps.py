"""Trial edits, which give each row another's value of one parent, and how far they went."""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from elsewise.data.kinds import Categorical
from elsewise.data.rows import Rows
from elsewise.networks.encoders import ArrayScaling
from elsewise.networks.features import ParentFeatures
from elsewise.networks.grids import averaged, blurred, working_sides
from elsewise.randomness import torch_generator
from elsewise.stats.least_squares import least_squares, with_intercept

_CANDIDATE_DONORS, _LEAST_SWAPS = 8, 5
_MIN_READABILITY, _STANDARD_ERRORS = 0.1, 3.0
_EDGE_CELLS = {2: 10, 3: 5}


class Swap:
    """A donor differs in `parent` and is much alike in the others, so the new parents are usual.

    Attributes:
        parents: The rows' parents after the swap.
        old: Their standardised columns before it, and `new` after.
        columns: Which of those are the swapped parent's.
    """

    def __init__(self, features: ParentFeatures, rows: Rows, parent: str) -> None:
        self.rows, self.parent = rows, parent
        kind = features.plain_kinds[parent]
        self.is_label = isinstance(kind, Categorical) or len(getattr(kind, "labels", ())) == 2
        self.old, self.columns = features.of(rows), features.slices()[parent]
        shape = len(rows), _CANDIDATE_DONORS
        candidates = torch.randint(len(rows), shape, generator=torch_generator(0)).to(rows.device)
        gaps = (self.old[candidates] - self.old[:, None]).square()
        own = gaps[..., self.columns].sum(2)
        best = (gaps.sum(2) - own).where(own > 0, math.inf).argmin(1, keepdim=True)
        donors = candidates.gather(1, best)[:, 0]
        self.parents = rows.parents | {parent: rows.parents[parent][donors]}
        self.new = features.plain(self.parents, len(rows))

    def share(self, before: Tensor, after: Tensor, asked: Tensor) -> float:
        """How far a reading moves in the direction `asked`, over how far it does in real cases.

        That is its regression on the parents. If it hardly follows this one, the share is NaN.
        """
        before, after, asked = before.double(), after.double(), asked.double()
        design = with_intercept(self.old)
        projection = least_squares(design, torch.eye(len(design)).to(design))
        weights = projection[1:].T @ ((self.new - self.old).T @ asked)
        real, dof = (weights * before).sum(), len(design) - (design * projection.T).sum()
        residuals = before - design @ projection @ before
        error = ((weights @ residuals.T).square().sum() / dof.clamp(min=1e-6)).sqrt()
        if dof < 3 or real <= max(
            _MIN_READABILITY * asked.square().sum(), _STANDARD_ERRORS * error
        ):
            return math.nan
        moved = ((after - before) * asked).sum(1)
        expected = ((self.new - self.old) @ projection[1:] @ before * asked).sum(1)
        shares = [float(moved.sum() / real)]
        for rows in self._pairs_of_labels():
            if expected[rows].sum() > _MIN_READABILITY * asked[rows].square().sum():
                own = moved[rows] / expected[rows].mean()
                # It counts only as far from one as it is beyond doubt.
                doubt = 2 * float(own.std()) / len(own) ** 0.5
                shares.append(float(own.mean() + (1 - own.mean()).clamp(-doubt, doubt)))
        return max(shares, key=lambda share: abs(1 - share))

    def _pairs_of_labels(self) -> list[Tensor]:
        """The rows that swap each two labels, so that an easy pair cannot hide a hard one."""
        if not self.is_label:
            return []
        labels = torch.stack([own[self.parent] for own in (self.rows.parents, self.parents)], 1)
        pairs = labels.sort(1).values.cpu().unique(dim=0, return_inverse=True)[1]
        members = ((pairs == pair).nonzero()[:, 0] for pair in pairs.unique())
        return [rows.to(labels.device) for rows in members if len(rows) >= _LEAST_SWAPS]


class EdgeReader:
    """Reads the parents off the directions of an image's edges, by ridge regression.

    A ghost or a smear changes brightness where the parent would, which can satisfy a network. It
    leaves the case's own edges where they were, and that shows here.
    """

    def __init__(self, scaling: ArrayScaling, features: ParentFeatures, real: Rows) -> None:
        self.scaling = scaling
        edges = torch.cat([self._edges(batch.value) for batch in real.batches(64)])
        edges = edges - edges.mean(0)
        gram = edges @ edges.T
        gram.diagonal().add_(gram.diagonal().mean() + 1e-9)
        self.weights = edges.T @ torch.linalg.solve(gram, features.of(real))

    def share(self, swap: Swap, edited: Tensor) -> float:
        weights, asked = self.weights[:, swap.columns], (swap.new - swap.old)[:, swap.columns]
        before, after = (self._edges(own) @ weights for own in (swap.rows.value, edited))
        return swap.share(before, after, asked)

    def _edges(self, values: Tensor) -> Tensor:
        """Each cell's structure tensor, with most of its contrast divided out."""
        images = self.scaling(values)
        sides = working_sides(images.shape[2:])
        if min(sides, default=0) < 2:
            return images.new_zeros(len(images), 0).double()
        slopes = torch.gradient(averaged(images, sides), dim=list(range(2, images.ndim)))
        size = (torch.cat(slopes, 1).square().sum(1, keepdim=True) + 1e-8).sqrt()
        products = [
            (a * b).sum(1, keepdim=True) / size for a, b in combinations_with_replacement(slopes, 2)
        ]
        cells = [min(side, _EDGE_CELLS[len(sides)]) for side in sides]
        pooled = averaged(blurred(torch.cat([size, *products], 1)), cells).flatten(2)
        contrast = pooled[:, :1] + 0.3 * pooled[:, :1].mean(2, keepdim=True)
        return (pooled[:, 1:] / contrast).flatten(1).double()
