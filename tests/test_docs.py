"""The manual's code runs as printed, on small data and with a few training steps."""

import contextlib
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import elsewise as ew
from elsewise.training.loop import TrainingLoop

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The demos and the explorer, which runs until it is stopped, have tests of their own."""
    text = "".join(blocks(page, "sh"))
    return re.findall(r"^elsewise ((?!demo|explore).*)", text, re.MULTILINE)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("examples")):
        runpy.run_path(ROOT / "examples/make_data.py")["main"](130)
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") or commands(page)],
    ids=lambda page: page.name,
)
def test_the_code_of_a_page_runs(page, run, monkeypatch, example_files):
    monkeypatch.setattr(TrainingLoop, "_has_stalled", lambda loop: loop.step >= 2)
    monkeypatch.setattr("elsewise.mechanisms.image.distillation._MAX_EXAMPLE_VALUES", 2**15)
    shutil.copytree(example_files, ".", dirs_exist_ok=True)
    exec(compile("".join(blocks(page, "python")), page.name, "exec"), {})
    for command in commands(page):
        code, _, errors = run(*shlex.split(command, comments=True))
        assert code == 0, errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        if target.startswith("https://"):
            continue
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", own.replace(" ", "-")) for own in headings]


@pytest.mark.parametrize("name", ew.__all__)
def test_the_reference_has_every_export_and_argument(name):
    rows = (ROOT / "docs/interface.md").read_text().splitlines()
    assert f"::: elsewise.{name}" in (ROOT / "docs/reference.md").read_text()
    row = next(row for row in rows if row.startswith((f"| `{name}(", f"| `{name}`")))
    if inspect.isfunction(exported := getattr(ew, name)):
        assert all(argument in row for argument in inspect.signature(exported).parameters)


def test_help_loads_no_heavy_library():
    program = "import sys, elsewise.cli; print({'numpy', 'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_worked_mechanism_is_the_example_file():
    example = (ROOT / "examples/median_line.py").read_text()
    assert example in blocks(ROOT / "docs/architecture.md", "python")
