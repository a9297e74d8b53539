"""The reference flow at 14×14: do its sweeps raise one attribute and hold the other?

python benchmarks/reference_flow.py FOLDER [SECONDS]
"""

import sys

import numpy as np
from common import header, row, timed
from morphomnist import GRAPH

import elsewise as ew
from elsewise.simulate.image_scores import measured_intensity, measured_thickness

SWEEPS = {
    "thickness": ([1.8, 2.3, 2.8, 3.3], "intensity"),
    "intensity": ([100, 140, 180, 220], "thickness"),
}


def halved(data):
    small = data["image"].reshape(-1, 14, 2, 14, 2).mean((2, 4)).round().astype(np.uint8)
    return ew.Dataset(data.to_frame(), arrays={"image": small}, kinds={"digit": "categorical"})


def measures(images):
    """Thickness is in the pixels of the 28×28 original."""
    return 2 * measured_thickness(images), measured_intensity(images)


def main(folder, seconds=1800):
    train = halved(ew.read(folder, split="train"))
    test = halved(ew.read(folder, split="t10k")[:100])
    model = ew.SCM(GRAPH, {"image": ew.mechanisms.CouplingFlow()})
    _, spent = timed(model.fit, train, time_limit=float(seconds))
    bits = -model.log_prob(test)["image"].mean() / 14**2 / np.log(2)
    print(f"fit {spent:.0f} s; {bits:.2f} bits a pixel at the bins' centres\n")
    header("set", "to", "measured thickness", "measured intensity", "cases above the step before")
    row("nothing", "", *(values.mean() for values in measures(test["image"])), "")
    for position, (name, (values, pinned)) in enumerate(SWEEPS.items()):
        before = None
        for value in values:
            now = measures(model.counterfactual(test, {name: value, pinned: test[pinned]})["image"])
            rising = "" if before is None else f"{np.mean(now[position] > before[position]):.0%}"
            row(name, value, now[0].mean(), now[1].mean(), rising)
            before = now


if __name__ == "__main__":
    main(*sys.argv[1:])
