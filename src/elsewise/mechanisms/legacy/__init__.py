"""Earlier versions of mechanisms, kept only so that their files open with the same answers.

They can answer, but not learn: a new fit uses their successors.
"""

from elsewise.mechanisms.legacy import autoencoder, flow_matching_1, flow_matching_2

__all__ = ["autoencoder", "flow_matching_1", "flow_matching_2"]
