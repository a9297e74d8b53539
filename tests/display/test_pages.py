import re

import numpy as np
import pandas as pd
from helpers import bars, chain_frame, mixed_frame

import elsewise as ew
from elsewise.checks import findings
from elsewise.checks.report_page import EXPLANATIONS
from elsewise.simulate.networks import RandomSCM

NAME, LABEL = r"<script>$\bad{$</script>", r"<img src=x onerror=1> $\bad{$"


def test_users_text_stays_text_everywhere(tmp_path):
    frame = (
        mixed_frame(300)[["site", "score"]].rename(columns={"score": NAME}).replace("north", LABEL)
    )
    model = ew.SCM([("site", NAME)]).fit(frame)
    report = ew.check(model, frame)
    report.save(tmp_path / "report.html")
    shown = [
        ew.Dataset(frame),
        model,
        ew.discover(frame),
        report,
        ew.effect(model, frame, NAME, {"site": LABEL}, by="site"),
    ]
    for html in [(tmp_path / "report.html").read_text(), *(thing._repr_html_() for thing in shown)]:
        assert "&lt;script&gt;" in html and "<script" not in html and "<img src=x" not in html
        assert set(re.findall(r'(?:src|href)="(\w+):', html)) <= {"data"}


def test_images_and_unfitted_models_display():
    assert bars(3)[0]._repr_html_().count("data:image/png") == 1
    assert (
        ew.SCM("a -> b")._repr_html_() is None
        and repr(ew.SCM("a -> b")) == "SCM('a -> b'), not fitted"
    )
    assert "0 rows" in ew.Dataset(pd.DataFrame({"a": []}))._repr_html_()


def test_the_report_has_a_section_for_every_check():
    assert set(EXPLANATIONS) == {
        findings.FIT,
        findings.INDEPENDENCE,
        findings.HIDDEN_CAUSE,
        findings.INVARIANCE,
        findings.EFFECTIVENESS,
        findings.COMPOSITION,
        findings.REVERSIBILITY,
    }


def test_a_large_posterior_numbers_each_doubtful_edge_and_lists_them_all():
    rng = np.random.default_rng(0)
    found = ew.discover(RandomSCM.draw(20, 2, rng).sample(100, rng))
    doubtful = [p for *_, p in found.best().edges(data="probability") if p < 0.995]
    assert len(found.plot().axes[0].texts) == 20 + len(doubtful) > 20
    assert found._repr_html_().count("<tr") == 1 + len(found.edges()) > 41


def test_a_flag_stands_out_in_the_report_and_on_the_graph():
    frame = chain_frame(600)
    report = ew.check(ew.SCM("x -> m; y").fit(frame[:300]), frame[300:])
    assert report._repr_html_().count("#fde8e6") == 2 * len(report.flagged) > 0
    assert "A red variable" in report._repr_html_()
