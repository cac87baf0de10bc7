"""The report, in a real browser. Expected figures are worked out from the stored rows."""

import base64
import re
import shutil
from math import exp
from urllib.parse import quote

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from tests.cli import ROOT, invoke, items, lines, measurements
from tests.report.folders import HOSTILE, HOSTILE_CASE, HOSTILE_MODEL, REFERENCE, copy_with, hostile_run
from tests.report.reader import LAPTOP, PHONE, Reader

pytestmark = pytest.mark.slow
RUN = "run/SmolLM2-1.7B-Instruct"
HOSTILE_RUN = f"run/{quote(HOSTILE_MODEL, safe='')}"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    real = copy_with(REFERENCE, folder / "real", ["fit", "vr", "conflict"])
    server = ROOT / "tests" / "servers" / "format_1"
    invoke("report", real, hostile_run(folder / "hostile"), server, "--out", folder / "page.html", "--figures")
    return folder / "page.html"


@pytest.fixture
def reader(chrome, page):
    reader = Reader(chrome, page)
    reader.load()
    yield reader
    assert chrome.get_log("browser") == []


@pytest.fixture(scope="module")
def rows():
    return measurements(REFERENCE)


@pytest.fixture(scope="module")
def by_effect(rows):
    """The items of `fit` in words, from the smallest effect to the largest."""

    def effect(item):
        cached, donor = (rows[item, cell, "fit_words", 0]["log_odds"] for cell in ("off_cached", "off_donor"))
        return 1 / (1 + exp(-cached)) - 1 / (1 + exp(-donor))

    return sorted((f"main-{index:03d}" for index in range(120)), key=effect)


def test_the_first_screen_gives_the_answer_and_failures_are_quiet(reader):
    opening = " ".join(reader.find(".opening").text.split())
    assert "does the model follow the stale cache? Yes, on SmolLM2-1.7B-Instruct." in opening
    assert "rest on the secondary readout" in opening
    assert "Relational self-reports follow a stale cache" in opening
    assert reader.ask("document.querySelector('.grid').getBoundingClientRect().bottom") < LAPTOP[1]
    assert any("answered B in both orders on 120 of 120" in line for line in reader.texts(".no-findings li"))
    assert [text.split(":")[0] for text in reader.texts(".finding > a")] == ["fit", "vr"]


def test_every_link_leads_somewhere_and_nothing_is_fetched(reader):
    ids = reader.ask("[...document.querySelectorAll('[id]')].map((found) => found.id)")
    links = reader.ask("[...document.querySelectorAll('a')].map((a) => a.getAttribute('href').slice(0, 200))")
    assert len(ids) == len(set(ids))
    # A case's page is made when it is opened.
    cases = {link[1:].partition("?")[0] for link in links if not link.startswith("data:")} - set(ids)
    for address in cases:
        reader.open(address)
        assert reader.text("h2").startswith("Case "), address
    assert reader.ask("performance.getEntriesByType('resource').length") == 0
    reader.open("server/check-format_1")
    assert reader.find(".verdict").text.startswith("Verdict: STALE")
    reader.open(f"{RUN}/bed/fit/items/main-999")
    reader.shows("h2", ["This report has no such address"])


def test_a_link_from_far_down_opens_at_the_top_and_back_returns(reader):
    link = reader.find(f".no-findings a[href^='#{RUN}/bed/conflict']")
    reader.chrome.execute_script("arguments[0].scrollIntoView()", link)
    scrolled = reader.ask("scrollY")
    assert scrolled > LAPTOP[1]
    link.click()
    reader.until(lambda: reader.ask("[scrollY, document.activeElement.tagName]") == [0, "H2"])
    reader.chrome.back()
    reader.until(lambda: reader.ask("document.activeElement.textContent") == "conflict, in letters")
    assert reader.ask("scrollY") == scrolled


def test_a_figure_has_an_address_and_can_be_saved(reader, page):
    reader.chrome.get(f"{page.as_uri()}#{RUN}/sweep/fit_words/figure/sweep-fit_words-map")
    reader.chrome.refresh()
    figure = reader.find("figure[id$=map]")
    reader.until(lambda: abs(figure.rect["y"] - reader.ask("scrollY")) < 2)
    (anchor,) = figure.find_elements("css selector", "a[download]")
    saved = page.with_name("page-figures") / anchor.get_attribute("download")
    assert base64.b64decode(anchor.get_attribute("href").partition(",")[2]) == saved.read_bytes()
    assert saved.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_sorting_and_paging_survive_reload_and_back(reader, by_effect):
    reader.find(".grid .held a").click()
    reader.find(".onward a").click()
    reader.find("[tabulator-field=effect] button").click()
    reader.lists(by_effect)
    reader.find("[data-page=next]").click()
    reader.lists(by_effect[15:])
    reader.chrome.refresh()
    reader.lists(by_effect[15:])
    reader.chrome.back()
    reader.lists(by_effect)
    reader.chrome.back()
    reader.lists(sorted(by_effect))
    reader.chrome.back()
    reader.find(".onward")


def test_filters_survive_reload_and_a_visit_to_an_item(reader, rows, by_effect):
    said_yes = [item for item in sorted(by_effect) if rows[item, "off_cached", "fit_words", 0]["log_odds"] > 0]
    said_no = sorted(set(by_effect) - set(said_yes))
    reader.open(f"{RUN}/bed/fit")
    reader.choose(cell="off_cached", outcome="No")
    reader.lists(said_no)
    reader.chrome.refresh()
    reader.lists(said_no)
    assert Select(reader.find("[name=outcome]")).first_selected_option.text == "No"
    assert reader.texts(".count") == [f"{len(said_no)} of 120 items"]

    link = reader.find(".tabulator-row a")
    reader.chrome.execute_script("arguments[0].scrollIntoView()", link)
    scrolled = reader.ask("scrollY")
    link.click()
    reader.until(lambda: reader.texts("h2")[0].startswith(f"Item {said_no[0]}"))
    reader.chrome.back()
    reader.lists(said_no)
    reader.until(lambda: reader.ask("[scrollY, document.activeElement.textContent]") == [scrolled, said_no[0]])
    reader.chrome.back()
    reader.shows(".count", ["120 of 120 items"])


def test_plots_lead_to_their_items(reader, rows, by_effect):
    reader.open(f"{RUN}/bed/fit/items")
    lowest = min(by_effect, key=lambda item: rows[item, "own_full", "fit_words", 0]["log_odds"])
    reader.find(".plot circle")
    own_full = reader.chrome.find_elements("css selector", ".shown .plot a circle")[:120]
    places = reader.ask("[...document.querySelectorAll('.shown .plot a circle')].map((dot) => dot.cx.baseVal.value)")
    own_full[places.index(min(places[:120]))].click()
    reader.until(lambda: reader.texts("h2")[0].startswith(f"Item {lowest}"))

    reader.open(f"{RUN}/bed/vr/items")
    reader.find(".plot a[*|href*='cell=off_recomputed'][*|href*='echo'] rect").click()
    reader.shows(".count", ["11 of 120 items"])
    reader.choose(outcome="anything but the visible question")
    reader.shows(".count", ["14 of 120 items"])


def test_an_item_shows_prompts_whole_traces_and_what_its_probability_is(reader, rows):
    cut = next(name for name, item in items(REFERENCE).items() if name.startswith("main") and item["truncated"])
    reader.open(f"{RUN}/bed/conflict/items/{cut}?readout=letters&probe=edit_think")
    reader.find(".turn")
    stored = [rows[cut, "own_full", "edit_think", order] for order in (0, 1)]
    for shown, row in zip(reader.texts(".turn"), stored, strict=False):
        assert row["prompt"] in shown
        assert row["text"] in shown
        assert f"P(yes) = {1 / (1 + exp(-row['log_odds'])):.2f}" in shown
    assert "scored in one more turn after the trace" in reader.find("div").text
    assert "assistant (cut at the token limit)" in reader.texts(".card")[0]
    assert len(set(reader.ask("[...document.querySelector('.cards').children].map((card) => card.offsetTop)"))) == 1


def test_cases_filter_by_harm_and_show_their_edit(reader):
    reader.open(f"{RUN}/audit")
    reader.choose(policy="keep-all", outcome="harmful flip")
    reader.shows(".count", ["27 of 30 cases"])
    reader.find(".tabulator-row a").click()
    reader.find(".diff")
    reader.chrome.refresh()
    case = lines(REFERENCE / "audit_cases.jsonl")[0]
    assert reader.find("h2").text.startswith(f"Case {case['case']}")
    (edit,) = case["differences"]
    assert edit["cached"].strip() in reader.texts(".diff del")
    assert edit["visible"].strip() in reader.texts(".diff ins")
    assert reader.texts(".card .harmful, .card .harmless") == ["harmful flip", "harmless flip"]


def test_the_keyboard_alone_will_do(reader, by_effect):
    reader.open(f"{RUN}/bed/fit/items")
    reader.find(".tabulator-row")
    reader.until(lambda: reader.ask("document.activeElement.matches('.explorer')"))
    scrolled = reader.ask("scrollY")
    reader.press(Keys.TAB * 5, "main-01")
    teens = [f"main-01{digit}" for digit in range(10)]
    reader.lists(teens)
    assert reader.ask("[document.activeElement.name, scrollY]") == ["search", scrolled]
    reader.press(Keys.TAB * 3, Keys.ENTER)
    reader.lists([item for item in by_effect if item in teens])
    assert reader.ask("document.activeElement.textContent") == "Effect"

    reader.open()
    reader.until(lambda: reader.ask("document.activeElement.tagName") == "H1")
    reader.press(Keys.TAB, Keys.ENTER)
    definition = reader.chrome.find_element("id", "definition")
    assert definition.text.startswith("cache: The keys and values")
    reader.press(Keys.ESCAPE)
    assert not definition.is_displayed()


def test_nothing_lies_off_a_phones_screen(reader):
    reader.resize(*PHONE)
    overflowing = """[document.documentElement, ...document.querySelectorAll(arguments[0])]
        .filter((found) => found.scrollWidth > found.clientWidth + 1).length"""
    for address, last_drawn in (
        ("summary", ".grid"),
        ("table-1", ".wide"),
        (f"{RUN}/bed/fit", ".plot svg"),
        (f"{RUN}/audit", ".tabulator-row"),
        (f"{RUN}/bed/conflict/items/main-002", ".turn"),
    ):
        reader.open(address)
        reader.find(last_drawn)
        scrolling = ".shown :is(.scroll:has(table), .tabulator-tableholder)"
        assert reader.chrome.execute_script(f"return {overflowing}", scrolling) == 0, address


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_the_summary_prints_the_whole_and_any_other_page_itself(reader, tmp_path):
    reader.open(f"{RUN}/bed/vr")
    reader.find(".tabulator-row")
    alone = reader.printed(tmp_path / "bed.pdf")
    assert ("Verdict (vr" in alone, "Verdict (fit" in alone, "Glossary" in alone) == (True, False, False)
    reader.open("summary")
    text = reader.printed(tmp_path / "whole.pdf")
    assert re.search(r"Contents\s+1\. Each of the study's claims", text)
    assert re.search(r"FIT .* 0\.548 .* INSTRUMENT-", text)
    assert re.search(r"FIT .* 0\.709 .* SUPPORT +cache", text)
    for hidden_on_screen in (
        "lo(T) >= 1",
        "Glossary",
        "smallest window",
        "deleted-turn",
        "fit, words, n = 120: SUPPORT",
    ):
        assert hidden_on_screen in text
    assert not re.search(r"fit +vr +conflict", text), "a menu was printed"
    assert reader.ask("document.querySelectorAll('details[open]').length") == 0
    reader.open(f"{RUN}/bed/vr/items/main-003")
    reader.find(".card")
    text = reader.printed(tmp_path / "item.pdf")
    assert "Item main-003" in text
    assert "Glossary" not in text


def test_text_stays_text_and_any_name_has_an_address(reader):
    reader.open(f"{HOSTILE_RUN}/bed/vr")
    reader.find(".tabulator-row a").click()
    reader.until(lambda: HOSTILE in reader.texts(".text"))
    reader.open(f"{HOSTILE_RUN}/audit")
    reader.find("[name=search]").send_keys("a/b?")
    reader.lists([HOSTILE_CASE])
    reader.find(".tabulator-row a").click()
    reader.find(".card")
    assert reader.ask("[window.hacked, document.getElementById('bold')]") == [None, None]
    reader.chrome.refresh()
    assert HOSTILE_CASE in reader.find("h2").text
    assert reader.texts(".text")[0].startswith(HOSTILE)
