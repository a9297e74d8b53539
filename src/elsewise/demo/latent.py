"""From pixels to a graph to counterfactual images."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from elsewise.demo.digits import SHOWN, comparison
from elsewise.diagnostics import ExtrapolationWarning
from elsewise.display.graphs import draw_graph
from elsewise.display.html import Displayable, Section
from elsewise.display.images import draw_images
from elsewise.io.graphs import as_graph
from elsewise.io.pages import write_page
from elsewise.latent.discover import discover_latent
from elsewise.simulate.digits import Digits, pen_scm, pen_settings

GRAPH = "thickness -> intensity, slant; slant -> shift"
_CAPTIONS = {"thickness": "All three of its effects follow.", "slant": "Only shift follows."}


def run(folder: Path, time_limit: float, rows: int, device: str = "auto") -> Path:
    """Returns the page's path."""
    folder.mkdir(parents=True, exist_ok=True)
    train_cases, test_cases = Digits.split(pen_scm(GRAPH), rows, min(200, rows))
    settings = pen_settings(rows)
    train, test, values = train_cases.render(settings), test_cases.render(), pd.DataFrame(settings)
    posterior = discover_latent(
        train["image"],
        intervened=values.notna(),
        values=values,
        time_limit=time_limit,
        device=device,
    )
    posterior.save(folder / "latent.safetensors")
    np.savez_compressed(
        folder / "latent.npz",
        image=train["image"],
        names=list(values),
        intervened=values.notna(),
        values=values,
    )
    targets = [
        "\n".join(values.columns[was_set]) or "nothing"
        for was_set in values.notna().to_numpy()[:SHOWN]
    ]
    sections: list[Displayable] = [
        Section(
            "What the model saw",
            "Images, and for each the latent variables that an experiment set, with their "
            "values. It saw no other value of them.",
            [draw_images([("set above", train["image"][:SHOWN])], targets)],
        ),
        Section("The true graph", "Kept from the model.", [draw_graph(as_graph(GRAPH))]),
        posterior,
    ]
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        for name, caption in _CAPTIONS.items():
            if posterior.identified[name]:
                do = {name: np.roll(test[name], 1)}
                answer = posterior.counterfactual(test["image"], do)
                truth = test_cases.render(do)["image"]
                text = f"From the image alone. {caption}"
                sections.append(comparison(name, do[name], test["image"], answer, truth, text))
    lead = (
        f"Four latent variables and their causal graph, found just now in {rows:,} redrawn MNIST "
        "digits (LeCun, Cortes and Burges)."
    )
    write_page(folder / "latent.html", "From pixels to a graph to counterfactuals", lead, sections)
    return folder / "latent.html"
