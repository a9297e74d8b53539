"""What a function of an image makes of the same cases in two worlds, and how far to trust that."""

import hashlib
import math
from collections.abc import Callable

import networkx as nx
import numpy as np
from scipy import stats

from elsewise.data.cases import Cases
from elsewise.data.kinds import Picture
from elsewise.data.large_arrays import allocate
from elsewise.queries.intervals import Target
from elsewise.queries.outcomes import Outcomes
from elsewise.scm.edits import edited
from elsewise.scm.engine.individuals import Individuals
from elsewise.scm.engine.interventions import Do
from elsewise.scm.engine.worlds import World
from elsewise.scm.model import CausalModel
from elsewise.scm.state import Family

Scorer = Callable[[np.ndarray], np.ndarray]
"""From images to one number for each, or a row of them."""

_VALUES_AT_ONCE, _IMAGES_AT_ONCE = 2**21, 256
_DRAWS = 16


class ImageScores:
    """The scorer sees each distinct image once.

    An edited image is scored as it is, after editing back, and once corrected by its `Appearance`.

    Attributes:
        before: The scores under `versus`, of shape (rows, draws, outputs).
        after: Those under `do`.
        images: The first draw of each row under `do`, and under `versus`.
    """

    def __init__(
        self,
        model: CausalModel,
        cases: Cases,
        image: str,
        scorer: Scorer,
        sides: tuple[Do | None, Do | None],
        draws: int | None,
        level: float,
        seed: int,
    ) -> None:
        self.scorer, self.image, self._seen = scorer, image, dict[bytes, np.ndarray]()
        is_exact = _has_one_answer(model, cases, image, sides)
        self.outcomes = outcomes = Outcomes(
            model, cases, image, scorer, draws or _DRAWS, level, seed, is_exact=is_exact
        )
        state, query = model._state, outcomes.query
        fitted = state.fitted[Family(image, tuple(model.mechanisms[image].parent_kinds))]
        self.appearance = None if state.is_mixture else fitted.appearance
        self.has_replicates = len(fitted.replicates) > 1
        scenarios = [outcomes.scenario(side) for side in sides]
        self._tables: list[dict[str, np.ndarray]] = [{}, {}]
        self.images = allocate((2, len(cases), *outcomes.kind.shape), outcomes.kind.dtype)
        used: set[str] = set()
        for batch, scenario, worlds in query.worlds(*scenarios):
            table = self._tables[side := scenarios.index(scenario)]
            if not batch.draws.start:
                first = batch.values(image, worlds)[:, 0].numpy()
                self.images[side, batch.place[0]] = outcomes.kind.decode(first)
            used |= {name for name, rows in worlds[0].is_recomputed.items() if rows.any()}
            for one, world in zip(batch.individuals, worlds, strict=True):
                for key, values in self._of_world(one, world).items():
                    if key not in table:
                        table[key] = np.zeros((len(cases), query.draws, values.shape[1]))
                    table[key][one.rows.numpy(), one.draws.numpy()] = values
        outcomes.warn_of_certain_fits(used - {image} if self.appearance else used)
        self.after, self.before = (table["edited"] for table in self._tables)

    def estimate(
        self, target: Target, output: Scorer = lambda one: one[..., 0]
    ) -> dict[str, float]:
        """The mean change of an `output` of the scores. An edit's error counts as one deviation."""

        def change(key: str) -> np.ndarray:
            return output(self._tables[0][key]) - output(self._tables[1][key])

        intervals = self.outcomes.intervals
        found = intervals.for_mean(change("edited"), target)
        back = float(target.mean(change("back") - change("observed"))[0].mean())
        correction = float(target.mean(change("corrected") - change("edited"))[0].mean())
        variance = back**2 + correction**2 + self._fit_variance(target, output)
        reach = (found["high"] - found["low"]) / 2
        more = math.hypot(reach, stats.norm.isf((1 - intervals.level) / 2) * variance**0.5) - reach
        return found | {
            "low": found["low"] - more,
            "high": found["high"] + more,
            "standard_error": math.sqrt(found["standard_error"] ** 2 + variance),
            "edit_error": back,
        }

    def _fit_variance(self, target: Target, output: Scorer) -> float:
        """As if the change had come from regressing the training images' scores on their parents.

        The images are not paired, so that is about as well as any fit can know it.
        """
        if self.appearance is None or self.has_replicates:
            return 0.0
        steps = self._tables[0].get("step", 0) - self._tables[1].get("step", np.zeros((1, 1, 1)))
        step = (target.weights * steps.mean(1)).sum(0)
        if not step.any():
            return 0.0
        units, spreads = self.outcomes.intervals.unit_of_row, []
        for scores in (output(self.before).mean(1), output(self.after).mean(1)):
            # A group's rows err together.
            by_unit = np.bincount(units, scores - scores.mean())
            spreads.append(by_unit @ by_unit / len(units) * len(by_unit) / max(len(by_unit) - 1, 1))
        return float(np.mean(spreads) * step @ self.appearance.covariance.numpy() @ step)

    def _of_world(self, cases: Individuals, world: World) -> dict[str, np.ndarray]:
        """Each entry's scores. Where its image is no edit, all four are the same."""
        name, mechanism = self.image, cases.equations[self.image]
        observed, images = cases.factual.values[name].numpy(), world.values[name].numpy()
        scores = self._scores(images, observed)
        found = {key: scores.copy() for key in ("edited", "observed", "back", "corrected")}
        is_edited = world.is_recomputed[name] & cases.factual.usable(name, mechanism.parent_kinds)
        if not (rows := is_edited.numpy()).any():
            return found
        old, new = (
            {parent: one.values[parent][is_edited] for parent in mechanism.parent_kinds}
            for one in (cases.factual, world)
        )
        observed, images = observed[rows], mechanism.kind.decode(images[rows])
        found["observed"][rows] = self._scores(observed, observed)
        found["back"][rows] = self._scores(edited(mechanism, new, old, images), observed)
        if self.appearance is not None:
            step = self.appearance.step(mechanism.parent_kinds, old, new)
            corrected = self.appearance.corrected(observed, images, step, mechanism.kind)
            found["corrected"][rows] = self._scores(corrected, observed)
            found["step"] = np.zeros((len(rows), step.shape[1]))
            found["step"][rows] = step
        return found

    def _scores(self, codes: np.ndarray, observed: np.ndarray) -> np.ndarray:
        kind = self.outcomes.cases.kinds[self.image]
        assert isinstance(kind, Picture)
        kind.restore_padding(observed, images := kind.decode(codes))
        keys = [hashlib.blake2b(image.tobytes(), digest_size=16).digest() for image in images]
        unseen = [*{key: row for row, key in enumerate(keys) if key not in self._seen}.values()]
        size = max(1, min(_IMAGES_AT_ONCE, _VALUES_AT_ONCE // kind.size))
        for start in range(0, len(unseen), size):
            rows = unseen[start : start + size]
            self._seen.update(
                zip([keys[row] for row in rows], self.scorer(images[rows]), strict=True)
            )
        return np.stack([self._seen[key] for key in keys]).reshape(len(keys), -1)


def _has_one_answer(
    model: CausalModel, cases: Cases, image: str, sides: tuple[Do | None, Do | None]
) -> bool:
    """Whether the rows and the interventions alone fix the image's parents, for one mechanism."""
    state = model._state
    if len(state.graphs) > 1:
        return False
    graph = state.graphs[0]
    parents = set(graph.pred[image])
    for side in sides:
        actions = model._schema.interventions(side, cases)
        if any(action is None or action.distribution for action in actions.values()):
            return False
        moved = set().union(*(nx.descendants(graph, name) for name in actions))
        if any(name not in actions or actions[name].function for name in parents & moved):  # type: ignore[union-attr]
            return False
    return all(map(cases.is_complete, [image, *parents]))
