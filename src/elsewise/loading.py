"""`load`: a file to whichever object it holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elsewise.discovery.posterior import GraphPosterior
from elsewise.errors import InputError
from elsewise.io.model_file import Saved, read_saved
from elsewise.latent.model import LatentModel
from elsewise.latent.posterior import LatentPosterior
from elsewise.mechanisms import Mechanism
from elsewise.scm.averaged import AveragedModel
from elsewise.scm.scm import SCM
from elsewise.scm.state import ModelState


def load(path: str | Path, mechanisms: Mapping[str, Mechanism] | None = None) -> Any:
    """Open a saved model or posterior. `mechanisms` hands back any that were your own code."""
    saved = read_saved(path)
    if saved.description.get("type") == "Checkpoint":
        raise InputError(f"{path} is the checkpoint of a fit. Repeat that fit to get its model.")
    try:
        return _restored(saved, mechanisms or {})
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged: its description and weights disagree ({error})."
        ) from error


def _restored(saved: Saved, mechanisms: Mapping[str, Mechanism]) -> Any:
    match saved.description["type"]:
        case "GraphPosterior":
            return GraphPosterior.from_saved(saved)
        case "LatentPosterior":
            return LatentPosterior.from_saved(saved)
        case "LatentModel":
            return LatentModel.from_saved(saved)
        case "AveragedModel":
            return AveragedModel(ModelState.from_saved(saved, mechanisms))
        case _:
            return SCM.from_state(ModelState.from_saved(saved, mechanisms))
