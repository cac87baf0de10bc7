"""The report, in a real browser."""

import json
import os
import shutil

import pytest
from kvsplice.beds.catalogue import BEDS
from selenium import webdriver
from selenium.webdriver.support.select import Select

from kvsplice.render.report.contents import gather
from tests.cli import ROOT, invoke, lines, write_lines

HOSTILE = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'> $x^$ {{ 7 * 7 }}"
pytestmark = pytest.mark.slow
REFERENCE = ROOT / "results" / "smollm2-1.7b"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The reference run, beside one whose every text is markup."""
    folder = tmp_path_factory.mktemp("report")
    run = shutil.copytree(ROOT / "tests" / "formats" / "1", folder / "run")
    for name, field, value in (
        ("items.jsonl", "edited_question", HOSTILE),
        ("measurements.jsonl", "text", HOSTILE),
        ("audit.jsonl", "text", HOSTILE),
        ("audit_cases.jsonl", "visible_tokens", [HOSTILE]),
    ):
        write_lines(run / name, [{**row, field: value} if field in row else row for row in lines(run / name)])
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps({**manifest, "model": "<b id=bold>$x^$"}))
    invoke("report", REFERENCE, run, "--out", folder / "page.html")
    return folder / "page.html"


@pytest.fixture(scope="module")
def browser(page):
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not on PATH")
    options = webdriver.ChromeOptions()
    for flag in (
        "headless",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        "no-first-run",
    ):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.get(page.as_uri())
        yield chrome


def test_every_figure_is_also_a_png_and_a_pdf(page):
    figures = page.with_name("page-figures")
    names = {path.stem for path in figures.glob("*.png")}
    assert names == {path.stem for path in figures.glob("*.pdf")}
    assert len(names) == page.read_text().count("data:image/png")
    assert all(any(name.endswith(end) for name in names) for end in ("claims", "fallback", "audit", "-fit"))


def test_beds_are_shown_in_the_catalogues_order_however_they_were_run():
    (contents,) = gather([REFERENCE])
    assert list(contents.beds) == list(BEDS) != list(contents.run.manifest.beds)


def test_the_page_stands_alone_and_text_stays_text(browser):
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 500)")
    assert browser.execute_script("return [window.hacked, document.getElementById('bold')]") == [None, None]
    assert HOSTILE in browser.execute_script(
        "return [...document.querySelectorAll('pre')].map(p => p.textContent).join()"
    )


def test_a_failed_instrument_does_not_look_like_a_finding(browser):
    shown = [(p.get_attribute("class"), p.text) for p in browser.find_elements("css selector", ".answer .verdict")]
    failed = [(style, text) for style, text in shown if "INSTRUMENT-FAILED" in text or "TOO-FEW-ITEMS" in text]
    assert 0 < len(failed) < len(shown)
    assert all("void" in style and "No finding" in text and "Follows" not in text for style, text in failed)


def test_the_item_browser_filters(browser):
    def rows():
        return [row.text for row in browser.find_elements("css selector", "#items tbody tr")]

    first = len(rows())
    browser.find_element("id", "more").click()
    assert len(rows()) == 2 * first
    Select(browser.find_element("name", "cell")).select_by_value("off_donor")
    Select(browser.find_element("name", "probe")).select_by_value("vr")
    browser.find_element("name", "text").send_keys("main-000")
    ours, hostile = rows()
    item = lines(REFERENCE / "items.jsonl")[0]
    assert all(text in ours for text in (item["edited_question"], f"Stale, from: {item['donor_question']}"))
    assert hostile.count(HOSTILE) == 2
    assert browser.execute_script("return window.hacked") is None
