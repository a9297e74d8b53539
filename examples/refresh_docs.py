"""Run the code of some pages of the manual, and write its output and pictures into them.

python examples/refresh_docs.py PAGE [PAGE ...]

A `text` block right after a Python block gets what that prints, and its warnings.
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

PICTURES = Path(__file__).resolve().parents[1] / "docs/pictures"
BLOCK = re.compile(r"^```python\n(.*?)^```\n(```text\n.*?^```\n)?", re.DOTALL | re.MULTILINE)


def show_warning(message, category, *_):
    print(textwrap.fill(f"{category.__name__}: {message}", 96))


def refresh(page):
    names = {}

    def run(block):
        with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings():
            warnings.showwarning = show_warning
            exec(block[1], names)
        lines = "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())
        return f"```python\n{block[1]}```\n" + (f"```text\n{lines}```\n" if block[2] else "")

    page.write_text(BLOCK.sub(run, page.read_text()))
    for picture in Path().glob("*.png"):
        shutil.move(picture, PICTURES / picture.name)


if __name__ == "__main__":
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    pd.set_option("display.width", 100, "display.max_columns", 20)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_data.main()
        for page in pages:
            refresh(page)
