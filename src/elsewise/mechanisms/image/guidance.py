"""How hard a flow should push each parent's edits, if at all, as held-out cases show."""

import math
from collections.abc import Callable

from elsewise.mechanisms.image.judge import Outcome, Trial

_STRENGTHS = (1.0, 1.6, 2.5, 4.0)
# What the flow, any guidance and each unit of it must take off the squared miss. All cost a case
# some of its own detail, which the miss does not count.
_PRICE_OF_FLOW, _PRICE_OF_ANY_GUIDANCE, _PRICE_OF_GUIDANCE = 0.02, 0.03, 0.08


def best_strength(trial: Trial, tried: Callable[[float], Outcome], is_needed: bool) -> float:
    """Zero leaves the parent to the shared edit, one is the flow's own edit, and more is guided."""

    def price(strength: float) -> float:
        # The fewer the rows, the more a miss falls by chance.
        least = _PRICE_OF_FLOW + 1.5 / len(trial.rows)
        # Guidance's error is small beside the change of a label, but not beside that of a number.
        guided = _PRICE_OF_ANY_GUIDANCE * (strength > 1 and not trial.is_label)
        guided += _PRICE_OF_GUIDANCE * (strength - 1)
        return least + guided if strength else 0.0

    def cost(strength: float, outcome: Outcome) -> float:
        return trial.miss(outcome) + price(strength)

    costs, last = {0.0: math.inf if is_needed else cost(0.0, tried(0.0))}, None
    for strength in _STRENGTHS:
        if min(costs.values()) < price(strength):
            break
        outcome = tried(strength)
        costs[strength] = cost(strength, outcome)
        if last is not None:
            # Between two strengths, an outcome moves almost in a straight line.
            for share in (0.25, 0.5, 0.75):
                between = last[0] + share * (strength - last[0])
                parts = (
                    one.lerp(other, share) for one, other in zip(last[1], outcome, strict=True)
                )
                costs[between] = cost(between, Outcome(*parts))
            if costs[strength] > costs[last[0]]:
                break
        last = strength, outcome
    return min(costs, key=costs.__getitem__)
