"""The page in headless Chromium, served by the real command."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from helpers import bars, chain_frame, png_bytes, png_pixels
from playwright.sync_api import expect, sync_playwright

import elsewise as ew
from elsewise.io.writers import write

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
def served(model, data, folder, *options):
    model.save(folder / "model")
    write(data, folder / "data.npz")
    command = [sys.executable, "-c", "from elsewise.cli import main; main()", "explore"]
    command += [folder / "model", folder / "data.npz", "--port", "0", *options]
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


def test_typing_survives_a_late_answer_and_a_reload(page):
    height, brightness = (
        page.get_by_role("spinbutton", name=one) for one in ("height", "brightness")
    )
    brightness.click(click_count=3)
    page.keyboard.type("12")
    page.get_by_role("slider", name="height").evaluate("one => { one.value = 5; one.oninput(); }")
    expect(page.locator("#question")).to_contain_text("height been 5")
    page.keyboard.type("3.456\n]")
    expect(page.locator("#question")).to_contain_text(
        "Case 1, had height been 5 and brightness been 123.456"
    )
    page.wait_for_selector("#answer[aria-busy=false]")
    page.reload()
    expect(page.locator("#question")).to_contain_text(
        "Case 1, had height been 5 and brightness been 123.456"
    )
    expect(height).to_have_value("5")


def test_retyping_the_shown_value_holds_it(page):
    brightness = page.get_by_role("spinbutton", name="brightness")
    brightness.click(click_count=3)
    page.keyboard.type(shown := brightness.input_value())
    page.get_by_role("slider", name="height").press("Home")
    expect(page.locator("#question")).to_contain_text(f"brightness been {shown} and height")
    expect(page.locator(".problem", has_text="warning")).to_be_in_viewport()


def test_a_case_out_of_range_is_refused_in_view(page):
    page.locator("#case").fill("99")
    page.keyboard.press("Enter")
    expect(page.get_by_text("There is no case 99")).to_be_in_viewport()
    expect(page.locator("#question")).to_contain_text("Case 0")


def test_a_phone_keeps_the_picture_in_view_while_sliding(page):
    page.set_viewport_size({"width": 390, "height": 600})
    page.get_by_role("slider", name="brightness").press("ArrowRight")
    expect(page.locator("#question")).to_contain_text("brightness been")
    expect(page.get_by_alt_text("counterfactual image")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_an_experiment_is_marked_and_released_in_a_large_readable_graph(browser, tmp_path):
    names = [f"とても長い変数の名前その{number}" for number in range(20)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 20)).cumsum(1), columns=names)
    edges = [(names[0], name) for name in names[1:]]
    model = ew.SCM(edges, dict.fromkeys(names, ew.mechanisms.LinearGaussian())).fit(frame)
    data = ew.Dataset(frame, intervened=pd.DataFrame({names[7]: np.ones(50, bool)}))
    with (
        served(model, data, tmp_path, "--intervened", "intervened") as address,
        opened(browser, address) as page,
    ):
        assert sorted(page.locator("#graph g > text").all_text_contents()) == sorted(names)
        assert page.locator("#graph tspan").first.bounding_box()["height"] >= 11
        expect(page.locator("#graph .cut")).to_have_count(1)
        page.get_by_role("button", name="Release it").click()
        expect(page.locator("#graph .cut")).to_have_count(0)
        expect(page.locator("#values tr").first).to_contain_text(names[7])
