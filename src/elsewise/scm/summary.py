"""A fitted model, one row a variable."""

import math

import pandas as pd

from elsewise.mechanisms import FlowMatching, Mechanism
from elsewise.mechanisms.image.base import ArrayMechanism
from elsewise.scm.state import ModelState


def summary_table(state: ModelState) -> pd.DataFrame:
    rows = {}
    for family in state.families[0]:
        fitted = state.fitted[family]
        mechanism = fitted.replicates[0]
        edits = mechanism.achieved_edits() if isinstance(mechanism, ArrayMechanism) else {}
        rows[family.name] = {
            "kind": mechanism.kind.name,
            "parents": ", ".join(family.parents),
            "mechanism": type(mechanism).__name__,
            "form": form_of(mechanism),
            "rows": fitted.rows_used,
            "held_out_fit": float(mechanism.held_out_fit)
            if isinstance(mechanism, FlowMatching)
            else math.nan
            if fitted.held_out_fit is None
            else fitted.held_out_fit,
            "edit_achieved": {parent: round(edit.share, 2) for parent, edit in edits.items()}
            or math.nan,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variable")


def form_of(mechanism: Mechanism) -> str:
    """What its fit chose, if it had a choice. A user's mechanism may mean something else."""
    form = getattr(mechanism, "form", "")
    return form if isinstance(form, str) else ""
