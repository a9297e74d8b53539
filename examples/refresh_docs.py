"""Run the code of some pages of the manual, and write its output and pictures into them.

python examples/refresh_docs.py PAGE [PAGE ...]

A `text` block right after a Python block gets what that prints, and its warnings.
tests/test_docs.py fails where a page shows something else.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import make_data
import pandas as pd

from elsewise import ElsewiseWarning

PICTURES = Path(__file__).resolve().parents[1] / "docs/pictures"
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(```text\n(?P<output>.*?)^```\n)?", re.DOTALL | re.MULTILINE
)


def show_warning(message, category, *_):
    print(textwrap.fill(f"{category.__name__}: {message}", 96))


def printed_by(code, names):
    """What a block prints, with Elsewise's own warnings."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        pd.option_context("display.width", 100, "display.max_columns", 20),
        warnings.catch_warnings(action="ignore"),
    ):
        warnings.simplefilter("default", ElsewiseWarning)
        warnings.showwarning = show_warning
        exec(code, names)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def refresh(page):
    names = {}

    def run(block):
        lines = printed_by(block["code"], names)
        output = "" if block["output"] is None else f"```text\n{lines}```\n"
        return f"```python\n{block['code']}```\n{output}"

    page.write_text(BLOCK.sub(run, page.read_text()))
    for picture in Path().glob("*.png"):
        shutil.move(picture, PICTURES / picture.name)


if __name__ == "__main__":
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_data.main()
        for page in pages:
            refresh(page)
