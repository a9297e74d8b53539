"""Which rows are held out, and which make a bootstrap resample."""

import numpy as np
import pandas as pd

from elsewise.data.rows import Rows
from elsewise.errors import InputError
from elsewise.randomness import numpy_generator


class Splitter:
    """It never parts the rows of a group."""

    def __init__(self, groups: np.ndarray, seed: int) -> None:
        self.seed, self.group = seed, pd.factorize(groups)[0]
        self.group_count = self.group.max(initial=0) + 1
        self.rank = numpy_generator(seed, "split").permutation(self.group_count)[self.group]

    def split(self, rows: Rows, is_heavy: bool) -> tuple[Rows, Rows]:
        ranks = self.rank[rows.positions]
        wanted = min(len(rows) // 10, 500) if is_heavy else min(len(rows) * 15 // 100, 5000)
        last = np.partition(ranks, max(wanted - 1, 0))[max(wanted - 1, 0)]
        held_out = ranks < last if last == ranks.max() else ranks <= last
        if not held_out.any():
            raise InputError(
                "All rows of a variable are in one group, so none can be held out. Check groups."
            )
        return rows[~held_out], rows[held_out]

    def resample(self, rows: Rows, member: int) -> Rows:
        """The Poisson bootstrap: a member gives each group one weight, in every mechanism."""
        generator = numpy_generator(self.seed, "resample", member)
        while True:
            copies = generator.poisson(1, self.group_count)[self.group[rows.positions]]
            if np.count_nonzero(copies) >= min(len(rows), 3):
                return rows[np.repeat(np.arange(len(rows)), copies)]
