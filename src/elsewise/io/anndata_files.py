"""AnnData: `obs` holds the columns, and `X` the vector `expression`."""

from pathlib import Path
from typing import Any

import pandas as pd

from elsewise.errors import InputError, check_known
from elsewise.extras import require

EXPRESSION = "expression"


def read_h5ad(path: Path, layer: str | None) -> tuple[pd.DataFrame, Any, list[str]]:
    """The columns, the matrix and its features' names. Other layers are never loaded."""
    read = require("anndata.io", "cells").read_elem
    with require("h5py", "cells").File(path) as file:
        layers = {name: f"layers/{name}" for name in file.get("layers", ())}
        layers |= {"raw": "raw/X"} if "raw/X" in file and "raw" not in layers else {}
        if layer is not None:
            check_known([layer], layers, f"the layers of {path.name}")
        elif "X" not in file:
            raise InputError(f"{path.name} has no X. Name one of {list(layers)} with layer=.")
        key = "X" if layer is None else layers[layer]
        features = read(file["raw/var" if key == "raw/X" else "var"]).index
        return read(file["obs"]), read(file[key]), features.tolist()
