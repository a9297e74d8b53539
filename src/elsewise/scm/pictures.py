"""The parts of a counterfactual that lie outside the equations: fields, masks and padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from elsewise.data.cases import Cases
from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Kind, Mask, Picture
from elsewise.data.large_arrays import row_slices
from elsewise.errors import InputError, listing
from elsewise.scm.edits import Edit, edits
from elsewise.scm.engine.batch import Batch
from elsewise.scm.engine.interventions import Interventions
from elsewise.scm.engine.results import Collector
from elsewise.scm.engine.worlds import Edges, World
from elsewise.scm.masks import followed
from elsewise.scm.state import ModelState
from elsewise.scm.tiles import tiled_change, tiles


def field_kinds(kinds: Mapping[str, Kind], data: Dataset) -> dict[str, Kind]:
    """Of the model's images and volumes, at the size that they have in `data`."""
    fields: dict[str, Kind] = {}
    for name, kind in kinds.items():
        if isinstance(kind, Picture) and name in data:
            axes = kind.spatial_axes
            sides = data[name].shape[1 : 1 + axes]
            if len(sides) < axes or np.less(sides, kind.shape[:axes]).any():
                raise InputError(f"{name!r} is smaller than the model's patches, which are {kind}.")
            fields[name] = replace(kind, shape=sides + kind.shape[axes:], affine=())
    if not fields:
        raise InputError("tile (--tile) needs an image or volume that the model and the data have.")
    return fields


@dataclass
class Pictures:
    """It completes a collector's answers. `fields` are edited here, and not by the engine."""

    state: ModelState
    cases: Cases
    fields: Mapping[str, Kind]
    actions: Interventions
    held: Edges

    def __post_init__(self) -> None:
        data = self.cases.source
        assert data is not None
        arrays = {name: data.kind(name) for name in set(data.names) - set(data.to_frame())}
        self.masks = {
            name: kind
            for name in data.names
            if isinstance(kind := arrays.get(name), Mask) and kind.of in self.state.kinds
        }
        self.labels = {name: data[name] for name in self.masks}
        for name in (*self.fields, *(kind.of for kind in self.masks.values())):
            if name in self.actions or not self.cases.is_complete(name):
                raise InputError(
                    f"{name!r} is set or missing, so there is no edit for its masks or tiles to "
                    "follow. Leave those out, with data[[...]]."
                )
        for name in self.fields:
            graphs = set(self.state.graphs)
            unknown = [
                one for graph in graphs for one in graph.pred[name] if not self._is_given(one)
            ]
            if others := unknown + [one for graph in graphs for one in graph.succ[name]]:
                raise InputError(
                    f"A field cannot tell or cause {listing(dict.fromkeys(others))}. With tile "
                    f"(--tile), {name!r} needs all its parents given, and no effects."
                )

    def _is_given(self, name: str) -> bool:
        return self.cases.is_complete(name) and name not in self.fields

    def add(
        self,
        collector: Collector,
        batch: Batch,
        worlds: Sequence[World],
        member_of_draw: np.ndarray,
    ) -> None:
        for name in dict.fromkeys([*self.fields, *(kind.of for kind in self.masks.values())]):
            for cases, world in zip(batch.individuals, worlds, strict=True):
                mechanism = self.state.members[member_of_draw[cases.draws[0]]][name]
                for row, draw, edit in edits(mechanism, cases, world, self.held):
                    edit = None if self.cases.is_set(name)[row] else edit
                    self._add_entry(collector, name, row, draw, edit)
        for name, kind in self.cases.kinds.items():
            if isinstance(kind, Picture) and name in self.cases and name not in self.actions:
                observed, answers = self.cases.codes[name][batch.place[0]], collector.values[name]
                kind.restore_padding(observed[:, None], answers[batch.place])

    def _add_entry(
        self, collector: Collector, name: str, row: int, draw: int, edit: Edit | None
    ) -> None:
        image, patch = self.cases.codes[name][row], self.state.kinds[name]
        if name in self.fields:
            collector.was_set[name][row, draw] = self.cases.is_set(name)[row]
            result = collector.values[name][row, draw]
            change = None if edit is None else tiled_change(edit, image, patch)
            for part in row_slices(image):
                result[part] = patch.decode(image[part] + (0 if change is None else change[part]))
        for mask in (mask for mask, kind in self.masks.items() if kind.of == name):
            collector.was_set[mask][row, draw] = False
            labels, result = self.labels[mask][row], collector.values[mask][row, draw]
            for place in tiles(image.shape, patch, overlap=0):
                own = labels[place]
                result[place] = own if edit is None else followed(edit, image[place], own)
