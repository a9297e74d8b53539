"""The page in headless Chromium, served by the real command."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import bars, chain_frame, png_bytes, png_pixels
from playwright.sync_api import expect, sync_playwright

import elsewise as ew
from elsewise.io.writers import write_dataset

CASES = bars(20, seed=1)[0]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not shutil.which(path):
            pytest.skip("needs Chromium: run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def served(model, data, folder):
    model.save(folder / "model")
    write_dataset(data, folder / "data.npz")
    command = [sys.executable, "-c", "from elsewise.cli import main; main()", "explore"]
    command += [folder / "model", folder / "data.npz", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[1]
        finally:
            server.kill()


@contextmanager
def opened(browser, address):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    expect(page.locator("#question")).to_contain_text("as it is")
    yield page
    page.close()
    assert not errors and all(url.startswith((address, "data:", "blob:")) for url in requests)


@pytest.fixture(scope="module")
def address(bars_model, tmp_path_factory):
    with served(bars_model, CASES, tmp_path_factory.mktemp("explorer")) as address:
        assert address.startswith("http://127.0.0.1:")
        yield address


@pytest.fixture
def page(browser, address):
    with opened(browser, address) as page:
        yield page


def test_the_keyboard_sets_a_variable_changes_case_and_resets(page, bars_model):
    page.get_by_role("slider", name="height").press("End")
    expect(page.locator("#values .flag").first).to_have_text("outside the training range")
    expect(page.locator("#graph g.set text")).to_have_text("height")
    expect(page.locator("#graph g.changed text")).to_have_text(["brightness", "image"])
    page.get_by_role("spinbutton", name="height").fill("5")
    page.keyboard.press("Enter")
    page.keyboard.press("]")
    expect(page.locator("#question")).to_have_text("Case 1, had height been 5")
    shown = png_pixels(page.get_by_alt_text("counterfactual image").get_attribute("src"))
    expected = bars_model.counterfactual(CASES[1:2], {"height": 5})["image"][0]
    np.testing.assert_allclose(shown, 1.0 * expected, atol=1)
    page.keyboard.press("Escape")
    expect(page.locator("#question")).to_have_text("Case 1, as it is")


def test_stale_requests_are_dropped(page):
    asked = []
    page.on("request", lambda request: request.method == "POST" and asked.append(request))
    page.get_by_role("slider", name="height").evaluate(
        "slider => { for (let step = 30; step <= 60; step++) {"
        "slider.value = step / 10; slider.dispatchEvent(new Event('input')); } }"
    )
    expect(page.locator("#question")).to_contain_text("height been 6")
    assert [request.post_data_json["do"]["height"] for request in asked] == [3, 6]


def test_an_edge_goes_round_the_variables_in_its_way(page):
    places = [(0, 0), (0, 240), (-70, 80), (70, 80), (0, 160)]
    boxes = [{"x": x, "y": y, "width": 90} for x, y in places]
    points = np.array(page.evaluate("boxes => route(boxes[0], boxes[1], boxes, false)", boxes))
    assert (np.abs(points[:, None] - places) > [45, 15]).any(2).all()


def test_an_upload_is_shown_and_exported(page):
    file = {
        "name": f"{MARKUP}.png",
        "mimeType": "image/png",
        "buffer": png_bytes(CASES["image"][3]),
    }
    page.locator("#file").set_input_files(file)
    expect(page.locator("#question")).to_contain_text(MARKUP)
    expect(page.locator("#values")).to_contain_text("inferred")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export table").click()
    assert download.value.path().read_text().startswith("variable,")


def test_a_table_over_graphs_shows_probabilities_and_text_as_text(browser, tmp_path):
    frame = chain_frame(300)[["x", "m"]]
    frame[MARKUP] = np.random.default_rng(0).choice(["<b>a</b>", "b"], 300)
    model = ew.discover(frame).fit(frame, graphs=20)
    with served(model, ew.Dataset(frame), tmp_path) as address, opened(browser, address) as page:
        shares = sorted(map(float, page.locator("#graph .edge text").all_text_contents()))
        assert sum(shares[-2:]) == pytest.approx(1, abs=0.02)
        page.get_by_role("combobox").select_option(label="<b>a</b>")
        expect(page.locator("#question")).to_contain_text(f"{MARKUP} been <b>a</b>")
        assert page.locator("img, b").count() == 0
