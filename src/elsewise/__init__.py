"""Causal what-if questions on images and tables."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elsewise import diagnostics, mechanisms
    from elsewise.checks.report import check
    from elsewise.data.dataset import Dataset
    from elsewise.data.kinds import Ordinal
    from elsewise.diagnostics import ElsewiseWarning
    from elsewise.discovery.bcd.decoder import DecoderBCD
    from elsewise.discovery.observed import discover
    from elsewise.discovery.posterior import GraphPosterior
    from elsewise.errors import InputError
    from elsewise.io.graphs import read_graph, write_graph
    from elsewise.io.readers import read
    from elsewise.latent.discover import discover_latent
    from elsewise.loading import load
    from elsewise.queries.attribution import attribute
    from elsewise.queries.causation import probabilities_of_causation
    from elsewise.queries.effects import dose_response, effect, individual_effects
    from elsewise.queries.mediation import mediation
    from elsewise.scm.scm import SCM

# Loaded on first use, so that `elsewise --help` does not wait for PyTorch.
_HOMES = {
    "Dataset": "data.dataset",
    "DecoderBCD": "discovery.bcd.decoder",
    "GraphPosterior": "discovery.posterior",
    "discover": "discovery.observed",
    "discover_latent": "latent.discover",
    "ElsewiseWarning": "diagnostics",
    "InputError": "errors",
    "Ordinal": "data.kinds",
    "SCM": "scm.scm",
    "check": "checks.report",
    "attribute": "queries.attribution",
    "probabilities_of_causation": "queries.causation",
    "dose_response": "queries.effects",
    "effect": "queries.effects",
    "individual_effects": "queries.effects",
    "mediation": "queries.mediation",
    "load": "loading",
    "read": "io.readers",
    "read_graph": "io.graphs",
    "write_graph": "io.graphs",
}
_SUBPACKAGES = ("diagnostics", "mechanisms")

__all__ = [
    "SCM",
    "Dataset",
    "DecoderBCD",
    "ElsewiseWarning",
    "diagnostics",
    "GraphPosterior",
    "InputError",
    "check",
    "attribute",
    "probabilities_of_causation",
    "dose_response",
    "effect",
    "individual_effects",
    "mediation",
    "discover",
    "discover_latent",
    "Ordinal",
    "load",
    "mechanisms",
    "read",
    "read_graph",
    "write_graph",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"elsewise.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"elsewise.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'elsewise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
