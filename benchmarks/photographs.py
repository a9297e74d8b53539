"""Counterfactuals of real photographs, against photographs of the same thing changed.

python benchmarks/photographs.py turntable OBJECTS_NPZ [--without PART] [--picture FILE.png]
python benchmarks/photographs.py faces FACES_NPZ
"""

import argparse

import numpy as np
import pandas as pd
from PIL import Image

import elsewise as ew
from common import fit_images, header, image_options, row
from elsewise.simulate.image_scores import image_error


def turntable(frame, images, options):
    """Views at 10°, 40°, 70°... are held out, and each below 270° is turned to another of them."""
    data = ew.Dataset(frame, arrays={"image": images}, kinds={"object": "categorical"})
    is_held_out = frame["angle"] % 30 == 10
    model, seconds = fit_images(
        "object, angle -> image", data[np.flatnonzero(~is_held_out)], options
    )
    cases = np.flatnonzero(is_held_out & (frame["angle"] < 270))
    views, panels = pd.MultiIndex.from_frame(frame[["object", "angle"]]), [images[cases]]

    def turned(degrees):
        wanted = [frame["object"][cases], frame["angle"][cases] + degrees]
        return images[views.get_indexer(pd.MultiIndex.from_arrays(wanted))]

    header("turned by", "Elsewise", "input unchanged", "mean of the two nearest views", "fit, s")
    for degrees in (30, 90):
        answer = model.counterfactual(data[cases], {"angle": frame["angle"][cases] + degrees})[
            "image"
        ]
        nearest = turned(degrees - 5) / 2 + turned(degrees + 5) / 2
        errors = (image_error(guess, turned(degrees)) for guess in (answer, images[cases], nearest))
        row(f"{degrees}°", *errors, seconds)
        panels += [answer, turned(degrees)]
    return panels


def faces(frame, images, options):
    """People after the 31st are held out, and moved between the frontal light and each other."""
    kinds = {"azimuth": "real", "elevation": "real"}
    data = ew.Dataset(frame, arrays={"image": images}, kinds=kinds)
    is_train = frame["subject"] <= 31
    model, seconds = fit_images(
        "azimuth, elevation -> image", data[np.flatnonzero(is_train)], options
    )
    light = frame.groupby(list(kinds)).ngroup().to_numpy()
    is_frontal = (frame["azimuth"] == 0) & (frame["elevation"] == 0)
    frontal_of = pd.Series(frame.index[is_frontal], frame["subject"][is_frontal])
    sideways = np.flatnonzero(~is_train & ~is_frontal)
    frontal = frontal_of[frame["subject"][sideways]].to_numpy()
    means = np.stack([images[is_train & (light == one)].mean(0) for one in range(light.max() + 1)])
    header("light", "Elsewise", "input unchanged", "ratio image", "fit, s")
    panels = []
    for label, start, end in (("from", frontal, sideways), ("to", sideways, frontal)):
        do = {name: frame[name].to_numpy()[end] for name in kinds}
        answer = model.counterfactual(data[start], do)["image"]
        ratio = (images[start] * (means[light[end]] + 1) / (means[light[start]] + 1)).clip(0, 255)
        errors = (image_error(guess, images[end]) for guess in (answer, images[start], ratio))
        row(f"{label} the frontal one", *errors, seconds)
        panels += [images[start], answer, images[end]]
    return panels


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("which", choices=["turntable", "faces"])
    parser.add_argument("file")
    parser.add_argument("--picture")
    image_options(parser, time_limit=None)
    options = parser.parse_args()
    benchmark, seconds = {"turntable": (turntable, 150), "faces": (faces, 300)}[options.which]
    options.time_limit = options.time_limit or seconds
    columns = dict(np.load(options.file))
    images = columns.pop("image")
    panels = benchmark(pd.DataFrame(columns), images, options)
    if options.picture:
        shown = np.linspace(0, len(panels[0]) - 1, 12).astype(int)
        Image.fromarray(np.vstack([np.hstack(panel[shown]) for panel in panels])).save(
            options.picture
        )


if __name__ == "__main__":
    main()
