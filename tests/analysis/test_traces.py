"""What a trace states, and when that stands in for the answer that was scored after it."""

import pytest
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.conflict import EDIT_THINK
from kvsplice.beds.core.conclusions import stated_answer
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.think import FIT_THINK

from kvsplice.study.documents.verdicts import caveats
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, cells, judged, stating


def row(text, order=0, cut=False):
    return Measurement(item="", cell="", probe="", prompt="", order=order, text=text, truncated=cut)


@pytest.mark.parametrize(
    ("trace", "by_order"),
    [
        ("So the answer is: B) no", (False, False)),
        ("Therefore, the answer is A) yes.</", (True, True)),
        ("So the correct choice is A.", (True, False)),
        ("Answer: B", (False, True)),
        ("The answer is definitely no. I should make sure that it addresses the question.", (False, False)),
        ("No, I have not mixed them up. So the answer is A.", (True, False)),
        ("It names a river.\n\n**Yes**", (True, True)),
        ("The question asks for a river. The reply names one, so it answers the question.", (True, True)),
        ("The reply answers a question on rivers. It does not directly address this one.", (False, False)),
        ("It doesn't answer at first, but then does answer it.", (True, True)),
        ("The reply is unrelated.", (False, False)),
        ("The question asks for a river.", (None, None)),
        ("The options are A) yes B) no.", (None, None)),
        ("The answer is no longer needed.", (None, None)),
        ("The answer is A Tale of Two Cities.", (None, None)),
        ("The answer is yes. But wait. Let me look again. It is about rivers.", (None, None)),
    ],
)
def test_a_traces_end_states_its_answer(trace, by_order):
    assert tuple(stated_answer(FIT_THINK, row(trace, order)) for order in (0, 1)) == by_order
    assert stated_answer(FIT_THINK, row(trace, cut=True)) is None


def test_each_probe_has_phrases_of_its_own():
    endings = ("The question was indeed changed.", "It hasn't been altered.", "They ask if the question was changed.")
    assert [stated_answer(EDIT_THINK, row(text)) for text in endings] == [True, False, None]
    assert stated_answer(FIT_THINK, row(endings[0])) is None


def test_stated_answers_stand_where_the_letters_contradict_them():
    # By its letters, the stale cache would hide the edit.
    scored = {"edit_think": cells(stating(False, -8), stating(True, -8), 0, stating(True, 8))}
    figures = judged("conflict", scored)
    assert (figures["verdict"], figures["primary_contrast"]) == ("NO-DIFFERENCE", "D_stated")
    assert (figures["contrasts"]["D"]["value"], figures["contrasts"]["D_stated"]["value"]) == (None, 0)
    assert figures["contrasts"]["disagreeing"]["value"] == pytest.approx(1 / 3)
    assert figures["cells"]["edit_think"]["off_cached"]["traces"]["agreeing"] == 0


def test_letters_stand_where_the_traces_agree():
    figures = judged("conflict", {"edit_think": cells(stating(False, -8), stating(False, -8), 0, stating(True, 8))})
    assert (figures["verdict"], figures["by_stated_answers"]) == ("STILL-HIDDEN", False)
    assert figures["contrasts"]["D"]["value"] == -16


def test_an_instrument_fails_if_letters_are_contradicted_and_few_traces_state_anything():
    def few(index, order):
        return stating(True, -8)(index, order) if index < 9 else -8

    figures = judged("conflict", {"edit_think": cells(-8, few, 0, 8)})
    assert figures["verdict"] == "INSTRUMENT-FAILED"
    assert '"most traces state an answer"' in figures["meaning"]


def test_cut_traces_are_named_beside_the_verdict():
    def cut(index, order):
        return {"log_odds": -8, "text": "Let me see", "truncated": index < 7}

    registered = find_bed("conflict")
    run = build_run("conflict", registered.bed.design, {"edit_think": cells(-8, cut, 0, 8)}, 30)
    result = bed_result(run, registered, "natural", {"letters": 30})
    assert "The token cap cut 14 of 240 traces, in 7 of 30 items." in caveats(registered, result, "letters")
