"""A fitted model, one row a variable."""

import math

import pandas as pd

from elsewise.mechanisms import Mechanism
from elsewise.mechanisms.image.verdicts import verdicts_of
from elsewise.scm.state import ModelState


def summary_table(state: ModelState) -> pd.DataFrame:
    rows = {}
    for family in state.families[0]:
        fitted = state.fitted[family]
        mechanism = fitted.replicates[0]
        verdicts = verdicts_of(mechanism).items()
        explained = getattr(mechanism, "held_out_fit", fitted.held_out_fit)
        rows[family.name] = {
            "kind": mechanism.kind.name,
            "parents": ", ".join(family.parents),
            "mechanism": type(mechanism).__name__,
            "form": form_of(mechanism),
            "rows": fitted.rows_used,
            "held_out_fit": math.nan if explained is None else float(explained),
            "edit_achieved": {name: round(one.achieved, 2) for name, one in verdicts} or math.nan,
            "edit_kept": {name: round(one.kept, 2) for name, one in verdicts} or math.nan,
            "error_on_pairs": {
                name: one.errors_on_pairs for name, one in verdicts if one.errors_on_pairs
            }
            or math.nan,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variable")


def form_of(mechanism: Mechanism) -> str:
    """What its fit chose, if it had a choice. A user's mechanism may mean something else."""
    form = getattr(mechanism, "form", "")
    return form if isinstance(form, str) else ""
