"""Masks that follow an edit, against the true generator's, beside masks left where they were.

python benchmarks/masks.py shapes|slices|volumes [--time-limit S] [--model FILE] [--picture PNG]

The model is fitted without masks. An existing --model is opened, and a new one is saved there.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import elsewise as ew
from common import header, row
from elsewise.display.images import draw_images
from elsewise.simulate import shapes
from problems import scans


def shape_problem():
    """The training data, its graph, and each edit with the cases before and truly after it."""
    cases = shapes.Shapes(40, seed=1)

    def labelled(do=None):
        return with_mask(cases.render(do), cases.cover(do) > 0.5)

    seen = cases.variables()
    edits = {
        "size + 3": {"size": seen["size"] + 3},
        "x moved by 14 to 28": {"x": np.where(seen["x"] < 32, 46.0, 18.0)},
        "hue + 0.1": {"hue": seen["hue"] + 0.1},
        "another form": {"form": np.roll(shapes.FORMS, 1)[seen["form"].map(shapes.FORMS.index)]},
    }
    questions = {
        name: (dict(cases.variables(do)), labelled(), labelled(do)) for name, do in edits.items()
    }
    return shapes.Shapes(6000, seed=5).render(), "form, size, hue, x, y -> image", questions


def scan_problem(shape, count):
    people = scans.Scans(count, shape, seed=1)
    ages = people.ages()
    later = ages + np.where(ages < 50, 30, -30)
    before, after = (
        with_mask(people.render(own), [tissues(people, *one) for one in enumerate(own)])
        for own in (ages, later)
    )
    return (
        scans.Scans(300, shape).render(),
        scans.GRAPH,
        {"30 years": ({"age": later}, before, after)},
    )


def tissues(people, person, age):
    """1 in the ventricles, 2 in grey matter and 3 in white matter."""
    generator = np.random.default_rng([people.seed, 1, person])
    axes = [np.linspace(-1, 1, side, dtype=np.float32) for side in people.shape]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    points = points + 0.035 * np.stack([scans.waves(points, generator, 3) for _ in axes], -1)
    points = scans._before_ageing(points, (age - 50) / 10)
    level, grey = scans._anatomy(points, edge=1e-4)
    return np.select([grey > 0.5, level > 100, level > 10], [2, 3, 1]).astype(np.uint8)


def with_mask(data, mask):
    arrays = {"image": data["image"], "mask": np.asarray(mask)}
    kinds = {"image": data.kind("image"), "mask": ew.Mask("image")}
    return ew.Dataset(data.to_frame(), arrays=arrays, kinds=kinds)


def dice(first, second):
    axes = tuple(range(1, first.ndim))
    return float(np.mean(2 * (first & second).sum(axes) / (first.sum(axes) + second.sum(axes))))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("problem", choices=["shapes", "slices", "volumes"])
    parser.add_argument("--time-limit", type=float, default=360)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    train, graph, questions = {
        "shapes": shape_problem,
        "slices": lambda: scan_problem((96, 96), 30),
        "volumes": lambda: scan_problem((48, 48, 48), 6),
    }[options.problem]()
    if options.model and options.model.exists():
        model = ew.load(options.model)
    else:
        model = ew.SCM(graph).fit(train, time_limit=options.time_limit)
        if options.model:
            model.save(options.model)
    header("edit", "label", "Dice, unmoved", "Dice", "CPU seconds a case")
    shown = []
    for name, (do, before, truth) in questions.items():
        started = time.process_time()
        answer = model.counterfactual(before, do)
        seconds = (time.process_time() - started) / len(before)
        for label in np.unique(truth["mask"])[1:]:
            scores = (
                dice(one["mask"] == label, truth["mask"] == label) for one in (before, answer)
            )
            row(name, int(label), *scores, seconds)
        shown.append((before, answer, truth))
    if options.picture:
        count, rows = 8 // max(2, len(shown)), []
        for key in ("image", "mask"):
            for label, parts in zip(
                ("observed", "edited", "truth"), zip(*shown, strict=True), strict=True
            ):
                pictures = np.concatenate([part[key][:count] for part in parts])
                rows.append((f"{label} {key}", pictures if key == "image" else 80 * pictures))
        draw_images(rows, volumes=options.problem == "volumes").savefig(options.picture, dpi=130)


if __name__ == "__main__":
    main()
