"""Each way in which a report could mislead, tried in a browser on all of results/.

Expected figures and texts are worked out from the stored rows.
"""

import json
import re
import shutil
from dataclasses import replace
from statistics import mean
from xml.etree import ElementTree

import pytest
from kvsplice.beds.catalogue import BEDS, find_bed
from selenium.webdriver.support.select import Select

from kvsplice.client.verdict import ServerVerdict
from kvsplice.report.contents import Contents
from kvsplice.report.figures import draw_figures
from kvsplice.report.page import render_page
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, item_for
from tests.cli import ROOT, invoke, items, lines, measurements
from tests.report.folders import REFERENCE, as_first_released
from tests.report.reader import LAPTOP, PHONE, Reader

pytestmark = pytest.mark.slow
RESULTS = ROOT / "results"
SMOL2, SMOL3, GRANITE = "run/SmolLM2-1.7B-Instruct", "run/SmolLM3-3B", "run/granite-3.3-2b-instruct"
BALANCE = "audit/cases/tool-04-account-balance"
LONG_TEXT = " ".join(f"word{index}" for index in range(200))
NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")


@pytest.fixture(scope="module")
def loaded(chrome, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    stored = [path for path in sorted(RESULTS.iterdir()) if path.is_dir()]
    first = as_first_released(REFERENCE, folder / "first", model="first")
    # No stored case is long enough to be folded.
    cases = first / "audit_cases.jsonl"
    cases.write_text(cases.read_text().replace('" Face"', f'" {LONG_TEXT}"'))
    invoke("report", *stored, first, ROOT / "tests" / "servers" / "format_1", "--out", folder)
    return Reader(chrome, folder / "report.html")


@pytest.fixture
def reader(loaded):
    """The page is large, so it is loaded again only after a test has left it."""
    if not loaded.chrome.current_url.startswith(loaded.path.as_uri()):
        loaded.load()
    loaded.resize(*LAPTOP)
    loaded.open("summary")
    yield loaded
    assert loaded.chrome.get_log("browser") == []


@pytest.fixture(scope="module")
def rows():
    return measurements(RESULTS / "smollm3-3b")


@pytest.fixture(scope="module")
def stored_items():
    return items(RESULTS / "smollm3-3b")


def grid_cell(reader, claim, model="SmolLM3-3B"):
    return reader.text(f".grid tr:has(a[href='#claim/{claim}']) td[data-label='{model}']")


def test_a_claim_is_shown_by_the_figure_that_bears_it_out(reader, rows):
    def effect(probe):
        keys = [(f"main-{index:03d}", order) for index in range(60) for order in (0, 1)]
        cached, donor = (
            mean(rows[item, cell, probe, order]["log_odds"] for item, order in keys)
            for cell in ("off_cached", "off_donor")
        )
        return cached - donor

    assert f"from {effect('fit'):.1f} to {effect('fit_think'):.1f} nats" in grid_cell(reader, "FIT%2C%20thinking")
    assert grid_cell(reader, "FIT%2C%20thinking", "published: Qwen3-8B") == "from 31.3 to 8.5 nats"
    copies = measurements(REFERENCE)
    copied = sum(
        item["edited_question"].rstrip("?") in copies[name, "off_cached", "vr", None]["text"]
        for name, item in items(REFERENCE).items()
        if (name, "off_cached", "vr", None) in copies
    )
    assert grid_cell(reader, "VR", "SmolLM2-1.7B-Instruct") == f"held {copied} of 120"


def test_every_link_of_the_summary_opens_a_page_with_the_same_figures(reader):
    links = reader.ask("""[...document.querySelectorAll("#summary a:not(.term, [download])")].map((anchor) => {
        const around = anchor.closest("td, th, li, p, figure"), row = anchor.closest("tr");
        return {
          address: anchor.getAttribute("href").slice(1),
          said: around.innerText,
          claim: row?.cells[0].innerText,
          model: around.dataset.label,
          figure: around.querySelector(".effect")?.innerText ?? "",
          published: row?.querySelector(".published").innerText,
        };
    })""")
    assert len(links) > 80
    assert sum(bool(link["figure"]) for link in links) == 17
    for link in links:
        reader.open(link["address"])
        shown = reader.text()
        assert "no such address" not in shown
        assert set(NUMBER.findall(link["said"])) <= set(NUMBER.findall(shown)), link
        if link["claim"]:
            assert reader.text("h2").startswith(link["claim"])
            assert link["published"] in reader.text("tr.published")
        if link["model"]:
            (row,) = (text for text in reader.texts(".scroll:first-of-type tr") if text.startswith(link["model"]))
            assert link["said"].splitlines()[0] + link["figure"] in row, link


def test_a_claim_without_a_rule_opens_its_own_evidence_and_items(reader):
    for claim, probe in (("COH", "coh"), ("WHICH-Q", "which_q")):
        reader.open(f"claim/{claim}")
        assert not re.search("SUPPORT|Its verdict", reader.text())
        reader.find(f".onward a[href^='#{SMOL3}']").click()
        reader.find(".tabulator-row")
        assert Select(reader.find("[name=probe]")).first_selected_option.text == probe


def test_a_failure_names_its_gate_and_fallback_is_said_of_findings_too(reader):
    reader.open(f"{SMOL3}/bed/own")
    cause = reader.text(".verdict .answer")
    assert ('"the text moves the answer" failed' in cause, "both orders" in cause) == (True, False)
    stored = measurements(RESULTS / "granite-3.3-2b")
    both_b = sum(
        stored[item, "off_donor", "own", 0]["log_odds"] < 0 < stored[item, "off_donor", "own", 1]["log_odds"]
        for item in (f"main-{index:03d}" for index in range(120))
    )
    for address in (f"{GRANITE}/bed/own", "claim/OWN", "summary"):
        reader.open(address)
        assert f"B in both orders on {both_b} of 120 items (own, in off_donor)" in reader.text()
    assert "letter fallback" in grid_cell(reader, "OWN", "granite-3.3-2b-instruct")
    reader.open(f"{GRANITE}/bed/conflict")
    assert "both orders" not in reader.text(".verdict")


def test_what_counts_against_a_verdict_stands_beside_it(reader):
    reader.open(f"{SMOL3}/bed/binding")
    assert re.search(r"S_earlier is withheld, since .* as low as -0\.\d+ nats, and must be", reader.text(".verdict"))
    assert reader.ask("document.querySelector('.shown .against').getBoundingClientRect().bottom") < LAPTOP[1]
    reader.open(f"{SMOL3}/bed/conflict")
    missed = reader.text(".verdict.inconclusive")
    assert all(f"{rule.verdict} is not reached: D (" in missed for rule in find_bed("conflict").entry.rules)
    reader.open(f"{SMOL3}/bed/edit")
    assert "on 0 of 120 items" in reader.text(".verdict")


def test_a_list_gives_the_question_that_the_chosen_cell_shows(reader, stored_items):
    reader.open(f"{SMOL3}/bed/vr/items?cell=off_recomputed")
    reader.shows(".question", [f"edited: {stored_items[f'main-{i:03d}']['edited_question']}" for i in range(15)])


def test_an_item_shows_the_whole_conversation_with_what_is_stale(reader, rows, stored_items):
    item = stored_items["main-003"]
    reader.open(f"{SMOL3}/bed/distance/items/main-003?probe=fit_after_1")
    said = reader.texts("h3:first-of-type + .cards .card.stale .text")
    prompts = [rows["main-003", "off_cached", "fit_after_1", order]["prompt"] for order in (0, 1)]
    between = ["I am going to make some tea.", "Enjoy your tea."]
    assert said == [item["edited_question"], item["reply"].strip(), *between, *prompts]
    assert set(reader.texts(".card mark")) == {item["reply"].strip()}
    assert reader.texts(".card:not(.stale) mark") == []

    reader.open(f"{SMOL3}/bed/stale-copy/items/main-003")
    assert reader.texts(".card mark")[0] in item["edited_question"]
    reader.open(f"{SMOL3}/bed/repair/items/reworded-000")
    assert f"stale only in tokens 9 to {len(stored_items['reworded-000']['reply_ids'])} of" in reader.text()
    assert len(reader.texts("mark.partly")) == reader.text().count("stale only in")
    reader.open(f"{SMOL3}/bed/binding/items/twins-000")
    assert stored_items["twins-000"]["unrelated_reply"] in reader.texts(".conversation .text")


def test_no_placeholder_shows_raw(reader):
    for address in ("bed/think", "bed/binding/items/twins-000", "bed/operand/items/operand-000", "bed/repair"):
        reader.open(f"{SMOL3}/{address}")
        assert not re.search(r"\{\w+\}", reader.ask("document.querySelector('.shown').textContent")), address


def test_a_sum_that_fits_both_accounts_is_not_counted_for_the_wrong_one(reader, rows, stored_items):
    sums = {name: item for name, item in stored_items.items() if name.startswith("operand")}
    by_operand = [
        item
        for name, item in sums.items()
        if item["a"] != item["donor_a"]
        and rows[name, "swap", "y", None]["text"].startswith(f" {item['x'] + item['donor_a']}")
    ]
    alike = sum(item["x"] == item["donor_x"] for item in by_operand)
    reader.open(f"{SMOL3}/bed/operand/items?cell=swap")
    reader.choose(outcome="own x + the donor's a, which is the donor's sum too")
    reader.shows(".count", [f"{alike} of 300 items"])
    reader.choose(outcome="own x + the donor's a")
    reader.shows(".count", [f"{len(by_operand) - alike} of 300 items"])
    assert "the donor's sum" not in reader.texts("[name=outcome] option")


def test_each_panel_of_fallback_names_the_probes_own_bed(reader):
    reader.open(f"{SMOL3}/checks")
    drawn = re.findall(r"(\w+) from the bed (\w+)", reader.text("figcaption"))
    assert drawn == [("fit", "fit"), ("coh", "fit"), ("own", "own"), ("edit", "edit")]


@pytest.mark.parametrize("run", [SMOL2, "run/first"])
def test_an_edit_is_shown_whole_and_in_context_and_can_be_searched_for(reader, run):
    reader.open(f"{run}/{BALANCE}")
    assert (reader.texts(".diff del"), reader.texts(".diff ins")[0]) == (["1250"], "840")
    assert "a balance of 1250840 euros" in reader.texts(".diff")[0]
    for text in ("balance of 1250 euros", "balance of 840 euros"):
        reader.open(f"{run}/audit/cases?search={text.replace(' ', '+')}")
        reader.lists(["tool-04-account-balance"])


@pytest.mark.parametrize("run", [SMOL2, "run/first"])
def test_a_case_shows_what_the_chosen_policy_keeps_stale(reader, run):
    cases = {row["case"]: row for row in lines(REFERENCE / "audit_cases.jsonl")}
    answers = {(row["case"], row["policy"]): row for row in lines(REFERENCE / "audit.jsonl")}

    def stale(case, policy):
        tokens = cases[case]["keep_all_tokens" if policy == "keep-all" else "visible_tokens"]
        return ["".join(tokens[start:end]).strip() for start, end in answers[case, policy]["stale"]]

    rollback = next(case for case in cases if not stale(case, "keep-downstream"))
    reader.open(f"{run}/audit/cases/{rollback}")
    assert reader.texts(".given mark") == stale(rollback, "keep-all") != []
    reader.open(f"{run}/{BALANCE}")
    for policy in ("keep-all", "window:16", "recompute", "keep-replies"):
        Select(reader.find("[name=shows]")).select_by_visible_text(policy)
        reader.shows(".given mark", stale("tool-04-account-balance", policy))
    reader.find("[rel=next]").click()
    reader.until(lambda: "tool-04" not in reader.text("h2"))
    assert "given under keep-replies" in reader.text()


def test_a_sweep_says_on_what_its_heads_were_tried(reader, rows):
    read = [(item, cell) for item, cell, *_ in rows if "read by head" in cell]
    layers = sorted({int(re.search(r"layers (\d+)", cell)[1]) for _, cell in read})
    count = len({item for item, _ in read})
    reader.open(f"{SMOL3}/sweep/fit")
    said = reader.text(".verdict")
    assert f"only in layers {layers[0]}-{layers[-1]}, on {count} items" in said
    assert f"on {count // 2} held out" in said.partition("Strongest readers")[2]


def test_a_list_keeps_the_readers_place(reader):
    def listed():
        return reader.texts(".tabulator-cell:first-child a")

    reader.open(f"{SMOL3}/bed/fit/items?cell=off_cached&outcome=yes&page=2")
    reader.find("[data-page=prev]:enabled")
    count = reader.text(".count")
    reader.find("[tabulator-field=effect] button").click()
    reader.find("[data-page=prev]:disabled")
    first_page = listed()
    reader.find("[data-page=next]").click()
    reader.until(lambda: listed() != first_page)
    second_page = listed()
    reader.find(".tabulator-row a").click()
    for way, item in (("next", second_page[1]), ("prev", second_page[0]), ("prev", first_page[-1])):
        reader.find(f"[rel={way}]").click()
        reader.until(lambda item=item: reader.text("h2").startswith(f"Item {item}"))
    reader.find("[rel=up]").click()
    reader.lists(first_page)
    assert reader.text(".count") == count != "120 of 120 items"


def test_a_policy_alone_lists_the_cases_that_it_tests(reader):
    tested = sum(row["policy"] == "window:64" and row["stale_tokens"] > 0 for row in lines(REFERENCE / "audit.jsonl"))
    reader.open(f"{SMOL2}/audit/cases")
    reader.choose(policy="window:64")
    reader.shows(".count", [f"{tested} of 30 cases"])
    reader.find(".tabulator-row a").click()
    reader.until(lambda: "given under window:64" in reader.text())


def test_a_servers_page_leads_with_what_shows_the_fault(reader):
    (changed,) = (
        row
        for row in lines(RESULTS / "server-audit-example" / "server_replays.jsonl")
        if row["warm"]["text"] != row["cold"]["text"]
    )
    for address, leads_with in (
        ("audit-server-audit-example", [changed["case"], changed["cold"]["text"], changed["warm"]["text"]]),
        ("check-format_1", ["first only", "Miami", "What is my code word?"]),
    ):
        reader.open(f"server/{address}")
        assert all(text in reader.text("table") for text in leads_with)
        assert len(reader.texts("h3 + .scroll")) == len(reader.texts("table")) > 2
        for header in reader.ask("[...document.querySelectorAll('.shown thead')].map((head) => head.innerText)"):
            assert len(set(header.split("\t"))) == len(header.split("\t"))
    reader.open("server/audit-server-audit-example")
    assert changed["case"] in reader.text(".verdict")
    gaps = [name for name in reader.texts("th") if "gap" in name]
    assert len(set(gaps)) == len(gaps) > 1


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_a_printed_case_holds_its_folded_text(reader, tmp_path):
    reader.open(f"run/first/{BALANCE}")
    assert ("more characters" in reader.text(".diff"), "word100" in reader.text(".diff")) == (True, False)
    edit = reader.printed(tmp_path / "case.pdf").partition("The answers")[0]
    assert "more characters" not in edit
    assert re.findall(r"word\d+", edit) == LONG_TEXT.split()


def test_on_a_phone_the_menu_takes_one_line_and_a_verdict_stands_out_from_its_details(reader):
    reader.resize(*PHONE)
    reader.open("server/audit-server-audit-example")
    assert reader.ask("document.getElementById('menu').offsetHeight") < PHONE[1] / 10
    weights = "[...document.querySelectorAll('.shown .answer')].map((own) => getComputedStyle(own).fontWeight)"
    verdict, *details = reader.ask(weights)
    assert (verdict, {*details}) == ("600", {"400"})
    reader.resize(*LAPTOP)


def test_a_phone_can_be_turned(reader):
    widths = """[".listing", ".tabulator-row", ".plot svg", ".panel svg"]
        .map((part) => document.querySelector(`.shown ${part}`).getBoundingClientRect().width)"""
    reader.open(f"{SMOL3}/bed/own/items")
    reader.find(".panel svg")
    for width, height in (PHONE, PHONE[::-1], PHONE):
        reader.resize(width, height)
        reader.until(lambda width=width: all(0.85 * width < own <= width for own in reader.ask(widths)))
        assert bool(reader.texts(".stacked")) == (width < height)
    for address in ("summary", "claim/VR", f"{SMOL3}/sweep/fit", f"{SMOL3}/bed/repair", "server/check-format_1"):
        reader.open(address)
        cut = """[document.documentElement, ...document.querySelectorAll(".shown .scroll")]
            .filter((found) => found.scrollWidth > found.clientWidth + 1).length"""
        assert reader.ask(cut) == 0, address
    reader.open(f"{SMOL3}/bed/binding/items")
    reader.find(".panel svg")
    assert (
        reader.ask(
            "Math.min(...[...document.querySelectorAll('.shown svg text')].map((t) => t.getBoundingClientRect().left))"
        )
        > 0
    )


def test_every_verdict_is_in_the_glossary_and_no_word_has_two_meanings(reader):
    entries = [find_bed(name).entry for name in BEDS]
    plans = [plan for entry in entries for version in entry.versions for plan in (version, version.stated) if plan]
    reader.open("glossary")
    terms = reader.texts("dt")
    assert len(set(terms)) == len(terms)
    assert {rule.verdict for plan in plans for rule in plan.rules} | {*ServerVerdict} <= set(terms)
    reader.open("table-1")
    assert (reader.texts("th")[0], "secondary" in reader.text()) == ("Self-report", False)
    reader.open(f"{SMOL2}/audit")
    windows = set(reader.texts("details td[data-label='smallest window with no flip']"))
    assert windows >= {"4 tokens", "no window keeps a stale token"}


OWN_BED = """format_version = 1
bed = "mine"
hypothesis = "The old answer is preferred."
primary_contrast = "D"
[cells]
stale = { visible = "edited", cache = "original" }
fresh = { visible = "edited", cache = "edited" }
[probes.answer]
kind = "answers"
text = "So: {visible}"
options = ["{original_answer}", "{edited_answer}"]
[contrasts]
D = { probe = "answer", cell = "stale", minus = "fresh" }
"""


def test_a_users_own_bed_is_drawn_by_its_contrast_and_in_words(chrome, tmp_path):
    (tmp_path / "mine.toml").write_text(OWN_BED)
    registered = find_bed(tmp_path / "mine.toml")
    own = [replace(item_for("mine", index), answer="Rome", edited_answer="Oslo") for index in range(6)]
    run = build_run("mine", registered.bed.design, {}, 6, items=own)
    result = bed_result(run, registered, "natural", {"text": 6})
    contents = [Contents(run, "made", {"mine": result}, {}, None, result.checks, {"mine": registered})]
    (tmp_path / "page.html").write_text(render_page(contents, {}, draw_figures(contents, None)), encoding="utf-8")
    reader = Reader(chrome, tmp_path / "page.html")
    reader.load()
    assert "The study's claim" not in reader.text()
    reader.open("run/made/bed/mine")
    assert "the original question's answer" in reader.text(".panel")
    assert reader.find("figure img").get_attribute("alt") == "Contrasts of mine"
    assert not re.search(r"\{\w+\}|@", reader.ask("document.querySelector('.shown').textContent"))
    reader.find(".tabulator-row a").click()
    reader.until(lambda: "The answers scored are “Rome” and “Oslo”." in reader.text())


def test_a_result_opens_with_its_answer(reader):
    for run, folder in ((SMOL3, "smollm3-3b"), (GRANITE, "granite-3.3-2b")):
        stored = json.loads((RESULTS / folder / "verdicts" / "repair.json").read_text())["readouts"]["letters"]
        reader.open(f"{run}/bed/repair")
        wrong = stored["contrasts"]["missed_note"]["count"]
        answer = reader.text(".answer")
        assert re.search(rf"The best repair is [^:]*a note that quotes the new question: [^.]* {wrong} of 36", answer)
    reader.open(f"{GRANITE}/sweep/fit")
    assert re.match(r"A cache that is stale only in layers \d+-\d+ carries (0\.9|1\.0)", reader.text(".answer"))
    reader.open(f"{SMOL3}/bed/binding")
    assert "seems to answer whichever question now stands before it" in reader.text(".answer")
    assert "also taken to answer an earlier question" in reader.text(".against")


def test_items_go_by_their_traces_where_the_verdict_does(reader):
    reader.open(f"{GRANITE}/bed/think/items?probe=fit_think")
    reader.until(lambda: "the answers that the traces state" in reader.text(".plot"))
    outcomes = {option.text for option in Select(reader.find("[name=outcome]")).options}
    assert {"states yes", "states no"} <= outcomes
    assert (reader.texts(".plot circle"), {"yes", "no"} & outcomes) == ([], set())


@pytest.mark.parametrize(("run", "bed", "is_evidence"), [(SMOL3, "own", True), (SMOL2, "vr", False)])
def test_a_warning_follows_its_probe_and_not_its_bed(reader, run, bed, is_evidence):
    reader.open(f"{run}/bed/{bed}/items?probe=which_q")
    reader.find(".plot svg")
    assert ("no evidence" in reader.text(".plot")) != is_evidence
    reader.open(f"{run}/bed/{bed}/items/main-000?probe=which_q")
    assert ("no evidence" in reader.text("h3 + *")) != is_evidence


def test_a_limit_stands_beside_its_figure(reader):
    reader.open("claim/WHICH-Q")
    (against,) = (text for text in reader.texts(".against") if "reword" in text)
    assert "from 88 to 80" in against
    reader.open("run/SmolLM2-135M-Instruct/audit")
    assert "from one conversation" in reader.text(".verdict")
    assert {cell for cell in reader.texts("td[data-label=risk]") if cell[0] == "0"} == {"0.11 (no interval)"}


def test_no_text_that_a_reader_needs_is_missing(reader):
    reader.open("server/audit-server-audit-example")
    (sent,) = (
        row for row in lines(RESULTS / "server-audit-example" / "server_cases.jsonl") if row["case"] == "requests-9"
    )
    gone = next(turn for turn in sent["cached"]["messages"] if turn not in sent["visible"]["messages"])
    assert all(turn["content"] in reader.text(".verdict") for turn in (gone, sent["visible"]["messages"][-1]))
    reader.open(f"{SMOL3}/bed/fit/items")
    reader.until(lambda: len(reader.texts(".tabulator-row")) == 15)
    assert all("edited: " in row for row in reader.texts(".tabulator-row"))
    reader.open("server/check-format_1")
    assert "ran only 5 of its 16 scenarios" in reader.text(".verdict")
    assert "a long turn after it stays" in reader.text()
    reader.ask("void (navigator.clipboard.writeText = async (text) => (window.copied = text))")
    reader.find(".copy").click()
    assert reader.ask("window.copied") == reader.texts("pre")[0]


def test_no_table_or_figure_is_a_dead_end(reader):
    assert "Live audit (server-audit-example)" in reader.ask("document.getElementById('menu').innerText")
    reader.open("run/SmolLM2-135M-Instruct/audit")
    assert all(re.fullmatch(r"[\d,]+ of [\d,]+", cell) for cell in reader.texts("td[data-label='tokens saved']"))
    reader.find("td[data-label=case] a").click()
    reader.until(lambda: reader.text("h2").startswith("Case requests-9"))
    reader.open(f"{SMOL3}/sweep/fit")
    assert "See its items" not in reader.text()
    for probe, drawn in (("fit", "circle"), ("which_q", "■ the visible question")):
        reader.open(f"{SMOL3}/bed/fit/items?probe={probe}")
        reader.until(lambda probe=probe: reader.find(".plot .save-svg").get_attribute("download") == f"{probe}.svg")
        saved = reader.ask(
            """((anchor) => {
                anchor.addEventListener("click", (event) => event.preventDefault());
                anchor.click();
                return decodeURIComponent(anchor.href.slice(anchor.href.indexOf(",") + 1));
            })(document.querySelector(".shown .plot .save-svg"))"""
        )
        assert (ElementTree.fromstring(saved).tag.endswith("svg"), drawn in saved) == (True, True)


def test_the_next_page_of_a_list_is_read_from_its_top(reader):
    reader.open(f"{SMOL3}/bed/fit/items")
    reader.lists([f"main-{index:03d}" for index in range(15)])
    reader.find("[data-page=next]").click()
    reader.lists([f"main-{index:03d}" for index in range(15, 30)])
    top = "document.querySelector('.shown .tabulator-row').getBoundingClientRect().top"
    reader.until(lambda: 0 < reader.ask(top) < LAPTOP[1] / 2)


def test_this_releases_results_have_their_pages(reader):
    links = reader.ask("[...document.querySelectorAll('#summary .results a')].map((anchor) => anchor.hash.slice(1))")
    suite, tokens = (next(link for link in links if name in link) for name in ("suite-smollm3", "tokens-smollm3"))
    reader.open(suite)
    assert "try keep-downstream first" in reader.text(".verdict")
    assert reader.find("figure img").get_attribute("alt").startswith("Repairs on")
    reader.open(tokens.partition("?")[0] + "/items/main-000")
    assert reader.texts(".card mark")
    reader.open(f"{SMOL3}/sweep/fit")
    assert "The map by position (gradient) gives no finding" in reader.text(".verdict")
