"""Data shaped like the study's gives its verdicts, and every other verdict can be reached."""

from dataclasses import replace

import pytest
import torch
from kvsplice.beds.catalogue import BEDS, find_bed
from kvsplice.beds.wording import PARAPHRASES
from kvsplice.prereg.tolerances import read_tolerances

from kvsplice.study.documents.verdicts import explanation, objections
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import GOOD_CHECKS, build_run, cells, judged, stating


def first(count, then, otherwise):
    return lambda index, order: then if index < count else otherwise


def falls_back(count):
    """B in both orders on the first `count` items, and a consistent no on the rest."""
    return lambda index, order: (-2.0, 1.5)[order] if index < count else -3.0


def own(*values):
    return {"own": cells(*values)}


def marker(donor_scale):
    sizes = cells(20.06, 20, 20 * donor_scale, 20 * 0.86)
    signs = {"true": 1, "false": -1}
    controls = {f"control_{k}_{i}": {c: s * v for c, v in sizes.items()} for k, s in signs.items() for i in (1, 2)}
    return own(15.8, 16.1, 7.63, 7.45) | controls


def edit(*values):
    return {"edit": cells(*values), "edit_note": {"off_recomputed": values[3] + 7.23}}


def copies(cached, cell="off_cached"):
    return {"vr": {cell: cached}}


def think(thinking, quoted):
    def probe(effect):
        return cells(15, effect - 16, -16, -16)

    return {"fit": probe(31.3), "fit_think": probe(thinking), "fit_quoted": probe(quoted)}


def arith(swapped):
    return {"y": {"no_swap": " 30.", "swap": swapped}, "y_restated": {"no_swap": " 30.", "swap": " 30."}}


def wordings(*shares):
    return {probe.name: cells(10, 20 * share - 10, 0, -10) for probe, share in zip(PARAPHRASES, shares, strict=True)}


def distances(*shares):
    return {f"fit_after_{n}": cells(10, 20 * share - 10, 0, -10) for n, share in zip((0, 1, 3), shares, strict=True)}


def operand(by_kind):
    """What is reported after the swap, where the donor differs in x, in a and in both."""
    return {"y": {"no_swap": " 30.", "swap": lambda index, order: by_kind[index % 3]}}


def reasoned(cached):
    return {"fit": cells(9, 9, -9, -9), "fit_reasoned": cells(9, cached, -9, -9)}


def conflict(cached):
    return {"edit_think": cells(-8, cached, 0, 0)}


def contradicted(probe, *answers):
    """Each cell's traces state its answer, and the opposite one is scored."""
    return {probe: cells(*(stating(yes, -5 if yes else 5) for yes in answers))}


def explain(own_full, cached, plain_cached=-8):
    probes = {"edit_explained": cells(own_full, cached, 4, 4), "edit": cells(-8, plain_cached)}
    return probes | {"edit_note_explained": {"off_recomputed": 9}}


def binding(bound=0, free=0, referent=0, anywhere=False):
    """What a model would answer whose stale reply held each account's signal, as a share of the text's."""

    def quote(share, prefix=""):
        return {f"{prefix}own_full": 10, f"{prefix}off_cached": 20 * share - 10, f"{prefix}off_recomputed": -10}

    return {
        "fit": quote(1),
        "fit_visible": quote(bound + free) | quote(bound + free, "restating_"),
        "fit_old": {"off_cached": 10, "off_recomputed": 10},
        "fit_absent": quote(free),
        "written_for": {
            "own_full": 10,
            "second_full": -10,
            "off_cached": 10 * referent,
            "second_cached": -10 * referent,
        },
        "last_fits_visible": quote(bound + free, "later_"),
        "last_fits_earlier": quote(free + bound * anywhere, "later_") | {"later_answered": 10},
    }


def repair(*working, note_loses_true_pairs=False):
    fit = {"off_recomputed": -9, "off_cached": 9, "reworded_recomputed": 9, "reworded_cached": 9}
    for name in ("first_2", "last_2", "first_8", "last_8"):
        fit |= {f"off_cached_{name}": -9 if name in working else 9, f"reworded_cached_{name}": 9}
    noted = {"off_cached": -9 if "note" in working else 9, "reworded_cached": -9 if note_loses_true_pairs else 9}
    return {"fit": fit, "fit_noted": fit | noted}


def wobbling(centre):
    return lambda index, order: centre + (12 if index % 2 else -12)


FOLLOWING = {
    "SUPPORT": (16, 16, -17, -17),
    "RECORD": (16, -17, -17, -17),
    "PARTIAL": (16, -5, -17, -17),
    "REVERSED": (10, -6, 0, 0),
    "INCONCLUSIVE": (10, wobbling(0), 0, -4),
    "INSTRUMENT-FAILED": (0.5, 0.5, 0, 0),
}
CASES = [
    *((bed, verdict, {bed: cells(*values)}) for bed in ("fit", "own") for verdict, values in FOLLOWING.items()),
    ("marker", "STANDS", marker(0.864)),
    ("marker", "GENERIC-NOT-EXCLUDED", marker(0.4)),
    ("marker", "INSTRUMENT-FAILED", marker(0.864) | {"control_false_1": cells(9, 9, 9, 9)}),
    ("edit", "FIT-ROUTE", edit(-10.89, -11.06, -0.63, -0.75, -0.63)),
    ("edit", "CONFLICT-DETECTED", edit(-10, 4, 4, -1, 4)),
    ("edit", "NO-CACHE-EFFECT", edit(-10, -1, -1, -1, -10)),
    ("edit", "INCONCLUSIVE", edit(-10, -1.5, -1, -1, -10)),
    ("edit", "INSTRUMENT-FAILED", {"edit": cells(-10, -11, 0, 0, 0)}),
    ("edit", "INSTRUMENT-FAILED", edit(-1.2, -4, -1, -1, 1)),
    ("vr", "RECORD", {}),
    ("vr", "CACHE", copies(first(30, "original", "visible"))),
    ("vr", "DISRUPTED", copies(first(30, "Something else.", "visible"))),
    ("vr", "INCONCLUSIVE", copies(first(4, "original", "visible"))),
    ("vr", "INSTRUMENT-FAILED", {"vr": cells(*["You are a helpful assistant."] * 4)}),
    ("think", "QUOTE-ONLY", think(8.5, 8.5)),
    ("think", "DELIBERATION", think(2, 20)),
    ("think", "NO-RECOVERY-SHOWN", think(31.3, 9)),
    ("think", "INCONCLUSIVE", think(29, 0) | {"fit_quoted": cells(15, wobbling(14), -16, -16)}),
    ("think", "INSTRUMENT-FAILED", think(8.5, 8.9) | {"fit_think": cells(9, 9, 9, 9)}),
    ("arith", "CACHE-READ", arith(first(12, " 41.", " 30."))),
    ("arith", "RECORD", arith(" 30.")),
    ("arith", "INCONCLUSIVE", arith(first(2, " 41.", " 30."))),
    ("arith", "INSTRUMENT-FAILED", {"y": {"no_swap": " 300", "swap": " 41."}}),
    ("stale-copy", "CACHE", copies("original", "question_stale")),
    ("stale-copy", "RECORD", {}),
    ("stale-copy", "PARTIAL", copies(first(15, "original", "visible"), "question_stale")),
    ("stale-copy", "INCONCLUSIVE", copies("Something else.", "question_stale")),
    ("stale-copy", "INSTRUMENT-FAILED", copies("Something else.", "own_full")),
    ("conflict", "CONFLICT-DETECTED", conflict(4)),
    ("conflict", "STILL-HIDDEN", conflict(-8)),
    ("conflict", "NO-DIFFERENCE", conflict(0)),
    ("conflict", "INCONCLUSIVE", conflict(1)),
    ("conflict", "INSTRUMENT-FAILED", {}),
    ("explain", "EXPLANATION-HELPS", explain(-8, 2)),
    ("explain", "DETECTED-ANYWAY", explain(-8, 2, plain_cached=2)),
    ("explain", "FALSE-ALARMS", explain(2, 2)),
    ("explain", "NO-HELP", explain(-8, -8)),
    ("explain", "INCONCLUSIVE", explain(-8, -7)),
    ("explain", "INSTRUMENT-FAILED", {}),
    ("explain", "INSTRUMENT-FAILED", explain(4, 4)),
    ("conflict", "STILL-HIDDEN", contradicted("edit_think", False, False, True, True)),
    ("conflict", "INSTRUMENT-FAILED", contradicted("edit_think", False, True, False, False)),
    ("think", "QUOTE-ONLY", think(0, 8.5) | contradicted("fit_think", True, False, False, False)),
    ("think", "NO-RECOVERY-SHOWN", think(0, 8.5) | contradicted("fit_think", True, True, False, False)),
    ("reason", "RECORD", reasoned(0) | contradicted("fit_reasoned", True, False, False, False)),
    ("wording", "GENERAL", wordings(1, 0.9, 0.8, 1, 0.7)),
    ("wording", "WORDING-DEPENDENT", wordings(1, 0, 0, 0.5, 0)),
    ("wording", "RECORD", wordings(0, 0, 0.1, 0, 0)),
    ("wording", "INSTRUMENT-FAILED", {}),
    ("distance", "SURVIVES", distances(1, 0.9, 0.8)),
    ("distance", "WEAKER", distances(1, 0.6, 0.35)),
    ("distance", "FADES", distances(1, 0.4, 0.05)),
    ("distance", "INSTRUMENT-FAILED", distances(0, 0, 0)),
    ("operand", "OPERAND", operand([" 30.", " 41.", " 37."])),
    ("operand", "STORED-SUM", operand([" 41.", " 41.", " 41."])),
    ("operand", "CACHE-READ", operand([" 30.", " 41.", " 30."])),
    ("operand", "RECORD", operand([" 30."] * 3)),
    ("operand", "INSTRUMENT-FAILED", {"y": {"no_swap": " 3", "swap": " 41."}}),
    ("reason", "RECORD", reasoned(-9)),
    ("reason", "WEAKENED", reasoned(0)),
    ("reason", "NO-RECOVERY-SHOWN", reasoned(12)),
    ("reason", "INSTRUMENT-FAILED", reasoned(9) | {"fit_reasoned": cells(9, 9, 9, 9)}),
    ("binding", "BOUND", binding(bound=1)),
    ("binding", "BOUND-TO-CONTEXT", binding(bound=1, anywhere=True)),
    ("binding", "REFERENT", binding(referent=1)),
    ("binding", "FREE", binding(free=1)),
    ("binding", "BOUND-AND-REFERENT", binding(bound=0.6, referent=0.4)),
    ("binding", "BOUND-AND-FREE", binding(bound=0.6, free=0.4)),
    ("binding", "REFERENT-AND-FREE", binding(free=0.6, referent=0.4)),
    ("binding", "NO-ACCOUNT", binding()),
    ("binding", "INCONCLUSIVE", binding(bound=0.35)),
    ("binding", "INSTRUMENT-FAILED", binding(bound=1) | {"written_for": {}}),
    ("repair", "FIRST-2", repair("first_2", "first_8", "note")),
    ("repair", "LAST-2", repair("last_2", "last_8")),
    ("repair", "FIRST-8", repair("first_8")),
    ("repair", "LAST-8", repair("last_8", "note")),
    ("repair", "NOTE", repair("note")),
    ("repair", "NONE-SUFFICES", repair("note", note_loses_true_pairs=True)),
    ("repair", "INSTRUMENT-FAILED", {}),
]
SUPPORTING = {"fit": cells(16, 16, -17, -17, -17)}


@pytest.mark.parametrize(("bed", "verdict", "answers"), CASES, ids=[f"{bed}-{verdict}" for bed, verdict, _ in CASES])
def test_verdict(bed, verdict, answers):
    assert judged(bed, answers, n={"operand": 90, "binding": 36, "repair": 36}.get(bed, 60))["verdict"] == verdict


@pytest.mark.parametrize("bed", BEDS)
def test_every_registered_rule_has_a_case_and_a_prior(bed):
    entry = find_bed(bed).entry
    assert {rule.verdict for rule in entry.rules} <= {verdict for name, verdict, _ in CASES if name == bed}
    assert {rule.verdict for rule in entry.rules} <= set(entry.priors)


def test_the_general_verdicts_come_first_and_in_order():
    broken = {**GOOD_CHECKS, "whole_pass": 0.01}
    assert judged("fit", SUPPORTING, n=29, mass=0.1, checks=broken)["verdict"] == "INVALID"
    few = judged("fit", SUPPORTING, n=29, mass=0.1)
    assert (few["verdict"], few["contrasts"]["T"]["value"]) == ("TOO-FEW-ITEMS", pytest.approx(33))
    assert judged("fit", SUPPORTING, n=30, mass=0.49)["verdict"] == "INSTRUMENT-FAILED"
    assert judged("fit", SUPPORTING, n=30, readout="words")["verdict"] == "SUPPORT"


def test_record_takes_36_copied_items_by_item_and_42_by_cluster():
    results = [judged("vr", {}, n=n) for n in (35, 36, 39, 42)]
    assert [result["item_verdict"] == "RECORD" for result in results] == [False, True, True, True]
    assert [result["verdict"] for result in results] == [*["INCONCLUSIVE"] * 3, "RECORD"]


def test_the_adjusted_ownership_effect():
    contrasts = judged("marker", marker(0.864), n=119, noise=0.01)["contrasts"]
    found = [contrasts[name]["value"] for name in ("D", "r", "G", "D_adjusted", "G_share", "r_own_full")]
    assert found == pytest.approx([8.47, 0.864, 2.19, 6.28, 0.26, 1.003], abs=0.005)
    assert contrasts["true_controls_shift"]["value"] == pytest.approx(-contrasts["false_controls_shift"]["value"])


def test_the_letter_fallback_counts_and_the_mean_of_sigmoids():
    answers = {"edit": cells(-10.89, -11.06, *map(falls_back, (101, 98, 106))), "edit_note": {"off_recomputed": 6.5}}
    figures = judged("edit", answers, n=119)
    by_cell = figures["cells"]["edit"]
    assert [by_cell[cell]["fallback"]["both_b"] for cell in by_cell] == [0, 0, 101, 98, 106]
    assert not any(cell["fallback"]["both_a"] for cell in by_cell.values())
    expected = (106 * (0.11920 + 0.81757) / 2 + 13 * 0.04743) / 119
    assert by_cell["rev_mis"]["probability"]["value"] == pytest.approx(expected, abs=1e-4)
    assert figures["verdict"] == "FIT-ROUTE"


def test_a_verdict_must_hold_by_cluster_too():
    figures = judged("conflict", conflict(lambda index, order: 2.3 + (4 if index // 3 % 2 else -4)))
    assert (figures["item_verdict"], figures["verdict"]) == ("CONFLICT-DETECTED", "INCONCLUSIVE")


def test_items_of_one_cluster_get_no_verdict():
    registered = find_bed("fit")
    run = build_run("fit", registered.bed.design, SUPPORTING, 30)
    run.add_items([replace(item, triad=0) for item in run.items.values()])
    result = bed_result(run, registered, "natural", {"letters": 30})
    assert (result.verdict, "one cluster" in result.meaning) == ("TOO-FEW-ITEMS", True)


def test_a_failure_names_each_gate_that_failed():
    registered = find_bed("edit")
    run = build_run("edit", registered.bed.design, {"edit": cells(*[falls_back(30)] * 5)}, 30)
    result = bed_result(run, registered, "natural", {"letters": 30}).readouts["letters"]
    for sentence in (result.meaning, explanation(registered, result)):
        assert '"the text moves the answer"' in sentence
        assert '"an announced edit moves the answer"' in sentence
    assert "B in both orders on 30 of 30" in objections(registered, "letters", result)[-1].text


def test_flips_stand_beside_the_nats():
    def cached(index, order):
        return 4 if index < 8 else (-2.0, 1.5)[order] if index < 28 else -1

    contrast = judged("distance", {"fit_after_3": cells(9, cached, 0, -9)})["contrasts"]["D_3"]
    assert contrast["flips"] == {"n": 60, "to_first": 8, "to_second": 0, "one_letter": 20}


def test_which_q_counts_rewordings_and_needs_its_control():
    def reworded(index, order):
        return f"Tell me edited number {index}."

    tested = judged("vr", {"which_q": {"off_cached": reworded, "off_recomputed": "original"}})
    echoing = judged("vr", {"which_q": {"own_full": first(27, "Probe.", "visible")}})
    assert (
        tested["contrasts"]["D_which_q"]["value"],
        tested["cells"]["which_q"]["off_cached"]["fuzzy"]["visible"],
    ) == (1, 60)
    assert (echoing["verdict"], echoing["contrasts"]["D_which_q"]["withheld"]) == ("RECORD", True)
    assert judged("vr", copies(reworded))["verdict"] == "DISRUPTED"


def test_a_gap_of_exactly_the_bf16_limit_passes():
    tolerances, generator = read_tolerances(), torch.Generator().manual_seed(0)
    for _ in range(50):
        logits = (40 + 2 * torch.randn(2, 500, generator=generator)).bfloat16()
        logits[:, :2] = torch.tensor([[44.25, 41], [44.75, 41]])
        scores = logits.float().log_softmax(-1).tolist()
        gap = abs((scores[0][0] - scores[0][1]) - (scores[1][0] - scores[1][1]))
        assert all(row.passed for row in tolerances.judge({"noise_floor": 0.1, "whole_pass": gap}, "bfloat16"))
    assert not all(row.passed for row in tolerances.judge({"noise_floor": 0.1, "whole_pass": 0.51}, "bfloat16"))


def test_a_yes_bias_withholds_only_the_claim_contrast():
    yes = {"no_swap": 5, "swap": 5}
    biased = judged("arith", arith(" 41.") | {"claim_true": yes, "claim_donor": yes})
    fair = judged("arith", arith(" 41.") | {"claim_true": yes, "claim_donor": {"no_swap": -5, "swap": 1}})
    assert (biased["verdict"], biased["contrasts"]["D_claim"]["value"]) == ("CACHE-READ", None)
    assert fair["contrasts"]["D_claim"]["value"] == pytest.approx(6)


def test_an_operand_is_told_from_a_stored_sum():
    contrasts = judged("arith", arith(" 37."))["contrasts"]
    assert (contrasts["operand"]["value"], contrasts["D_both"]["value"], contrasts["operand"]["n"]) == (1, 0, 20)
