"""Any scikit-learn regressor as the mean of a mechanism."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from elsewise.data.kinds import Kind
from elsewise.data.rows import Parents, Rows
from elsewise.errors import InputError
from elsewise.mechanisms.base import Mechanism
from elsewise.networks.features import ParentFeatures, plain_columns
from elsewise.stats.transforms import NormalisingSpline, normal_log_density
from elsewise.training.budget import Budget

_FOLDS = 5


class AdditiveNoise(Mechanism):
    """value = regressor(parents) + noise, where the noise may have any shape (Hoyer et al. 2008).

    The regressor sees one column for each parent, in alphabetical order and in the data's units.
    A category of three or more labels takes one indicator column for each. The noise's
    distribution comes from cross-validated residuals, so a regressor that fits its own rows
    exactly still gets the right spread.

    A model file holds no code and no training rows, and a regressor may be made of both. So keep
    `model.mechanisms[name].regressor` yourself, with joblib for instance, and hand it back:
    `ew.load(path, mechanisms={name: AdditiveNoise(fitted_regressor)})`.

    Args:
        regressor: A scikit-learn regressor or pipeline. A fit works on a clone of it, and seeds
            any `random_state` that is None.

    >>> from sklearn.linear_model import Ridge
    >>> scm = ew.SCM("age, dose -> pressure", {"pressure": ew.mechanisms.AdditiveNoise(Ridge())})
    >>> scm.fit(patients).mechanisms["pressure"].regressor.coef_.round(1)
    array([ 0.5, -2. ])
    """

    kinds = ("real",)
    is_heavy = False
    unsaved_attribute = "regressor"
    spread: Tensor

    def __init__(self, regressor: Any) -> None:
        super().__init__(regressor=regressor)
        is_estimator = all(hasattr(regressor, name) for name in ("fit", "predict", "get_params"))
        if isinstance(regressor, type) or not is_estimator:
            raise InputError(
                f"AdditiveNoise takes a scikit-learn regressor, such as Ridge(), not {regressor!r}."
            )
        self.regressor = regressor

    def unfitted(self) -> Self:
        # It keeps a fitted regressor, which `load` needs and which a new fit only clones.
        return type(self)(self.regressor)

    def build(self, name: str, kind: Kind, parents: Mapping[str, Kind]) -> None:
        super().build(name, kind, parents)
        ParentFeatures(parents).refuse_embedded("AdditiveNoise", name)
        if not parents:
            raise InputError(f"{name!r} has no parents to regress on. Leave it to the default.")
        self.spline = NormalisingSpline()
        self.register_buffer("spread", torch.ones((), dtype=torch.float64))

    def start(self, train: Rows, held_out: Rows, budget: Budget) -> None:
        self.refit(train + held_out)

    def refit(self, rows: Rows) -> None:
        from sklearn.base import clone, is_classifier
        from sklearn.model_selection import GroupKFold, cross_val_predict

        if is_classifier(self.regressor):
            raise InputError(f"The mean of {self.name!r} needs a regressor, not a classifier.")
        regressor = clone(self.regressor)
        seed = int(torch.randint(2**31, (), generator=rows.generator))
        for name, value in regressor.get_params().items():
            if name.endswith("random_state") and value is None:
                regressor.set_params(**{name: seed})
        x, y = self._columns(rows.parents), rows.value.numpy()
        # A resample repeats rows, and the copies of one must share a fold.
        folds = GroupKFold(min(_FOLDS, len(np.unique(rows.positions))))
        predicted = cross_val_predict(regressor, x, y, groups=rows.positions, cv=folds)
        residuals = torch.tensor(y - predicted.ravel())
        self.spread = residuals.std().clamp(min=1e-9 * (y.std() or 1.0))
        self.spline.fit(residuals / self.spread)
        self.regressor = regressor.fit(x, y)

    def generate(self, noise: Tensor, parents: Parents) -> Tensor:
        return self._mean(parents) + self.spread * self.spline.inverse(noise)

    def abduct(self, value: Tensor, parents: Parents, generator: Generator | None = None) -> Tensor:
        return self.spline((value - self._mean(parents)) / self.spread)[0]

    def log_prob(
        self, value: Tensor, parents: Parents, generator: Generator | None = None
    ) -> Tensor:
        noise, log_slope = self.spline((value - self._mean(parents)) / self.spread)
        return normal_log_density(noise) + log_slope - self.spread.log()

    def _mean(self, parents: Parents) -> Tensor:
        predicted = self.regressor.predict(self._columns(parents))
        return torch.tensor(np.ravel(predicted), dtype=torch.float64)

    def _columns(self, parents: Parents) -> np.ndarray:
        blocks = [plain_columns(kind, parents[name]) for name, kind in self.parent_kinds.items()]
        return torch.cat(blocks, 1).numpy(force=True)
