"""How objects show in a notebook."""

import pandas as pd

from elsewise.data.dataset import Dataset
from elsewise.discovery.posterior import GraphPosterior
from elsewise.io.writers import labelled_frame
from elsewise.latent.posterior import LatentPosterior
from elsewise.queries.answers import Answer
from elsewise.scm.model import CausalModel
from elsewise.views.data import draw_images
from elsewise.views.graphs import draw_graph
from elsewise.views.page import Section, sections_html

_ROWS_SHOWN, _EDGES_SHOWN, _LARGEST_DRAWN = 8, 40, 40


def dataset_html(data: Dataset) -> str:
    head = data[:_ROWS_SHOWN]
    frame = labelled_frame(head)
    images = [
        name for name in data.names if name not in frame and head[name].ndim > 2 and len(head)
    ]
    kinds = [f"{name}: {kind}" for name, kind in data.describe_kinds().items()]
    figures = [draw_images([(name, head[name])]) for name in images]
    return sections_html(
        [Section(f"Dataset of {len(data):,} rows", figures=figures, table=frame, points=kinds)]
    )


def model_html(model: CausalModel) -> str:
    rows = [
        (name, own.kind, type(own).__name__, ", ".join(own.parent_kinds))
        for name, own in model.mechanisms.items()
    ]
    table = pd.DataFrame(rows, columns=["variable", "kind", "mechanism", "parents"]).assign(
        rows=model.rows_used.to_numpy()
    )
    figures = [draw_graph(model.graph)] if len(rows) <= _LARGEST_DRAWN else []
    return sections_html([Section(repr(model).partition("\n")[0], figures=figures, table=table)])


def posterior_sections(posterior: GraphPosterior) -> list[Section]:
    edges = posterior.edges().query("probability >= 0.05").dropna(axis=1, how="all")
    figures = [posterior.plot()] * (len(posterior.names) <= _LARGEST_DRAWN) + [
        posterior.plot_probabilities()
    ]
    sections = [
        Section(
            repr(posterior).partition("\n")[0],
            "The most probable graph, in which an edge without a number is all but certain, and "
            "every edge's probability.",
            figures,
        ),
        Section(
            "The likeliest edges",
            "A linear edge's weight is in the data's units, with its 90% interval."
            * ("weight" in edges),
            table=edges.head(_EDGES_SHOWN),
        ),
    ]
    if isinstance(posterior, LatentPosterior):
        text = (
            f"Behind {posterior.mixing} mixing. Recovery is the estimated correlation between a "
            "variable and its reading."
        )
        sections.append(
            Section(
                "The hidden variables",
                text,
                table=posterior.variables().reset_index(names="variable"),
            )
        )
    return sections


def posterior_html(posterior: GraphPosterior) -> str:
    return sections_html(posterior_sections(posterior))


def answer_html(answer: Answer) -> str:
    table = answer.table.head(_EDGES_SHOWN).reset_index(
        names=[name or "" for name in answer.table.index.names], allow_duplicates=True
    )
    return sections_html([Section(answer.title, figures=[answer.plot()], table=table)])
