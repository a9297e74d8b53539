"""A posterior, written in the form that a file's ending asks for."""

from pathlib import Path

from elsewise.discovery.posterior import GraphPosterior
from elsewise.io.files import write_atomically
from elsewise.io.graphs import write_graph
from elsewise.views.notebook import posterior_sections
from elsewise.views.page import write_page
from elsewise.views.style import png


def export_posterior(posterior: GraphPosterior, path: Path) -> None:
    match path.suffix.lower():
        case ".csv" | ".tsv":
            posterior.to_csv(path)
        case ".dot" | ".gv" | ".gml":
            write_graph(posterior.best(), path)
        case ".png":
            write_atomically(path, png(posterior.plot()))
        case ".html":
            lead = (
                "These probabilities assume that no hidden variable causes two of the listed ones."
            )
            write_page(path, "What causes what?", lead, posterior_sections(posterior))
        case _:
            posterior.save(path)
