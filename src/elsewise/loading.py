"""`load`: a file to whichever object it holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elsewise.errors import InputError
from elsewise.io.model_file import Saved, read_saved

if TYPE_CHECKING:
    from elsewise.mechanisms import Mechanism
    from elsewise.training.devices import Device


def load(
    path: str | Path,
    mechanisms: "Mapping[str, Mechanism] | None" = None,
    *,
    device: "Device" = "auto",
) -> Any:
    """Open a saved model or posterior, from this release or any earlier one.

    Args:
        path: A file written by `save`.
        mechanisms: Name to a mechanism, for each variable whose mechanism is code that a file
            cannot hold: a `Function`, an `AdditiveNoise`, or a subclass that is not registered.
            It must have the saved settings, and give the saved answers.
        device: Where its networks answer, as in `SCM.fit`. It need not be where they trained.

    Returns:
        An object of the class that was saved.

    >>> model.save("model.safetensors")
    >>> list(ew.load("model.safetensors").kinds)
    ['age', 'dose', 'treated', 'pressure']
    """
    saved = read_saved(path)
    if saved.description.get("type") == "Checkpoint":
        raise InputError(f"{path} is the checkpoint of a fit. Repeat that fit to get its model.")
    try:
        return _restored(saved, mechanisms or {}, device)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged: its description and weights disagree ({error})."
        ) from error


def _restored(saved: Saved, mechanisms: "Mapping[str, Mechanism]", device: "Device") -> Any:
    """Imports wait until the file is known to be good, and a posterior over graphs needs few."""
    type_name = saved.description["type"]
    if mechanisms and type_name in ("GraphPosterior", "LatentPosterior", "LatentModel"):
        raise InputError(f"A {type_name} has no mechanism of yours, so leave mechanisms= out.")
    if type_name == "GraphPosterior":
        from elsewise.discovery.posterior import GraphPosterior

        if device != "auto":
            raise InputError("A GraphPosterior has no networks. Give device= to its `fit` instead.")
        return GraphPosterior._from_saved(saved)
    from elsewise.training.devices import resolved_device

    device = resolved_device(device)
    if type_name in ("LatentPosterior", "LatentModel"):
        from elsewise.latent.model import LatentModel
        from elsewise.latent.posterior import LatentPosterior

        cls = LatentModel if type_name == "LatentModel" else LatentPosterior
        return cls._from_saved(saved, device)
    from elsewise.scm.averaged import AveragedModel
    from elsewise.scm.saving import state_from_saved
    from elsewise.scm.scm import SCM

    # A user's subclass of SCM is saved under its own name.
    state = state_from_saved(saved, mechanisms, device)
    return AveragedModel(state) if type_name == "AveragedModel" else SCM._from_state(state)
