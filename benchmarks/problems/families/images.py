"""Images and volumes of random objects, on which a `cause` acts in a known way."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import elsewise as ew
from problems.layout import ROW_ORDERS, row_order
from problems.scans import waves
from problems.traits import Menu, Traits, size, which

SIDES = {"small": (16, 32), "medium": (33, 96), "large": (128, 256)}
CASES = {"few cases": (80, 200), "usual cases": (200, 600), "many cases": (1000, 3000)}
EDITS = dict.fromkeys(
    ["growth", "shift", "turn", "lighting", "tone curve", "scanners", "appearing object"], 1
)
DEPTHS = {"8-bit": (np.uint8, 255), "16-bit": (np.uint16, 4095), "float": (np.float32, 1)}
MENU = Menu(
    aspects=[
        dict(zip(SIDES, (60, 36, 4), strict=True)),
        dict(zip(CASES, (30, 65, 5), strict=True)),
        EDITS,
        {"grey": 6, "colour": 3, "volume": 1},
        dict(zip(DEPTHS, (7, 2, 1), strict=True)),
        {"aligned": 2, "unaligned": 1},
        {"one parent": 1, "second parent": 1},
        ROW_ORDERS,
    ],
    troubles=[{"own marks": 0.4}, {"repeated cases": 0.2}, {"reading noise": 0.15}],
    needs={"volume": ["small"], "many cases": ["small"]},
)
_NEW_CASES, _SCANNERS = 24, 4


class Studio:
    """Draws cases. Each keeps its own outline, texture, mark and noise in every world.

    `cause` lies in [-1, 1], or is a label's number. `other`, the second parent, adds a glow.
    """

    def __init__(self, seed: int, traits: Traits, generator: np.random.Generator) -> None:
        self.seed, self.traits, side = seed, traits, size(SIDES, traits, generator)
        self.shape = (side, max(16, int(side * generator.choice([1, 1, 0.8]))))
        self.shape += (16,) * ("volume" in traits)
        channels = 3 if "colour" in traits else 1
        self.half_axes = generator.uniform([0.55, 0.3, 0.45], [0.7, 0.45, 0.6])[: len(self.shape)]
        self.tint, self.place = generator.uniform(0.6, 1, channels), generator.uniform(-0.2, 0.2, 3)
        self.gains = generator.uniform(0.6, 1.2, (_SCANNERS, channels))
        self.offsets = generator.uniform(-0.03, 0.15, (_SCANNERS, channels))
        self.strength = generator.uniform(0.6, 1)

    def render(
        self, cases: np.ndarray, cause: np.ndarray, other: np.ndarray, marks: bool = True
    ) -> np.ndarray:
        rows = enumerate(zip(cases, cause, other, strict=True))
        images = np.stack([self._image(row, *own, marks) for row, own in rows]).clip(0, 1)
        dtype, top = DEPTHS[which(DEPTHS, self.traits)]
        images = images if "colour" in self.traits else images[..., 0]
        return (images if top == 1 else np.rint(images * top)).astype(dtype)

    def _image(self, row: int, case: int, cause: float, other: float, marks: bool) -> np.ndarray:
        traits, own = self.traits, np.random.default_rng([self.seed, 6, case])
        axes = [np.linspace(-1, 1, side) for side in self.shape]
        frame = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        amount, dimensions = self.strength * cause, len(axes)
        points = frame - own.uniform(-0.2, 0.2, dimensions) * ("unaligned" in traits)
        points[..., 1] -= 0.2 * amount * ("shift" in traits)
        angle = 0.6 * amount * ("turn" in traits)
        points[..., :2] = points[..., :2] @ np.array(
            [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        )
        points *= np.exp(-0.25 * amount * ("growth" in traits))

        def disc(centre: np.ndarray, radius: float) -> np.ndarray:
            distance = np.linalg.norm(points - centre[:dimensions], axis=-1)
            return expit((radius - distance) * self.shape[0])

        radius = np.linalg.norm(points / self.half_axes, axis=-1) + 0.05 * waves(points, own, 3)
        pattern = 0.07 * waves(points, np.random.default_rng([self.seed, 7]), 7)
        texture = 0.04 * waves(points, own, 10) + own.normal(0, 0.02)
        body = 0.35 + pattern + texture + 0.08 * other * disc(-self.place, 0.3)
        grey = 0.12 + expit((1 - radius) * self.shape[0] / 2) * body
        if "appearing object" in traits:
            grey += (0.05 - grey) * cause * disc(self.place, 0.25)
        if "own marks" in traits and marks:
            grey += 0.35 * disc(own.uniform(-0.6, 0.6, dimensions) * self.half_axes, 0.12)
        if "lighting" in traits:
            grey *= np.exp(amount * (0.15 + 0.5 * frame[..., 1]))
        pixels = grey[..., None] * self.tint
        if "tone curve" in traits:
            pixels = pixels.clip(0) ** np.exp(0.6 * amount)
        if "scanners" in traits:
            pixels = pixels * self.gains[int(cause)] + self.offsets[int(cause)]
        noise = np.random.default_rng([self.seed, 8, case, row]).normal(size=pixels.shape)
        return pixels + noise * (0.04 if "reading noise" in traits else 0.005)


@dataclass(frozen=True)
class ImageProblem:
    """A method may see `train`, `graph`, `options`, `cases` and `settings`.

    Attributes:
        options: For `fit`.
        cases: New cases, whose images would be `truth` if `cause` were at `settings`.
        unmarked: `truth` without the cases' own marks.
    """

    traits: Traits
    train: ew.Dataset
    graph: str
    options: dict[str, str]
    cases: ew.Dataset
    settings: np.ndarray
    truth: np.ndarray
    unmarked: np.ndarray


def draw(seed: int, wanted: Iterable[str] = ()) -> ImageProblem:
    traits, generator = MENU.draw(seed, wanted), np.random.default_rng([seed, 5])
    studio, rows = Studio(seed, traits, generator), size(CASES, traits, generator)
    labels = _SCANNERS if "scanners" in traits else 2 * ("appearing object" in traits)
    kinds = {"image": "volume" if "volume" in traits else "image"}
    kinds |= {"cause": "categorical"} if labels else {}

    def dataset(cases: np.ndarray) -> ew.Dataset:
        other, own = generator.uniform(-1, 1, (2, cases.max() + 1))[:, cases]
        cause = (0.3 * other + 0.7 * own + generator.normal(0, 0.03, len(cases))).clip(-1, 1)
        if labels:
            cause = (labels * (0.2 * (other + 1) / 2 + 0.8 * generator.random(len(cases)))).astype(
                int
            )
        order = row_order(cause, traits, generator)
        cases, cause, other = cases[order], cause[order], other[order] * ("second parent" in traits)
        frame = pd.DataFrame({"case": cases, "cause": cause, "other": other})
        return ew.Dataset(frame, arrays={"image": studio.render(cases, cause, other)}, kinds=kinds)

    train = dataset(np.arange(rows) // (3 if "repeated cases" in traits else 1))
    new = dataset(rows + np.arange(_NEW_CASES))
    cause = new["cause"]
    settings = (cause + 1) % labels if labels else cause - 0.8 * np.sign(cause)
    return ImageProblem(
        traits,
        train,
        "other -> cause; cause, other -> image" if "second parent" in traits else "cause -> image",
        {"groups": "case"} if "repeated cases" in traits else {},
        new,
        settings,
        studio.render(new["case"], settings, new["other"]),
        studio.render(new["case"], settings, new["other"], marks=False),
    )


def score(problem: ImageProblem, time_limit: float | None = None) -> dict[str, float]:
    """The baselines are the unchanged image, and a regression of each pixel on the cause."""
    model = ew.SCM(problem.graph).fit(problem.train, time_limit=time_limit or 60, **problem.options)
    answer = model.counterfactual(problem.cases, {"cause": problem.settings})
    before, truth = problem.cases["image"].astype(float), problem.truth.astype(float)
    edited, change, mark = answer["image"].astype(float), truth - before, truth - problem.unmarked
    unchanged = np.abs(change).mean()
    error = np.abs(edited - truth).mean() / unchanged
    achieved = np.vdot(edited - before, change) / np.vdot(change, change)
    is_warned = any(isinstance(own, ew.diagnostics.WeakEditWarning) for own in answer.diagnostics)
    scores = {
        "error over unchanged": error,
        "that of regression": np.abs(_regression(problem) - truth).mean() / unchanged,
        "change achieved": achieved,
        "failed in silence": float((achieved < 0.5 or error > 1) and not is_warned),
        "doubted though good": float(error < 0.5 and is_warned),
        "badness": error,
    }
    if mark.any():
        scores["mark kept"] = np.vdot(edited - problem.unmarked, mark) / np.vdot(mark, mark)
    if problem.settings.dtype.kind == "f":
        # A hundredth of the step, so about a hundredth of the change is right.
        nudged = 0.99 * problem.cases["cause"] + 0.01 * problem.settings
        tiny = model.counterfactual(problem.cases, {"cause": nudged})["image"]
        scores["tiny edit"] = np.abs(tiny - before).mean() / unchanged
    return scores


def _regression(problem: ImageProblem) -> np.ndarray:
    def design(cause: np.ndarray, other: np.ndarray) -> np.ndarray:
        is_label = problem.settings.dtype.kind != "f"
        return np.c_[np.eye(_SCANNERS)[cause] if is_label else np.vander(cause, 3), other]

    train, cases = problem.train, problem.cases
    pixels = train["image"].reshape(len(train), -1)
    slopes = np.linalg.pinv(design(train["cause"], train["other"])) @ pixels
    step = design(problem.settings, cases["other"]) - design(cases["cause"], cases["other"])
    return cases["image"] + (step @ slopes).reshape(problem.truth.shape)


def figures(scores: pd.DataFrame) -> dict[str, float]:
    means = ["error over unchanged", "that of regression", "change achieved", "mark kept"]
    counts = ["failed in silence", "doubted though good"]
    return dict(scores[[*means, "tiny edit"]].mean()) | dict(scores[counts].sum())
