"""A counterfactual's edits of an image as functions, which masks and tiles are put through."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from elsewise.data.rows import Parents, as_tensor, take
from elsewise.mechanisms.base import Mechanism, drawing_from
from elsewise.randomness import torch_generator
from elsewise.scm.engine.individuals import Individuals
from elsewise.scm.engine.worlds import Edges, World, differs

Edit = Callable[[np.ndarray], np.ndarray]
"""What the change of one case's parents does to any images."""


@torch.no_grad()
def edited(mechanism: Mechanism, old: Parents, new: Parents, images: np.ndarray) -> np.ndarray:
    """The parents have an entry for each image, or one for all."""
    values = as_tensor(images)
    old, new = (
        {name: codes.expand(len(values), *codes.shape[1:]) for name, codes in parents.items()}
        for parents in (old, new)
    )
    if mechanism.can_edit_directly:
        return mechanism.edit_directly(values, old, new).numpy()
    noise = drawing_from(torch_generator(0, "edit"), mechanism.abduct, values, old)
    return mechanism.generate(noise, new).numpy()


def edits(
    mechanism: Mechanism, cases: Individuals, world: World, held: Edges
) -> Iterator[tuple[int, int, Edit | None]]:
    """Each entry's row, draw and edit, which is None where its parents are as observed."""
    old = {name: cases.factual.values[name] for name in mechanism.parent_kinds}
    new = {name: (old if (name, mechanism.name) in held else world.values)[name] for name in old}
    is_changed = torch.zeros(len(cases.rows), dtype=torch.bool)
    for name in old:
        is_changed |= differs(old[name], new[name])
    for entry, (row, draw) in enumerate(
        zip(cases.rows.tolist(), cases.draws.tolist(), strict=True)
    ):
        edit = partial(edited, mechanism, take(old, [entry]), take(new, [entry]))
        yield row, draw, edit if is_changed[entry] else None
