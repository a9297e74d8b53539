"""The report of a model's checks, in plain words."""

from pathlib import Path

from elsewise.checks import findings
from elsewise.checks.report import Report
from elsewise.views.data import draw_histograms, draw_images
from elsewise.views.graphs import draw_graph
from elsewise.views.page import Section, sections_html, write_page

_EXPLANATIONS = {
    findings.FIT: (
        "Does each variable fit?",
        "The figure is the widest gap between the distribution of a variable's recovered noise "
        "and the one the model expects.",
    ),
    findings.INDEPENDENCE: (
        "Are the noises independent?",
        "Each noise should be unrelated to its parents and to the other noises; the figure is a "
        "correlation that also picks up curves and changes of spread. A missing edge can show "
        "here. A reversed edge, or confounding between neighbours, generally cannot.",
    ),
    findings.INVARIANCE: (
        "Do mechanisms stay the same across experiments?",
        "Setting one variable should leave the others' noise as it was. The figure is the "
        "correlation between a noise and the condition.",
    ),
    findings.EFFECTIVENESS: (
        "Do edits do what was asked?",
        "A judge trained on real cases only reads each parent off the counterfactuals. The "
        "figure is the share of the change left undone.",
    ),
    findings.COMPOSITION: (
        "Can a case be rebuilt?",
        "The residual, which makes real answers exact here, is switched off. The figure is the "
        "error, as a share of how far two cases differ.",
    ),
    findings.REVERSIBILITY: (
        "Can an edit be undone?",
        "Also without the residual, and on the same scale.",
    ),
}


def report_html(report: Report) -> str:
    return sections_html(_sections(report))


def write_report(report: Report, path: str | Path) -> None:
    lead = (
        "A check is flagged when its figure is above the limit by more than chance explains. "
        "Passing does not prove a model right."
    )
    write_page(path, "How far can this model be trusted?", lead, _sections(report))


def _sections(report: Report) -> list[Section]:
    points = [f"{row.subject}: {row.message}" for row in report.flagged.head(10).itertuples()]
    if report.includes_training_rows:
        points.insert(
            0,
            "The model was fitted on some of these rows, so the figures flatter it. Check it on "
            "held-out rows.",
        )
    sections = [Section(report.summary, points=points, figures=[draw_graph(report.graph)])]
    for check, (title, text) in _EXPLANATIONS.items():
        table, figures = report.findings[report.findings["check"] == check], []
        if check == findings.FIT and len(table):
            figures = [draw_histograms(report.observed, report.sampled, report.kinds)]
        if check == findings.EFFECTIVENESS:
            figures = [draw_images(rows) for rows in report.examples.values()]
        if len(table):
            sections.append(Section(title, text, figures, table.drop(columns="check")))
    return [
        *sections,
        Section(
            "What data cannot test",
            "The answers also rest on these assumptions.",
            points=report.assumptions,
        ),
    ]
