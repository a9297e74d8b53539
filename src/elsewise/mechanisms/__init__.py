"""How each variable follows from its parents and its own noise."""

from elsewise.mechanisms.autoencoder import ConditionalVAE
from elsewise.mechanisms.base import Mechanism
from elsewise.mechanisms.coupling_flow import CouplingFlow
from elsewise.mechanisms.discrete import CountSteps, GumbelMax, OrderedSteps
from elsewise.mechanisms.flow_matching import FlowMatching
from elsewise.mechanisms.function import Function
from elsewise.mechanisms.linear import LinearGaussian
from elsewise.mechanisms.spline_flow import SplineFlow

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
