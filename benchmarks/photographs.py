"""Counterfactuals of real photographs, against photographs of the same thing changed.

python benchmarks/photographs.py turntable OBJECTS_NPZ [--picture FILE.png]
python benchmarks/photographs.py lights YALE_FACES_NPZ [--held-out 1 8]
python benchmarks/photographs.py faces CMU_FACES_NPZ
python benchmarks/photographs.py x-rays FILMS_NPZ
python benchmarks/photographs.py scanners FIVE_NPZ
"""

import argparse
import itertools

import numpy as np
import pandas as pd
from PIL import Image

import elsewise as ew
from common import fit_images, header, image_options, peak_gigabytes, row, timed
from elsewise.simulate.image_scores import image_error
from face_judge import FaceJudge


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


def lights(frame, images, options):
    """Some people are held out, and moved between the frontal light and each other."""
    kinds = {"azimuth": "real", "elevation": "real"}
    data = ew.Dataset(frame, arrays={"image": images}, kinds=kinds)
    is_train = ~frame["subject"].between(*options.held_out)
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


def faces(frame, images, options):
    """Every fifth person is held out. The truth is their photograph with that one change."""
    data, people = ew.Dataset(frame, arrays={"image": images}), sorted(set(frame["subject"]))
    is_held_out = frame["subject"].isin(people[2::5]).to_numpy()
    graph, train = "pose, expression, eyes -> image", data[np.flatnonzero(~is_held_out)]
    model, _ = fit_images(graph, train, options, groups="subject")
    judge, panels = FaceJudge(frame, images, is_held_out), []
    shots = pd.MultiIndex.from_frame(frame)
    header("edit", "", "judged so", "same person", "distance to the true photograph")
    for name, old, new in (
        ("eyes", "open", "sunglasses"),
        ("eyes", "sunglasses", "open"),
        ("pose", "straight", "left"),
    ):
        truth = shots.get_indexer(pd.MultiIndex.from_frame(frame.assign(**{name: new})))
        cases = np.flatnonzero(is_held_out & (frame[name] == old) & (truth >= 0))
        answer = model.counterfactual(data[cases], {name: new})["image"]
        for label, guess in (("Elsewise", answer), ("unchanged", images[cases])):
            row(f"{old} to {new}", label, *judge.scores(guess, name, new, cases, truth[cases]))
        panels += [images[cases], answer, images[truth[cases]]]
    return panels


def x_rays(frame, images, options):
    """Half of the patients go through another vendor's tone curve. A fifth are held out."""
    patient = pd.factorize(frame["patient"])[0]
    is_other = (np.random.default_rng(1).permutation(patient.max() + 1) % 2 == 1)[patient]
    shares = images / 255
    curved = np.rint(255 * shares**2 * (3 - 2 * shares) * (0.4 + 0.5 * shares)).astype(np.uint8)
    seen, truth = (np.where(own[:, None, None], curved, images) for own in (is_other, ~is_other))
    frame = pd.DataFrame({"patient": patient, "vendor": np.where(is_other, "B", "A")})
    data, is_train = ew.Dataset(frame, arrays={"image": seen}), patient % 5 != 2
    model, _ = fit_images(
        "vendor -> image", data[np.flatnonzero(is_train)], options, groups="patient"
    )
    cases, levels = np.flatnonzero(~is_train), np.linspace(0, 1, 257)
    answer, seconds = timed(
        model.counterfactual, data[cases], {"vendor": np.where(is_other, "A", "B")[cases]}
    )
    memory = peak_gigabytes()
    a, b = (np.quantile(seen[is_train & own], levels) for own in (~is_other, is_other))
    seen, truth = seen[cases], truth[cases]
    matched = np.where(is_other[cases, None, None], np.interp(seen, b, a), np.interp(seen, a, b))
    header("Elsewise", "input unchanged", "histogram matching", "images/s", "peak GB")
    row(
        *(image_error(guess, truth) for guess in (answer["image"], seen, matched)),
        len(cases) / seconds,
        memory,
    )
    return [seen, answer["image"], truth]


def scanners(frame, images, options):
    """Patches from row 64 down are fitted, and those above go from each scanner to each other."""
    rng, names = np.random.default_rng(1), frame["scanner"].to_numpy()
    which, top, left = rng.integers([0, 64, 0], [5, 193, 193], (2000, 3)).T
    patches = np.stack(
        [images[k, y : y + 32, x : x + 32] for k, y, x in zip(which, top, left, strict=True)]
    )

    def dataset(which, patches):
        return ew.Dataset(pd.DataFrame({"scanner": names[which]}), arrays={"image": patches})

    model, _ = fit_images("scanner -> image", dataset(which, patches), options)
    tiles = images[:, :64].reshape(5, 2, 32, 7, 32, 3).swapaxes(2, 3).reshape(5, 14, 32, 32, 3)
    old, new = np.repeat(list(itertools.permutations(range(5), 2)), 14, 0).T
    seen, truth = (tiles[own, np.arange(len(own)) % 14] for own in (old, new))
    answer = model.counterfactual(dataset(old, seen), {"scanner": names[new]})["image"]
    mean, spread = (
        np.stack([moment(patches[which == k], (0, 1, 2), keepdims=True)[0] for k in range(5)])
        for moment in (np.mean, np.std)
    )
    matched = ((seen - mean[old]) / spread[old] * spread[new] + mean[new]).clip(0, 255)
    header("Elsewise", "input unchanged", "each channel's mean and spread matched")
    row(*(image_error(guess, truth) for guess in (answer, seen, matched)))
    return [seen, answer, truth]


BENCHMARKS = {
    "turntable": (turntable, 150),
    "lights": (lights, 300),
    "faces": (faces, 600),
    "x-rays": (x_rays, 120),
    "scanners": (scanners, 90),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("which", choices=BENCHMARKS)
    parser.add_argument("file")
    parser.add_argument("--picture")
    parser.add_argument(
        "--held-out", type=int, nargs=2, default=(32, 99), metavar=("FIRST", "LAST")
    )
    image_options(parser, time_limit=None)
    options = parser.parse_args()
    benchmark, seconds = BENCHMARKS[options.which]
    options.time_limit = options.time_limit or seconds
    columns = dict(np.load(options.file))
    images = columns.pop("image")
    panels = benchmark(pd.DataFrame(columns), images, options)
    if options.picture:
        shown = [panel[np.linspace(0, len(panel) - 1, 10).astype(int)] for panel in panels]
        Image.fromarray(np.vstack([np.hstack(panel) for panel in shown])).save(options.picture)


if __name__ == "__main__":
    main()
