"""Brain-like slices and volumes that age, with true counterfactual images."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from elsewise.data.dataset import Dataset

GRAPH = "age -> image"
_YOUNGEST, _OLDEST = 20.0, 80.0


@dataclass(frozen=True)
class Scans:
    """`count` people. Each keeps their own warp, texture and noise in every world.

    Thirty years widen the ventricles by about a third, shrink the brain by 2%, and dim grey matter
    by 4%. `shape` has two sides for slices, and three for volumes.
    """

    count: int
    shape: tuple[int, ...] = (96, 96)
    seed: int = 0

    def ages(self) -> np.ndarray:
        return np.random.default_rng([self.seed, 0]).uniform(_YOUNGEST, _OLDEST, self.count)

    def render(self, age: np.ndarray | None = None) -> Dataset:
        """The people as they are, or truly as they would have been at each `age`."""
        age = self.ages() if age is None else age
        images = np.stack([self._scan(person, years) for person, years in enumerate(age)])
        kinds = {"image": "volume" if len(self.shape) == 3 else "image"}
        return Dataset(pd.DataFrame({"age": age}), arrays={"image": images}, kinds=kinds)

    def _scan(self, person: int, age: float) -> np.ndarray:
        generator = np.random.default_rng([self.seed, 1, person])
        axes = [np.linspace(-1, 1, side, dtype=np.float32) for side in self.shape]
        points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        warp = [waves(points, generator, frequency=3) for _ in self.shape]
        points = points + 0.035 * np.stack(warp, -1)
        decades = (age - 50) / 10
        brain, grey = _anatomy(_before_ageing(points, decades), edge=0.8 / min(self.shape))
        texture = 3 * waves(points, generator, frequency=12) * (brain > 40)
        pixels = brain - 0.0133 * decades * 120 * grey + texture + 8
        # Like every edge, the scalp is as blurred as a scanner of this resolution would leave it.
        scalp = (_radius(points, 0.88, 0.74) - 1) * min(self.shape) / 3.4
        pixels += 200 * np.exp(-(scalp**2))
        return np.rint(pixels + generator.normal(0, 2.5, self.shape)).clip(0, 255).astype(np.uint8)


def waves(points: np.ndarray, generator: np.random.Generator, frequency: float) -> np.ndarray:
    """A smooth random field of unit spread."""
    directions = generator.normal(0, frequency / 2**0.5, (points.shape[-1], 16))
    phases = generator.uniform(0, 2 * np.pi, 16)
    return np.sin((points @ directions + phases).astype(np.float32)).sum(-1) / 8**0.5


def _radius(points: np.ndarray, length: float, width: float) -> np.ndarray:
    """One on an ellipse, or on an ellipsoid that is as high as it is wide."""
    half_axes = np.array([width, length, width], np.float32)[-points.shape[-1] :]
    return np.linalg.norm(points / half_axes, axis=-1)


def _before_ageing(points: np.ndarray, decades: float) -> np.ndarray:
    """Where the tissue now at `points` lies in the anatomy of a 50-year-old."""
    widening = 0.11 * decades * np.exp(-(_radius(points, 0.45, 0.3) ** 2))
    return points * np.exp(0.007 * decades - widening)[..., None]


def _anatomy(points: np.ndarray, edge: float) -> tuple[np.ndarray, np.ndarray]:
    """The grey level, and the share of grey matter. They are the same in everyone."""
    shared = np.random.default_rng(0)
    folds, grain = waves(points, shared, frequency=14), waves(points, shared, frequency=20)
    radius = _radius(points, 0.78, 0.64)
    mirrored = points.copy()
    mirrored[..., -1] = np.abs(points[..., -1]) - 0.1
    inside = expit((1 + 0.02 * folds - radius) * 0.7 / edge)
    white = expit((0.76 + 0.07 * folds - radius) * 0.7 / edge)
    ventricle = expit((1 - _radius(mirrored, 0.3, 0.085)) * 0.1 / edge)
    tissue = inside * (1 - ventricle)
    level = tissue * (120 + 65 * white + 6 * grain) + 22 * (inside - tissue)
    return level, tissue * (1 - white)
