"""The built-in mechanisms, by the kind they serve and by the name they are saved under."""

from elsewise import mechanisms
from elsewise.data.kinds import Kind

_DEFAULTS = (
    mechanisms.SplineFlow,
    mechanisms.OrderedSteps,
    mechanisms.GumbelMax,
    mechanisms.CountSteps,
    mechanisms.FlowMatching,
)

SAVEABLE: dict[str, type[mechanisms.Mechanism]] = {
    family.__name__: family
    for family in (
        *_DEFAULTS,
        mechanisms.LinearGaussian,
        mechanisms.ConditionalVAE,
        mechanisms.CouplingFlow,
    )
}


def default_mechanism(kind: Kind) -> mechanisms.Mechanism:
    return next(family for family in _DEFAULTS if kind.name in family.kinds)()
