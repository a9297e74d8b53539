"""`load`: a file to whichever object it holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elsewise.data.model_file import read_saved
from elsewise.errors import InputError
from elsewise.mechanisms import Mechanism
from elsewise.scm.scm import SCM
from elsewise.scm.state import ModelState


def load(path: str | Path, mechanisms: Mapping[str, Mechanism] | None = None) -> Any:
    """Open a saved model. `mechanisms` hands back any that were your own code."""
    saved = read_saved(path)
    try:
        return SCM.from_state(ModelState.from_saved(saved, mechanisms or {}))
    except (KeyError, IndexError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged: its description and weights disagree ({error})."
        ) from error
