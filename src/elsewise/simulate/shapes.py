"""A coloured shape over a textured background, with true counterfactual images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import hsv_to_rgb

from elsewise.data.dataset import Dataset

SIDE = 64
FORMS = ("circle", "square", "triangle")
GRAPH = "form -> size -> hue; form, size, hue, x, y -> image"
_ROWS, _COLUMNS = np.indices((SIDE, SIDE), np.float32) + 0.5


@dataclass(frozen=True)
class Shapes:
    """`count` cases. Each keeps its background and the turn of its shape in every world."""

    count: int
    seed: int = 0

    def variables(self, do: Mapping[str, Any] | None = None) -> pd.DataFrame:
        noise = np.random.default_rng([self.seed, 0]).uniform(-1, 1, (self.count, 5)).T
        frame, do = pd.DataFrame(index=range(self.count)), do or {}
        frame["form"] = do.get("form", np.array(FORMS)[(1.5 * (noise[0] + 1)).astype(int)])
        frame["size"] = do.get("size", 10 + frame["form"].map(FORMS.index) + 3 * noise[1])
        frame["hue"] = do.get("hue", 0.4 + 0.04 * (frame["size"] - 11) + 0.2 * noise[2])
        frame["x"] = do.get("x", SIDE / 2 + 14 * noise[3])
        frame["y"] = do.get("y", SIDE / 2 + 14 * noise[4])
        return frame

    def render(self, do: Mapping[str, Any] | None = None) -> Dataset:
        """The cases as they are, or truly as they would have been under `do`."""
        frame = self.variables(do)
        colours = hsv_to_rgb([(hue % 1, 0.85, 240) for hue in frame["hue"]] / np.array([1, 1, 255]))
        images = np.empty((self.count, SIDE, SIDE, 3), np.uint8)
        for case, cover in enumerate(self.cover(do)[..., None]):
            pixels = (1 - cover) * self._background(case) + cover * 255 * colours[case]
            images[case] = np.clip(np.rint(pixels), 0, 255)
        return Dataset(frame, arrays={"image": images})

    def cover(self, do: Mapping[str, Any] | None = None) -> np.ndarray:
        """The share of each pixel that the shape hides."""
        turns = np.random.default_rng([self.seed, 1]).uniform(-0.3, 0.3, self.count)
        cases = self.variables(do).itertuples()
        distances = (
            _distance(case.form, _COLUMNS - case.x, _ROWS - case.y, case.size, turn)
            for case, turn in zip(cases, turns, strict=True)
        )
        return np.stack([np.clip(0.5 - gap, 0, 1).astype(np.float32) for gap in distances])

    def _background(self, case: int) -> np.ndarray:
        """A tint, a broad wave of colour, finer stripes, and grain."""
        generator = np.random.default_rng([self.seed, 2, case])
        pixels = generator.uniform(70, 130) + generator.uniform(-15, 15, 3)
        for periods, strength in (
            ((40, 90), generator.uniform(-20, 20, 3)),
            ((8, 16), np.full(3, generator.uniform(6, 14))),
        ):
            angle, phase = generator.uniform(0, 2 * np.pi, 2)
            along = np.cos(angle) * _COLUMNS + np.sin(angle) * _ROWS
            wave = np.sin(2 * np.pi * along / generator.uniform(*periods) + phase)
            pixels = pixels + wave[..., None] * strength
        return pixels + generator.normal(0, 2, (SIDE, SIDE, 1))


def _distance(
    form: str, right: np.ndarray, down: np.ndarray, size: float, turn: float
) -> np.ndarray:
    """Pixels outside the outline; negative inside."""
    if form == "circle":
        return np.hypot(right, down) - size
    sides, inner_radius = (4, 0.85 * size) if form == "square" else (3, 0.65 * size)
    normals = turn + np.pi / 2 + 2 * np.pi * np.arange(sides) / sides
    reaches = [np.cos(normal) * right + np.sin(normal) * down for normal in normals]
    return np.max(reaches, axis=0) - inner_radius
