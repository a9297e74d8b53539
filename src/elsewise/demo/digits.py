"""Counterfactual digits, beside the true ones."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from elsewise.checks.histograms import draw_histograms
from elsewise.data.dataset import Dataset
from elsewise.diagnostics import ExtrapolationWarning
from elsewise.display.graphs import draw_graph
from elsewise.display.html import Section
from elsewise.display.images import draw_images
from elsewise.io.pages import write_page
from elsewise.io.writers import write
from elsewise.scm.scm import SCM
from elsewise.simulate.digits import MORPHO_MNIST, Digits
from elsewise.simulate.image_scores import image_error

GRAPH = "thickness -> intensity; thickness, intensity, digit -> image"
SHOWN = 10


def run(folder: Path, time_limit: float, rows: int, device: str = "auto") -> Path:
    """Returns the page's path."""
    folder.mkdir(parents=True, exist_ok=True)
    train_cases, test_cases = Digits.split(MORPHO_MNIST, rows, min(200, rows))
    train, test = train_cases.render(), test_cases.render()
    model = SCM(GRAPH).fit(train, time_limit=time_limit, device=device)
    model.save(folder / "digits.safetensors")
    write(test, folder / "digits.npz")
    sampled = model.sample(min(rows, 1000))
    examples = [
        ("observed", train["image"][:SHOWN]),
        ("sampled", sampled["image"][:SHOWN]),
        ("sampled", sampled["image"][SHOWN : 2 * SHOWN]),
    ]
    # The page itself says that pinning one attribute leads away from the training data.
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        sections = [
            Section(
                "The graph",
                "Thicker strokes are also brighter. Each variable has noise of its own; the "
                "image's is the handwriting.",
                [draw_graph(model.graph)],
            ),
            _beside_truth(
                model,
                test_cases,
                test,
                "thickness",
                "Intensity follows, as it does in the true model.",
            ),
            _beside_truth(
                model,
                test_cases,
                test,
                "intensity",
                "Thickness stays, since it is not an effect of intensity.",
            ),
            _sweep(model, test, "thickness", "intensity", np.linspace(1.5, 4.2, SHOWN)),
            _sweep(model, test, "intensity", "thickness", np.linspace(80, 242, SHOWN)),
            Section(
                "Observed and sampled attributes",
                figures=[draw_histograms(_codes(train), _codes(sampled), model.kinds)],
            ),
            Section(
                "Sampled images",
                "New individuals, drawn from noise alone.",
                [draw_images(examples)],
            ),
        ]
    lead = (
        f"A deep structural causal model, fitted just now to {rows:,} MNIST digits (LeCun, Cortes "
        "and Burges) redrawn at known thickness and intensity. It never saw one digit in two "
        "versions."
    )
    write_page(
        folder / "digits.html", "What would this very digit have looked like?", lead, sections
    )
    return folder / "digits.html"


def comparison(
    name: str,
    settings: np.ndarray,
    seen: np.ndarray,
    answer: np.ndarray,
    truth: np.ndarray,
    text: str,
) -> Section:
    errors = {
        "answer": ["Elsewise", "input unchanged"],
        f"mean error in grey levels, {len(seen)} cases": [
            image_error(answer, truth),
            image_error(seen, truth),
        ],
    }
    rows = [
        ("observed", seen),
        ("counterfactual", answer),
        ("truth", truth),
        ("error", answer - truth.astype(float)),
    ]
    figure = draw_images(
        [(label, images[:SHOWN]) for label, images in rows],
        [f"→ {value:.3g}" for value in settings[:SHOWN]],
        differences=[3],
    )
    return Section(
        f"Had {name} been different",
        f"Unseen cases, with the value set above each. {text}",
        [figure],
        pd.DataFrame(errors),
    )


def _codes(data: Dataset) -> pd.DataFrame:
    return pd.DataFrame(
        {name: data.kind(name).encode(name, column) for name, column in data.to_frame().items()}
    )


def _beside_truth(model: SCM, cases: Digits, seen: Dataset, name: str, text: str) -> Section:
    do = {name: np.roll(seen[name], 1)}
    return comparison(
        name,
        do[name],
        seen["image"],
        model.counterfactual(seen, do)["image"],
        cases.render(do)["image"],
        text,
    )


def _sweep(model: SCM, seen: Dataset, name: str, pinned: str, values: np.ndarray) -> Section:
    rows = []
    for case in range(3):
        copies = seen[np.full(len(values), case)]
        images = model.counterfactual(copies, {name: values, pinned: copies[pinned]})["image"]
        rows += [
            (f"{pinned}\n{copies[pinned][0]:.3g}", images),
            ("difference", images - copies["image"].astype(float)),
        ]
    text = (
        f"Three cases, with {pinned} pinned at its observed value. Red is brighter than observed, "
        "blue darker. The ends are combinations that the training data never shows."
    )
    return Section(
        f"A sweep over {name}",
        text,
        [draw_images(rows, [f"{value:.3g}" for value in values], differences=[1, 3, 5])],
    )
