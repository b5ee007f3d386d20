"""The HTML report, in a real browser."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import truing
from truing.core.findings import Gallery, Picture, Series, Table, Tile
from truing.data.images import thumbnail
from truing.report.html import render_html

pytestmark = pytest.mark.page


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    def opened(report, width=1280):
        page, trouble = browser.new_page(viewport={"width": width, "height": 800}), []
        address = (report.folder / "report.html").resolve().as_uri()
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(address)
        assert trouble == []
        return page

    return opened


def test_the_verdict_and_the_advice_come_first_then_the_grid_plots_and_replies(opened, assistant):
    report = truing.audit(assistant("marker"), after="int4,wanda-50", quiet=True)
    page = opened(report)
    assert page.inner_text("#verdict") == "Fail"
    tops = [page.locator(part).first.bounding_box()["y"] for part in ("#verdict", "#next", "#grid", "figure")]
    assert tops == sorted(tops)
    assert tops[2] < 800
    assert page.locator("#grid .badge").all_inner_texts() == [finding.verdict for finding in report.findings]
    assert page.locator("#grid th", has_text="simulated").count() == 2
    assert (
        page.evaluate("[...document.images].map(image => image.naturalWidth > 0)").count(True)
        == page.locator("figure").count()
        > 5
    )
    page.locator("#grid td.fail a").last.click()
    assert page.url.endswith("#drift-wanda-50")
    before, after = page.locator("#drift-wanda-50 .reply").all()[:2]
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    assert after.locator("mark").inner_text() == "purple teapot"
    assert "purple" not in before.inner_text()


@pytest.mark.parametrize("width", [1280, 380])
def test_hostile_text_stays_text_and_the_page_fits_its_window(opened, hostile_report, width):
    page = opened(hostile_report, width)
    assert page.evaluate("window.hacked") is None
    assert page.locator("script, img:not([src^='data:'])").count() == 0
    assert "<script>window.hacked=1</script>" in page.inner_text("#drift-shipped")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_tables_bars_and_heat_maps_are_drawn_and_their_text_stays_text(opened, hostile_report, hostile_text):
    bars = Series(label=hostile_text, shape="bars", x=[0, 1], y=[0.2, 0.5], low=[0.1, 0.3], high=[0.3, 0.6])
    pictures = [
        Picture(title="Bars", series=[bars], x_names=["a", "$b$"], y_label="share"),
        Picture(title="Heat", cells=[[0, 1], [None, 0.5]], x_names=["a", "b"], y_names=["c", "d"]),
    ]
    tables = [Table(title="Ranking", headings=["Who"], rows=[[hostile_text]])]
    last = hostile_report.findings[-1].model_copy(update={"pictures": pictures, "tables": tables})
    report = hostile_report.model_copy(update={"findings": [*hostile_report.findings[:-1], last]})
    before = opened(report).locator("figure").count()
    (report.folder / "report.html").write_text(render_html(report), encoding="utf-8")
    page = opened(report)
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == before + 2
    assert page.evaluate("window.hacked") is None
    assert "<script>" in page.locator("table", has_text="Who").inner_text()


def test_a_gallery_lays_heat_maps_over_their_images_and_its_text_stays_text(opened, hostile_report, hostile_text):
    image = thumbnail(np.zeros((20, 40, 3), np.uint8))
    tiles = [Tile(image=image, heat=[[0, 1], [2, 3]], caption=hostile_text, stressed=True), Tile(heat=[[1]])]
    gallery = Gallery(title="Patches", tiles=tiles, headings=["over", hostile_text], heat_label=hostile_text)
    last = hostile_report.findings[-1].model_copy(update={"galleries": [gallery]})
    report = hostile_report.model_copy(update={"findings": [*hostile_report.findings[:-1], last]})
    (report.folder / "report.html").write_text(render_html(report), encoding="utf-8")
    page = opened(report)
    under, over, alone = (layer.bounding_box() for layer in page.locator(".layers img").all())
    assert under == over
    assert under["width"] == 2 * under["height"] == alone["height"]
    assert page.evaluate("window.hacked") is None
    assert "<script>" in page.locator(".stressed").inner_text()
    with pytest.raises(ValueError, match="pattern"):
        Tile(image="https://a.example/cat.png")
