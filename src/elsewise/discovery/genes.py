"""Some genes of single cells, as a table to discover a graph over."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from elsewise.data.conditions import conditions_from_targets
from elsewise.data.counts import dense_blocks, library_sizes, log_normalised
from elsewise.data.dataset import Dataset
from elsewise.data.kinds import Counts, Vector
from elsewise.errors import InputError, check_known, listing


def chosen_genes(data: Dataset, genes: Sequence[str]) -> Dataset:
    """Counts are scaled to the median library size and logged. Other values stay as they are."""
    genes = [genes] if isinstance(genes, str) else list(genes)
    scalars = data.to_frame()
    vectors = {name: data.kind(name) for name in data.names if name not in scalars}
    named = {
        name: kind for name, kind in vectors.items() if isinstance(kind, Vector) and kind.features
    }
    if len(named) != 1:
        raise InputError(
            "genes needs data with one vector whose features have names, such as that of an "
            f".h5ad file. This has {listing(named) or 'none'}."
        )
    ((name, kind),) = named.items()
    check_known(genes, kind.features, f"the features of {name!r}")
    columns, x = [kind.features.index(gene) for gene in genes], data[name]
    if isinstance(kind, Counts):
        values = log_normalised(x, float(np.median(library_sizes(x))), columns)
    else:
        values = np.vstack([block[:, columns] for _, block in dense_blocks(x)])
    frame = pd.DataFrame(values.astype(float), data.index, genes)
    condition, targets = data.condition, data.intervened
    if targets.drop(columns=genes, errors="ignore").any(axis=None):
        # An experiment on a gene that is not chosen can still shift the chosen ones.
        labels = conditions_from_targets(targets)
        condition = (
            labels if condition is None else condition.astype(str) + ", " + labels.to_numpy()
        )
    if condition is not None:
        frame[condition.name] = condition.array
    return Dataset(
        frame,
        intervened=targets.filter(items=genes),
        kinds=dict.fromkeys(genes, "real"),
        condition=None if condition is None else str(condition.name),
    )
