"""Counterfactuals of 64×64 colour shapes, against the true generator's.

python benchmarks/shapes.py [--time-limit 600] [--picture FILE.png]
"""

import argparse

import numpy as np
from PIL import Image

from common import fit_images, header, image_options, peak_gigabytes, row, timed
from elsewise.simulate.image_scores import image_error
from elsewise.simulate.shapes import GRAPH, Shapes

CHANGES = (["size"], ["hue"], ["x", "y"], ["form"])


def score(model, cases, picture=None):
    """Each case is given its neighbour's value. Background is what neither shape covers."""
    seen, panels = cases.render(), []
    header("do", "image error", "input unchanged", "share", "background moves", "images/s")
    for names in CHANGES:
        do = {name: np.roll(seen[name], 1) for name in names}
        answer, seconds = timed(model.counterfactual, seen, do)
        answer, truth = answer["image"], cases.render(do)["image"]
        error, unchanged = image_error(answer, truth), image_error(seen["image"], truth)
        background = cases.cover() + cases.cover(do) == 0
        moved = image_error(answer[background], truth[background])
        speed = len(seen) / seconds
        row(", ".join(names), error, unchanged, f"{error / unchanged:.0%}", moved, speed)
        panels += [answer, truth]
    if picture:
        columns = [np.vstack(images[:4]) for images in (seen["image"], *panels)]
        Image.fromarray(np.hstack(columns)).save(picture)


def main():
    parser = argparse.ArgumentParser()
    image_options(parser, time_limit=600)
    parser.add_argument("--picture")
    options = parser.parse_args()
    train = Shapes(10_000, seed=0).render()
    model, seconds = fit_images(GRAPH, train, options)
    score(model, Shapes(500, seed=1), options.picture)
    print(f"\nfit {seconds:.0f} s, peak {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
