"""`check`: test a fitted model against data."""

from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import torch

from elsewise.checks.findings import FLAGGED, Finding
from elsewise.checks.images import check_array
from elsewise.checks.noise import Noises, fit_findings, independence_findings, invariance_findings
from elsewise.data.dataset import Data
from elsewise.data.kinds import Image, Kind
from elsewise.diagnostics import TrainingRowsWarning, warn
from elsewise.randomness import numpy_generator, seeded
from elsewise.scm.engine.worlds import Individuals, World
from elsewise.scm.model import CausalModel, checked_cases

_MAX_ROWS, _MAX_ARRAY_VALUES = 20_000, 2**26


@dataclass
class Report:
    """What `check` found.

    Attributes:
        findings: One row a check: check, subject, verdict, figure, limit and message.
        assumptions: What the answers rest on that no data can test.
        includes_training_rows: Whether the model was fitted on some of these rows.
    """

    findings: pd.DataFrame
    assumptions: list[str]
    includes_training_rows: bool
    graph: nx.DiGraph
    kinds: dict[str, Kind]
    observed: pd.DataFrame
    sampled: pd.DataFrame
    examples: dict[str, list[tuple[str, np.ndarray]]]

    @property
    def flagged(self) -> pd.DataFrame:
        return self.findings[self.findings["verdict"] == FLAGGED]

    @property
    def summary(self) -> str:
        counts = self.findings["verdict"].value_counts()
        return (
            f"{len(self.findings)} checks: "
            f"{', '.join(f'{count} {verdict}' for verdict, count in counts.sort_index().items())}."
        )

    def save(self, path: str | Path) -> None:
        """Write one self-contained HTML page."""
        from elsewise.views.report import write_report

        write_report(self, path)

    def __repr__(self) -> str:
        problems = (
            f"  {row.check}, {row.subject} ({row.figure:.2f}): {row.message}"
            for row in self.flagged.itertuples()
        )
        return "\n".join([self.summary, *problems])

    def _repr_html_(self) -> str:
        from elsewise.views.report import report_html

        return report_html(
            summary=self.summary,
            findings=self.findings,
            flagged=self.flagged,
            assumptions=self.assumptions,
            includes_training_rows=self.includes_training_rows,
            graph=self.graph,
            kinds=self.kinds,
            observed=self.observed,
            sampled=self.sampled,
            examples=self.examples,
        )


def check(model: CausalModel, data: Data, *, seed: int = 0) -> Report:
    """Test a model's mechanisms on `data`, which should be rows that it was not fitted on.

    Of an ensemble or an average over graphs, it tests the first member: `model.mechanisms`.
    """
    data = checked_cases(model, data)
    if includes_training_rows := model.state.was_fitted_on_some_of(data):
        warn(
            TrainingRowsWarning(
                "The model was fitted on some of these rows, which flatters it. Check it on held-out "
                "rows."
            )
        )
    most = min(
        _MAX_ROWS,
        _MAX_ARRAY_VALUES // sum(int(np.prod(kind.shape)) for kind in model.kinds.values()),
    )
    if len(data) > most:
        data = data[np.sort(numpy_generator(seed).choice(len(data), most, replace=False))]
    seen, examples = model._observed(data), {}
    with seeded(seed, "check"):
        with torch.no_grad():
            noises = Noises.of(model, seen)
            findings = [
                *fit_findings(noises),
                *independence_findings(noises),
                *invariance_findings(noises),
            ]
        for name in (name for name, kind in model.kinds.items() if kind.is_array):
            own = check_array(model, data, seen, name)
            findings += own.findings
            if isinstance(model.kinds[name], Image) and own.examples:
                examples[name] = own.examples
    observed = pd.DataFrame({name: seen.values[name].numpy() for name in noises.noise})
    return Report(
        pd.DataFrame(findings, columns=Finding._fields),
        _assumptions(model),
        includes_training_rows,
        model.graph,
        model.kinds,
        observed,
        _sampled_codes(model, seen, list(observed), seed),
        examples,
    )


@torch.no_grad()
def _sampled_codes(model: CausalModel, seen: World, names: list[str], seed: int) -> pd.DataFrame:
    """New individuals under the same experiments as the rows seen."""
    count = len(next(iter(seen.is_set.values())))
    is_slow = any(model.mechanisms[name].is_heavy for name in names)
    rows = torch.arange(count if is_slow else max(count, 4000)) % count
    cases = Individuals(model.mechanisms, seen, torch.arange(count), count, seed).leading_to(*names)
    world = cases.with_noises(rows, {}).under({}) if names else World()
    return pd.DataFrame({name: world.values[name].numpy() for name in names})


def _assumptions(model: CausalModel) -> list[str]:
    kinds = {kind.name for kind in model.kinds.values()}
    assumptions = [
        "Each edge points the right way. A reversed edge between neighbours generally fits as "
        "well, and passes these checks.",
        "No hidden variable causes two neighbours. Such confounding is absorbed into the edge "
        "between them, and passes too.",
        "Setting a variable changes nothing else directly, and the cases asked about are like "
        "those fitted on.",
    ]
    if kinds - {"categorical", "image", "vector"}:
        assumptions.append(
            "A case keeps its rank: had a variable's parents been different, the case would sit "
            "at the same quantile of it."
        )
    if "categorical" in kinds:
        assumptions.append(
            "A category changes only towards one that became relatively likelier (Gumbel-max). "
            "Other couplings fit equally well."
        )
    if kinds & {"image", "vector"}:
        assumptions.append(
            "What the network keeps of an image or vector, when its parents change, is what would "
            "really have stayed."
        )
    return assumptions
