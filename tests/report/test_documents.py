"""The documents behind the report, as the terminal and `table` give them."""

import re

import pytest
from kvsplice.beds.catalogue import find_bed

from kvsplice.audit.case_diff import case_diff
from kvsplice.audit.rows import CASES, CaseRow
from kvsplice.report.summary_plots import claims_plot
from kvsplice.store.folder import Folder
from kvsplice.study.claims import CLAIMS
from kvsplice.study.documents.study import claims_table
from kvsplice.study.table_one import table_lines
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, cells
from tests.cli import ROOT, as_json, invoke, lines
from tests.report.folders import REFERENCE, as_first_released


def results_of(bed, answers, readout="letters"):
    registered = find_bed(bed)
    run = build_run(bed, registered.bed.design_for(readout), answers, 30, noise=0)
    return {bed: bed_result(run, registered, "natural", {readout: 30})}


def test_the_table_and_the_plot_of_claims_give_the_figure_that_bears_each_out():
    thinking = {"fit": cells(9, 5, -5, -9), "fit_think": cells(9, -6, -9, -9), "fit_quoted": cells(9, -6, -9, -9)}
    # A fresh cache that fails to copy makes the contrast positive, which says nothing of the claim.
    copying = {"vr": {"off_recomputed": lambda index, order: "No." if index < 6 else "visible"}}
    runs = {"made": results_of("think", thinking) | results_of("vr", copying, "text")}
    drawn = claims_plot(runs).figure.axes
    for name, figure, place in (("VR", "30 of 30", 1), ("FIT, thinking", "from 10.0 to 3.0 nats", 3)):
        index = [claim.name for claim in CLAIMS].index(name)
        assert figure in claims_table(runs).rows[index][2]
        assert figure in drawn[index].texts[0].get_text()
        assert drawn[index].containers[0].lines[0].get_xdata() == pytest.approx([place])


def test_a_claim_that_held_says_so_with_what_counts_against_it():
    def says_b(index, order):
        return 1 if order else -0.5

    runs = {"made": results_of("own", {"own": cells(8, 8, says_b, says_b)})}
    assert claims_table(runs).rows[2][2].endswith("; no flips; letter fallback)")
    assert "no flips, letter fallback" in [text.get_text() for text in claims_plot(runs).figure.axes[2].texts]


def test_a_folder_with_none_of_the_studys_beds_is_tabled_by_its_own_contrasts():
    tabled = table_lines({"made": results_of("distance", {})})
    assert tabled[0].report == "distance: S_3"
    assert not any(line.verdict == "missing" for line in tabled)


@pytest.fixture(scope="module", params=["first release", "today"])
def audit(request, tmp_path_factory):
    folder = as_first_released(REFERENCE, tmp_path_factory.mktemp("audit") / "run")
    if request.param == "today":
        (folder / "audit_cases.jsonl").write_bytes((REFERENCE / "audit_cases.jsonl").read_bytes())
    return folder


def test_show_gives_an_edit_in_context_and_the_whole_conversation(audit):
    printed = invoke("show", audit, "--case", "tool-04-account-balance").stdout
    assert re.search(r"balance of \[1250\] euros.*balance of \[840\] euros", printed)
    assert "Please look up the balance of the chess club account." in printed
    assert "characters …" not in printed


def test_show_picks_a_policy_that_keeps_something_stale(audit):
    rollback = next(
        row["case"] for row in lines(audit / "audit.jsonl") if row["policy"] == "keep-downstream" and not row["stale"]
    )
    shown = as_json("show", audit, "--case", rollback)
    assert (shown["policy"], any(stretch["stale"] for stretch in shown["stretches"])) == ("keep-all", True)
    assert "which keeps nothing stale" in invoke("show", audit, "--case", rollback, "--policy", "window:4").stdout


def test_each_diff_rebuilds_both_texts_and_cuts_no_word(audit):
    for case in [*Folder(audit)[CASES].values(), *Folder(ROOT / "tests" / "formats" / "1")[CASES].values()]:
        diff, row = case_diff(case), case.model_dump()
        for other, tokens in (
            ("added", row.get("cached_tokens", row["keep_all_tokens"])),
            ("removed", row["visible_tokens"]),
        ):
            parts = [part.text for part in diff if part.kind != other]
            assert "".join(parts) == "".join(tokens)
            assert not re.search(r"[^\W_]\0[^\W_]", "\0".join(parts)), row["case"]


def test_an_edit_inside_a_character_leaves_the_rest_unchanged():
    stored = lines(REFERENCE / "audit_cases.jsonl")[0]
    # The second token of either character is the same one, and the character is put there.
    sides = {"cached_tokens": ["A ", "", "潮", " tide"], "visible_tokens": ["A ", "", "湮", " tide"]}
    diff = case_diff(CaseRow.model_validate(stored | sides | {"unchanged": [(0, 0, 1), (2, 2, 2)]}))
    assert [part.text for part in diff] == ["A ", "潮", "湮", " tide"]
