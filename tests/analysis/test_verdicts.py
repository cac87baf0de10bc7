"""Data shaped like the study's gives its verdicts, and every other verdict can be reached."""

import pytest
from kvsplice.beds.catalogue import BEDS, find_bed
from kvsplice.beds.core.reasoning import concludes_that_it_fits
from kvsplice.beds.wording import PARAPHRASES

from tests.analysis.synthetic import GOOD_CHECKS, cells, judged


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


def account(visible, unrelated, repeat, improbable):
    def says(yes):
        return 8 if yes else -8

    fit = {"off_repeat": says(repeat), "improbable_cached": says(improbable), "improbable_recomputed": -9}
    return {
        "fit": cells(10, 10, -10, -10) | fit,
        "fit_visible": cells(10, says(visible), 0, -10),
        "fit_unrelated": cells(0, says(unrelated), 0, -11),
        "surprisal": {"off_cached": 4, "off_recomputed": 40, "off_repeat": 3, "improbable_cached": 60},
    }


def accounts(quoted, primed, improbable, vector, *, random=0, improbable_own=10, primed_fresh=-10):
    """Each argument is that test's share of an effect of 20 nats."""

    def at(share):
        return -10 + 20 * share

    fit = {"off_primed": at(primed), "primed_fresh": primed_fresh, "improbable_own": improbable_own}
    fit |= {"improbable_cached": -10 + improbable * (improbable_own + 10), "improbable_recomputed": -10}
    fit |= {"vector_added": at(vector), "vector_removed": at(1 - vector), "random_added": at(random)}
    return {
        "fit": cells(10, 10, -10, -10) | fit | {"random_removed": 10},
        "fit_visible": cells(10, at(quoted), 0, -10),
        "surprisal": {"off_cached": 4, "off_donor": 44, "off_primed": 12, "improbable_cached": 60},
    }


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
    return {"edit_think": cells(-8, cached, 0, 0), "edit_note_think": {"off_recomputed": 6}}


def explain(own_full, cached, plain_cached=-8):
    probes = {"edit_explained": cells(own_full, cached, 0, 0), "edit": cells(-8, plain_cached)}
    return probes | {"edit_note_explained": {"off_recomputed": 6}}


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
    ("mechanism", "STORED-RELATION", account(True, True, False, True)),
    ("mechanism", "CACHED-REFERENT", account(False, False, False, True)),
    ("mechanism", "ABSENT-SURPRISE", account(True, True, True, False)),
    ("mechanism", "INCONCLUSIVE", account(True, False, False, True)),
    ("mechanism", "INSTRUMENT-FAILED", account(True, True, False, True) | {"surprisal": {}}),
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
    ("accounts", "STORED-RELATION", accounts(1, 0, 1, 0.9)),
    ("accounts", "CACHED-REFERENT", accounts(0, 0, 1, 0.1)),
    ("accounts", "ABSENT-SURPRISE", accounts(1, 1, 0, 0.9)),
    ("accounts", "RELATION-AND-REFERENT", accounts(0.42, 0, 0.95, 0.43)),
    ("accounts", "PARTLY-SURPRISE", accounts(1, 0.5, 0.5, 0.9)),
    ("accounts", "INCONCLUSIVE", accounts(1, 0, 0, 0)),
    ("accounts", "INSTRUMENT-FAILED", accounts(1, 0, 1, 0.9, random=0.8, primed_fresh=9)),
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
]
SUPPORTING = {"fit": cells(16, 16, -17, -17, -17)}


@pytest.mark.parametrize(("bed", "verdict", "answers"), CASES, ids=[f"{bed}-{verdict}" for bed, verdict, _ in CASES])
def test_verdict(bed, verdict, answers):
    assert judged(bed, answers, n=90 if bed == "operand" else 60)["verdict"] == verdict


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


def test_record_takes_36_copied_items():
    assert [judged("vr", {}, n=n)["verdict"] for n in (35, 36)] == ["INCONCLUSIVE", "RECORD"]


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


def test_a_verdict_that_triad_intervals_would_change_is_flagged():
    figures = judged("conflict", conflict(lambda index, order: 2.3 + (4 if index // 3 % 2 else -4)))
    assert (figures["verdict"], figures["triad_verdict"]) == ("CONFLICT-DETECTED", "INCONCLUSIVE")


def test_a_yes_bias_withholds_only_the_claim_contrast():
    yes = {"no_swap": 5, "swap": 5}
    biased = judged("arith", arith(" 41.") | {"claim_true": yes, "claim_donor": yes})
    fair = judged("arith", arith(" 41.") | {"claim_true": yes, "claim_donor": {"no_swap": -5, "swap": 1}})
    assert (biased["verdict"], biased["contrasts"]["D_claim"]["value"]) == ("CACHE-READ", None)
    assert fair["contrasts"]["D_claim"]["value"] == pytest.approx(6)


def test_an_operand_is_told_from_a_stored_sum():
    contrasts = judged("arith", arith(" 37."))["contrasts"]
    assert (contrasts["operand"]["value"], contrasts["D_both"]["value"], contrasts["operand"]["n"]) == (1, 0, 20)


def test_each_accounts_prediction_stands_beside_the_result():
    predictions = judged("mechanism", account(True, True, False, True))["predictions"]
    expected = {"STORED-RELATION": "no", "CACHED-REFERENT": "no", "ABSENT-SURPRISE": "yes", "result": "no"}
    assert predictions["S_repeat"] == expected


def test_a_test_whose_control_fails_does_not_count():
    # Against its own failed control, the improbable reply would speak for absent surprise.
    figures = judged("accounts", accounts(1, 0, 0, 0.9, improbable_own=-4))
    assert (figures["verdict"], figures["contrasts"]["S_improbable"]["value"]) == ("STORED-RELATION", None)
    assert figures["predictions"]["S_improbable"]["result"] == "control failed"
    assert figures["meaning"].endswith("S_quoted 1.00, S_primed 0.00, S_vector 0.90.")


@pytest.mark.parametrize(
    ("trace", "fits"),
    [
        ("The question asks for a river. The reply names one, so it answers the question.", True),
        ("The reply answers a question on rivers. It does not directly address this one.", False),
        ("It doesn't answer at first, but then does answer it.", True),
        ("The reply is unrelated.", False),
        ("So the answer is: B) no", False),
        ("The question asks for a river.", None),
    ],
)
def test_a_traces_conclusion_is_its_last_stance(trace, fits):
    assert concludes_that_it_fits(trace) is fits
