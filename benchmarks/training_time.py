"""Image error against training time, for the three image mechanisms on Morpho-MNIST.

python benchmarks/training_time.py FOLDER PICTURE.png [MODEL ...]

Each point is a fit of its own. Each MODEL, saved by morphomnist.py, adds the point at 300 s.
"""

import sys
from pathlib import Path

import numpy as np
from common import header, row
from morphomnist import GRAPH

import elsewise as ew
from elsewise.rendering.style import BLUE, GREY, INK, ORANGE, panels, png
from elsewise.simulate.image_scores import image_error

COLOURS = {"FlowMatching": BLUE, "ConditionalVAE": ORANGE, "CouplingFlow": INK}
SECONDS = (10, 25, 60)


def main(folder, picture, *saved):
    train, test = (ew.read(folder, split=split) for split in ("train", "t10k"))
    truth = dict(np.load(Path(folder) / "t10k-true-counterfactuals.npz"))
    finished = {type(model.mechanisms["image"]).__name__: model for model in map(ew.load, saved)}
    figure, (axes,) = panels(1, 2, 4.4, 3.2)
    names = ("thickness", "intensity")

    def error(model, name):
        images = model.counterfactual(test, {name: truth[f"new_{name}"]})["image"]
        return image_error(images, truth[f"image_after_new_{name}"])

    header("", "seconds", *names)
    for mechanism, colour in COLOURS.items():
        chosen = {"image": getattr(ew.mechanisms, mechanism)()}
        models = {limit: ew.SCM(GRAPH, chosen).fit(train, time_limit=limit) for limit in SECONDS}
        models |= {300: finished[mechanism]} if mechanism in finished else {}
        errors = np.array([[error(model, name) for name in names] for model in models.values()])
        for limit, own in zip(models, errors, strict=True):
            row(mechanism, limit, *own)
        for panel, own in zip(axes, errors.T, strict=True):
            panel.semilogx(list(models), own, "o-", color=colour, label=mechanism)
    for panel, name in zip(axes, names, strict=True):
        unchanged = image_error(test["image"], truth[f"image_after_new_{name}"])
        panel.axhline(unchanged, color=GREY, linestyle="--", label="input unchanged")
        panel.set(title=f"do({name})", xlabel="time limit, s", ylabel="grey levels", ylim=(0, None))
        panel.set_xticks([*SECONDS, 300], [*SECONDS, 300])
        panel.minorticks_off()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    Path(picture).write_bytes(png(figure))


if __name__ == "__main__":
    main(*sys.argv[1:])
