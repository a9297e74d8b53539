"""How each variable follows from its parents and its own noise, and what your own would need."""

from elsewise.data.kinds import Kind
from elsewise.data.rows import Rows
from elsewise.mechanisms import legacy  # noqa: F401 (importing it registers those versions)
from elsewise.mechanisms.base import Mechanism
from elsewise.mechanisms.counts.negative_binomial import NegativeBinomial
from elsewise.mechanisms.image.autoencoder import ConditionalVAE
from elsewise.mechanisms.image.coupling_flow import CouplingFlow
from elsewise.mechanisms.image.flow_matching import FlowMatching
from elsewise.mechanisms.linear import LinearGaussian
from elsewise.mechanisms.registry import register
from elsewise.mechanisms.scalar.additive_noise import AdditiveNoise
from elsewise.mechanisms.scalar.discrete import CountSteps, GumbelMax, OrderedSteps
from elsewise.mechanisms.scalar.function import Function
from elsewise.mechanisms.scalar.spline_flow import SplineFlow
from elsewise.networks.features import ParentFeatures
from elsewise.training.budget import Budget
from elsewise.training.stage import Stage

__all__ = [
    "AdditiveNoise",
    "Budget",
    "ConditionalVAE",
    "CountSteps",
    "CouplingFlow",
    "FlowMatching",
    "Function",
    "GumbelMax",
    "Kind",
    "LinearGaussian",
    "Mechanism",
    "NegativeBinomial",
    "OrderedSteps",
    "ParentFeatures",
    "Rows",
    "SplineFlow",
    "Stage",
    "register",
]
