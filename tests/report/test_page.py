"""The HTML report, in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import truing
from truing.core.findings import Gallery, Picture, Series, Table, Tile
from truing.data.images import thumbnail
from truing.report.html import render_html

pytestmark = pytest.mark.page


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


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
    assert "purple teapot" in page.locator("#drift-wanda-50 .worst .reply ins").first.inner_text()
    before, after = page.locator("#drift-wanda-50 .replies:not(.changes) .reply").all()[:2]
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    assert after.locator("mark").inner_text() == "purple teapot"
    assert "purple" not in before.inner_text()


def test_the_worst_changes_are_unfolded_and_all_replies_can_be_filtered_and_searched(opened, browser, shop):
    file, original = shop.with_swapped_digits()
    report = truing.audit(file, original=original, **shop.options, after="int8", full=True)
    page = opened(report)
    first = page.locator("#drift-shipped .worst .reply").first
    assert first.is_visible()
    assert [first.locator(part).first.inner_text() for part in ("del", "del mark", "ins")] == ["30", "30", "90"]
    assert page.locator("#grid tbody tr").first.locator("td").all_inner_texts()[1] == ""
    assert page.locator("#grid tbody tr").first.locator("td").last.get_attribute("class") == "fail"
    every = page.locator("#drift-shipped .all-replies")
    every.locator("summary").click()
    shown, replies = every.locator("tbody tr:visible"), report.finding("drift", "shipped").replies
    assert shown.count() == len(replies) > 40
    for words, expected in {
        "within 90 DAYS": 24,
        "within 30 days": 24,
        "my lamp": 4,
        "3090": 0,
        "": len(replies),
    }.items():
        every.locator("input").fill(words)
        assert shown.count() == expected
    every.locator("select").select_option("overturned token")
    assert (shown.count(), every.locator("output").inner_text()) == (24, f"24 of {len(replies)}")
    assert "within ~~30~~ **90** days" in truing.render(report, "markdown")
    plain = browser.new_page(java_script_enabled=False)
    plain.goto(page.url)
    plain.locator("#drift-shipped .all-replies summary").click()
    assert plain.locator("#drift-shipped .all-replies tbody tr:visible").count() == len(replies)
    assert plain.locator(".filter:visible").count() == 0


@pytest.mark.parametrize("width", [1280, 380])
def test_hostile_text_stays_text_and_the_page_fits_its_window(opened, hostile_report, width):
    page = opened(hostile_report, width)
    assert page.evaluate("window.hacked") is None
    assert page.locator("script:not(main > script), img:not([src^='data:'])").count() == 0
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
    assert "<script>" in page.locator("table.listing", has_text="Who").inner_text()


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
