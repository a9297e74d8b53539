"""The mechanism that each kind of variable gets unless the user chooses another."""

from elsewise.data.kinds import Kind
from elsewise.mechanisms.base import Mechanism
from elsewise.mechanisms.counts.negative_binomial import NegativeBinomial
from elsewise.mechanisms.image.flow_matching import FlowMatching
from elsewise.mechanisms.scalar.discrete import CountSteps, GumbelMax, OrderedSteps
from elsewise.mechanisms.scalar.spline_flow import SplineFlow

_IN_ORDER_OF_PREFERENCE = (
    SplineFlow,
    OrderedSteps,
    GumbelMax,
    CountSteps,
    FlowMatching,
    NegativeBinomial,
)


def default_mechanism(kind: Kind) -> Mechanism:
    return next(choice for choice in _IN_ORDER_OF_PREFERENCE if kind.name in choice.kinds)()
