"""How each variable follows from its parents and its own noise."""

from elsewise.mechanisms.array.autoencoder import ConditionalVAE
from elsewise.mechanisms.array.coupling_flow import CouplingFlow
from elsewise.mechanisms.array.flow_matching import FlowMatching
from elsewise.mechanisms.base import Mechanism
from elsewise.mechanisms.linear import LinearGaussian
from elsewise.mechanisms.scalar.discrete import CountSteps, GumbelMax, OrderedSteps
from elsewise.mechanisms.scalar.function import Function
from elsewise.mechanisms.scalar.spline_flow import SplineFlow

__all__ = [
    "ConditionalVAE",
    "CountSteps",
    "CouplingFlow",
    "FlowMatching",
    "Function",
    "GumbelMax",
    "LinearGaussian",
    "Mechanism",
    "OrderedSteps",
    "SplineFlow",
]
