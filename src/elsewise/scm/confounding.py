"""The fit of variables that share a hidden cause.

Each is fitted, by its usual mechanism, on values from which the hidden cause's part has been taken,
and replaced by that of another row. That part is then noise like any other.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.diagnostics import IdentificationWarning, UncertaintyWarning, warn
from elsewise.errors import InputError, listing
from elsewise.graphs.bidirected import confounding
from elsewise.graphs.order import causal_order
from elsewise.mechanisms import Mechanism, OrderedSteps
from elsewise.mechanisms.base import drawing_from
from elsewise.mechanisms.fitting import refit_mechanism
from elsewise.mechanisms.scalar.basis import plain_basis, smooth_basis
from elsewise.mechanisms.variants import Assessment, Variants, varied
from elsewise.randomness import torch_generator
from elsewise.scm.control_function import ControlFunction, LatentScale
from elsewise.scm.engine.copula import Copula
from elsewise.stats.least_squares import f_test, residuals, with_intercept

Basis = Callable[[Mapping[str, Kind], Parents, int], Tensor]

_MIN_EXPERIMENT_ROWS = 10
_NOISE_DRAWS, _NOISE_DRAWS_OF_A_VARIANT = 64, 2
# The first stage's F below which an instrument is weak (Staiger and Stock 1997).
_WEAK = 10.0
_MAX_WIDENING = 10.0


@dataclass
class _Removal:
    """A hidden cause's part in one variable. `swap` is another row's controls less a row's own."""

    partners: list[str]
    scale: LatentScale
    fit: ControlFunction
    swap: Tensor
    widening: float


class Confounding:
    """Call `rows_for` in causal order, each time with the earlier mechanisms fitted."""

    def __init__(
        self,
        graph: nx.DiGraph,
        kinds: Mapping[str, Kind],
        codes: Mapping[str, np.ndarray],
        was_set: Mapping[str, np.ndarray],
        seed: int,
    ) -> None:
        self.graph, self.pairs, self.kinds, self.codes = graph, confounding(graph), kinds, codes
        self.was_set, self.seed = was_set, seed
        self.names = [name for name in causal_order(graph) if self.pairs[name]]
        self.correlation = torch.eye(len(self.names), dtype=torch.float64)
        self.experimented = [name for name in graph if was_set[name].sum() >= _MIN_EXPERIMENT_ROWS]
        self.unresolved: list[str] = []
        self.weak: dict[str, str] = {}
        self.removals: dict[str, _Removal] = {}
        self.mechanisms: dict[str, Mechanism] = {}
        self.variants: dict[str, Variants] = {}

    def template_for(self, name: str, chosen: Mechanism | None) -> Mechanism | None:
        """It must have one normal noise."""
        kind = self.kinds[name]
        if name not in self.names:
            return chosen
        problem = f"{name!r} shares a hidden cause with {listing(self.pairs[name])}, but"
        if kind.is_array or any(self.kinds[one].is_array for one in self.graph.pred[name]):
            raise InputError(
                f"{problem} it is an image or vector, or an effect of one. Hidden causes can be "
                "modelled only among single values. Measure the cause, or leave the <-> out."
            )
        if not kind.is_ordered and len(kind.labels) > 2:
            raise InputError(
                f"{problem} its categories have no order for that cause to move it along. Give "
                "them one with ew.Ordinal, or compare two of them."
            )
        if chosen is not None and type(chosen).sample_noise is not Mechanism.sample_noise:
            raise InputError(
                f"{problem} the noise of {type(chosen).__name__} is not one fitted standard "
                "normal. Use the default mechanism for it."
            )
        return OrderedSteps() if chosen is None and not kind.is_ordered else chosen

    def rows_for(self, name: str, rows: Rows, mechanism: Mechanism) -> Rows:
        """What `mechanism` is to be fitted on."""
        self.mechanisms[name] = mechanism
        if name not in self.names or not (partners := self._resolvable_partners(name)):
            return rows
        earlier = self._earlier(name)
        needed = {one for other in earlier for one in (other, *self.graph.pred[other])}
        rows = rows[~np.isnan([self.codes[one][rows.positions] for one in needed]).any(0)]
        basis = plain_basis if mechanism.is_linear else smooth_basis
        parents = {parent: self.kinds[parent] for parent in rows.parent_columns}
        curves = with_intercept(basis(parents, rows.parents, len(rows)))
        controls = self._controls(name, partners, rows, self.mechanisms, _NOISE_DRAWS)
        instruments, widening = [], 1.0
        for partner, control in zip(partners, controls.T, strict=True):
            if partner not in parents or partner in self.experimented:
                # It then varies in earnest among rows with the same parents.
                instruments.append(control[:, None])
                continue
            sources = self._sources(name, partner)
            instruments.append(self._columns(sources, rows, plain_basis))
            strength = self._first_stage(name, partner, instruments[-1], rows, basis)
            widening = max(widening, _widening(strength))
            if strength < _WEAK:
                self._warn_of_weakness(name, partner, sources, strength)
        scale = LatentScale(self.kinds[name], rows.value)
        fit = scale.fit(curves, controls, torch.cat(instruments, 1))
        others = controls[torch.randperm(len(rows), generator=self._generator(name, "swap"))]
        # Chance must not tie the replacement to the parents.
        others = residuals(curves, others)[0]
        self.removals[name] = _Removal(partners, scale, fit, others - controls, widening)
        self._note_correlation(name, partners, fit)
        return self._shifted(name, rows, fit.strengths)

    def assessed(
        self, name: str, rows: Rows, signs: Tensor, assessment: Assessment | None
    ) -> Assessment | None:
        """With the uncertainty of λ, which a refit turns into that of the weights."""
        removal = self.removals.get(name)
        if assessment is None or removal is None:
            self.variants[name] = assessment.variants if assessment else {}
            if removal is not None:
                message = (
                    f"The mechanism of {name!r} cannot carry the uncertainty of its hidden cause's "
                    "strength, so intervals will be too narrow. Use a built-in mechanism for it."
                )
                warn(UncertaintyWarning(message, [name]))
            return assessment
        changes = self._strength_changes(name, rows, signs.double())
        variants, fitted = dict(assessment.variants), self.mechanisms[name].state_dict()
        for place, (change, step) in enumerate(zip(changes, changes.std(1), strict=True)):
            step = step / removal.widening * torch.eye(len(changes))[place]
            ends = [
                self._refitted(name, rows, removal.fit.strengths + way * step) for way in (1, -1)
            ]
            for key in variants.keys() & fitted.keys():
                # A spread is no straight line in λ, and has little part in effects.
                if "scale" not in key:
                    slope = (ends[0][key] - ends[1][key]) / (2 * step[place])
                    variants[key] = (
                        variants[key] + torch.tensordot(change, slope.double(), 0).float()
                    )
        self.variants[name] = variants
        return assessment._replace(variants=variants)

    def copula(self) -> Copula:
        correlation = self.correlation.tolist()
        return Copula(self.names, correlation, self.unresolved, self.experimented, self.weak)

    def _earlier(self, name: str) -> list[str]:
        """Those before it to which a chain of hidden causes leads."""
        before = self.names[: self.names.index(name) + 1]
        linked = nx.node_connected_component(self.pairs.subgraph(before), name)
        return [other for other in before[:-1] if other in linked]

    def _sources(self, name: str, partner: str) -> list[str]:
        """What bears on the partner's control, and is no parent of `name`."""
        linked = nx.node_connected_component(self.pairs.subgraph(self._earlier(name)), partner)
        found = {one for other in linked for one in (other, *self.graph.pred[other])}
        if partner in self.graph.pred[name]:
            # A variable that shares the hidden cause is no instrument.
            found -= set(self.pairs[name])
        return sorted(
            one for one in found - set(self.graph.pred[name]) if not self.kinds[one].is_array
        )

    def _resolvable_partners(self, name: str) -> list[str]:
        """Each needs a source of its own."""
        partners = [other for other in self._earlier(name) if other in self.pairs[name]]
        choices = nx.Graph()
        choices.add_nodes_from(partners)
        for partner in partners:
            choices.add_edges_from(
                (partner, ("source", one)) for one in self._sources(name, partner)
            )
            if partner in self.experimented:
                choices.add_edge(partner, ("experiment", partner))
        matched = nx.bipartite.maximum_matching(choices, partners)
        if any(partner not in matched for partner in partners):
            self.unresolved.append(name)
            # The mechanism must then follow the observations, which other routes rely on.
            return [one for one in partners if one not in self.graph.pred[name] and one in matched]
        return partners

    def _controls(
        self,
        name: str,
        partners: list[str],
        rows: Rows,
        mechanisms: Mapping[str, Mechanism],
        draws: int,
    ) -> Tensor:
        earlier, noises = self._earlier(name), []
        for other in earlier:
            mechanism, generator = mechanisms[other], self._generator(other, "noise")
            parents = {parent: self.codes[parent] for parent in mechanism.parent_kinds}
            own = Rows(self.codes[other], parents, rows.positions)
            count = draws if mechanism.is_ambiguous(own.value, own.parents).any() else 1
            total = sum(
                drawing_from(generator, mechanism.abduct, own.value, own.parents)
                for _ in range(count)
            )
            noises.append(torch.tensor(~self.was_set[other][rows.positions]) * total / count)
        places = [self.names.index(other) for other in earlier]
        controls = torch.stack(noises, 1) @ self.correlation[places][:, places].inverse()
        return controls[:, [earlier.index(partner) for partner in partners]]

    def _columns(self, names: list[str], rows: Rows, basis: Basis) -> Tensor:
        codes = {name: torch.tensor(self.codes[name][rows.positions]) for name in names}
        return basis({name: self.kinds[name] for name in names}, codes, len(rows))

    def _first_stage(
        self, name: str, partner: str, instruments: Tensor, rows: Rows, basis: Basis
    ) -> float:
        """The F statistic of the instruments for the partner, given the other earlier parents."""
        others = set(self.graph.pred[name]) - {partner} - nx.descendants(self.graph, partner)
        given = with_intercept(self._columns(sorted(others), rows, basis))
        y = self._columns([partner], rows, plain_basis)
        return float(f_test(given, instruments, y).statistic.mean())

    def _warn_of_weakness(self, name: str, partner: str, sources: list[str], f: float) -> None:
        self.weak[name] = (
            f"Weak instrument: {listing(sources)} hardly moves {partner!r} (F = {f:.1f}, where "
            f"{_WEAK:g} is wanted). Its effect on {name!r} is poorly known, and intervals are "
            "widened for that. Find a stronger instrument, or more rows."
        )
        warn(IdentificationWarning(self.weak[name], [*sources, partner, name]))

    def _note_correlation(self, name: str, partners: list[str], fit: ControlFunction) -> None:
        place, places = (
            self.names.index(name),
            [self.names.index(one) for one in self._earlier(name)],
        )
        covariances = self.correlation.new_zeros(len(self.names))
        covariances[[self.names.index(partner) for partner in partners]] = fit.strengths
        own = covariances[places]
        shared = float(own @ self.correlation[places][:, places].inverse() @ own)
        row = own / math.sqrt(shared + max(fit.variance, shared / 100))
        self.correlation[place, places] = self.correlation[places, place] = row

    def _shifted(self, name: str, rows: Rows, strengths: Tensor) -> Rows:
        removal, column = self.removals[name], self.codes[name].copy()
        column[rows.positions] = removal.scale.shifted(
            removal.fit, removal.swap @ strengths, self._generator(name, "latent")
        )
        return replace(rows, column=column)

    def _refitted(self, name: str, rows: Rows, strengths: Tensor) -> dict[str, Tensor]:
        twin = copy.deepcopy(self.mechanisms[name])
        refit_mechanism(twin, self._shifted(name, rows, strengths), self._generator(name, "refit"))
        return twin.state_dict()

    def _strength_changes(self, name: str, rows: Rows, signs: Tensor) -> Tensor:
        """Of shape (partners, variants): a wild bootstrap, in which the controls vary too."""
        removal, earlier = self.removals[name], self._earlier(name)
        twins = {
            other: varied(
                self.mechanisms[other], self.variants.get(other, {}), range(signs.shape[1])
            )
            for other in earlier
        }
        drives = [
            self._controls(name, removal.partners, rows, mechanisms, _NOISE_DRAWS_OF_A_VARIANT)
            @ removal.fit.strengths
            for mechanisms in (
                dict(zip(twins, one, strict=True)) for one in zip(*twins.values(), strict=True)
            )
        ]
        changes = removal.fit.influence.T @ (
            removal.fit.errors[:, None] * signs - torch.stack(drives, 1)
        )
        return removal.widening * (changes - changes.mean(1, keepdim=True))

    def _generator(self, name: str, purpose: str) -> Generator:
        return torch_generator(self.seed, "hidden cause", name, purpose)


def _widening(strength: float) -> float:
    """About how much wider Anderson and Rubin's (1949) 90% interval is than the usual one."""
    return 1 / math.sqrt(max(1 - 1.645**2 / max(strength, 1e-9), _MAX_WIDENING**-2))
