"""From moving a slider to the new picture on screen, in headless Chromium.

python benchmarks/explorer.py MODEL FOLDER [SCREENSHOT.png]
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from common import header, row

MOVE = """async (slider, value) => {
  const started = performance.now();
  const shown = new Promise((done) =>
    new MutationObserver(done).observe(document.getElementById("arrays"), { childList: true }));
  slider.value = value;
  slider.dispatchEvent(new Event("input"));
  await shown;
  await Promise.all([...document.querySelectorAll("#arrays img")].map((image) => image.decode()));
  await new Promise(requestAnimationFrame);
  return performance.now() - started;
}"""


def measure(page):
    slider, times = page.get_by_role("slider", name="thickness"), []
    for values in np.random.default_rng(0).uniform(1.5, 4, (10, 20)):
        page.wait_for_selector("#answer[aria-busy=false]")
        times += [slider.evaluate(MOVE, value) for value in values]
        page.keyboard.press("]")
    header("200 moves over 10 cases", "median", "95th percentile")
    row("ms", *np.quantile(times, [0.5, 0.95]))
    page.wait_for_selector("#answer[aria-busy=false]")
    slider.evaluate(MOVE, 3.8)
    page.wait_for_selector("#answer[aria-busy=false]")


def main(model, folder, screenshot=None):
    command = [Path(sys.executable).with_name("elsewise"), "explore", model, folder]
    command += ["--split", "t10k", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1280, "height": 760})
                page.goto(server.stdout.readline().split()[1])
                measure(page)
                if screenshot:
                    page.screenshot(path=screenshot)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
