"""Ageing of simulated brain scans, against the true generator's, beside a per-pixel regression.

python benchmarks/scans.py [--volumes] [--picture FILE.png]

It fits 300 people. Each of 60 others is then made 30 years older, or younger if over 50.
"""

import argparse
from pathlib import Path

import numpy as np

from common import fit_images, header, image_options, peak_gigabytes, row
from elsewise.display.images import draw_images
from elsewise.display.style import png
from elsewise.simulate.image_scores import image_error
from problems.scans import GRAPH, Scans


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--volumes", action="store_true", help="48³ in place of 96×96")
    parser.add_argument("--picture", type=Path)
    image_options(parser, time_limit=None)
    options = parser.parse_args()
    shape, seconds = ((48, 48, 48), 600) if options.volumes else ((96, 96), 150)
    options.time_limit = options.time_limit or seconds
    train, people = Scans(300, shape, seed=0).render(), Scans(60, shape, seed=1)
    model, seconds = fit_images(GRAPH, train, options)
    seen, years = people.render(), np.where(people.ages() < 50, 30, -30)
    before, truth = 1.0 * seen["image"], people.render(seen["age"] + years)["image"]
    slope = np.polyfit(train["age"], train["image"].reshape(len(train), -1), 1)[0].reshape(shape)
    answers = {
        "Elsewise": model.counterfactual(seen, {"age": seen["age"] + years})["image"],
        "per-pixel regression": (before + np.multiply.outer(years, slope)).clip(0, 255),
    }
    unchanged, change = image_error(before, truth), truth - before
    header("", "image error", "over unchanged", "share of the true change")
    for name, answer in answers.items():
        error, share = (
            image_error(answer, truth),
            np.vdot(answer - before, change) / np.vdot(change, change),
        )
        row(name, error, f"{error / unchanged:.0%}", float(share))
    row("input unchanged", unchanged, "100%", 0)
    print(f"\nfit {seconds:.0f} s, peak {peak_gigabytes():.2f} GB")
    if options.picture:
        rows = {"observed": seen["image"], "Elsewise": answers["Elsewise"], "truth": truth}
        rows |= {"its change": answers["Elsewise"] - before, "true change": change}
        titles = [
            f"{age:.0f} → {age + step:.0f}"
            for age, step in zip(seen["age"][:6], years, strict=False)
        ]
        shown = [(label, images[:6]) for label, images in rows.items()]
        figure = draw_images(shown, titles, differences=[3, 4], volumes=options.volumes)
        options.picture.write_bytes(png(figure))


if __name__ == "__main__":
    main()
