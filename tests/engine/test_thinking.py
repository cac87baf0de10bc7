"""A thinking mode is found from the chat template alone."""

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Surroundings
from kvsplice.interventions.models.thinking import ThinkingMode
from kvsplice.interventions.queries import Closing, Generate
from kvsplice.interventions.states import State

from tests.engine.bench import PROBE, QUESTION, close, item_tokens
from tests.tiny import CHATML

EMPTY_BLOCK = CHATML + "{% if add_generation_prompt and not enable_thinking %}<think>\n\n</think>\n{% endif %}"
IN_THE_SYSTEM_PROMPT = (
    "{% if thinking and messages[0].role != 'system' %}<|im_start|>system\n"
    "Muse in <thought></thought>, then answer in <final></final>.<|im_end|>\n{% endif %}" + CHATML
)
OVERRIDDEN = EMPTY_BLOCK.replace("not enable_thinking", "not enable_thinking and '/think' not in messages[0].content")


@pytest.mark.parametrize(
    ("template", "mode"),
    [
        (CHATML, None),
        (CHATML + "{% if reasoning_effort %}Effort: high{% endif %}", None),
        (EMPTY_BLOCK, ThinkingMode("<think>", "</think>", "\n", "\n")),
        (IN_THE_SYSTEM_PROMPT, ThinkingMode("<thought>", "</thought>", "", "<final>")),
    ],
)
def test_the_switch_tags_and_answer_opening_come_from_the_template(bench, template, mode):
    assert bench(template=template).chat.thinking_mode == mode


def test_a_switch_in_the_system_prompt_precedes_the_reply(bench):
    chat = bench(template=IN_THE_SYSTEM_PROMPT).chat
    assert "Muse" in chat.decode(item_tokens(chat, thinking=True).role_opening("original"))
    assert "Muse" not in chat.decode(chat.opening(QUESTION))
    assert chat.decode(item_tokens(chat, thinking=True).probe_turn(PROBE)).endswith("assistant\n<thought>")
    closing = chat.thinking_closing((1,))
    assert chat.decode(closing.forced) == "</thought><final>"
    assert closing.forced[0] in closing.only_after
    assert closing.natural == closing.forced[1:]


def test_a_tag_of_several_tokens_ends_a_trace_only_when_it_is_begun(bench):
    model = bench()
    opening, forced = model.chat.opening(QUESTION), (7, 8, 9)
    past = model.oracle.prefill(opening)
    free = model.oracle.greedy(past, 6)
    assert len(set(free)) == 6
    natural = (free[3], 5)
    begun, unbegun = model.engine().run(
        [Generate(State(opening), 6, (), Closing(natural, forced, model.candidates, (lead,))) for lead in free[2::-2]]
    )
    assert (begun.ids, begun.truncated, unbegun.ids, unbegun.truncated) == (free[:3], False, free, True)
    assert begun.log_probs == close(model.expected(model.oracle.extend(past, free[:3] + natural)))
    assert unbegun.log_probs == close(model.expected(model.oracle.extend(past, free + forced)))


@pytest.mark.parametrize(
    ("template", "system", "thinking", "lost"),
    [(IN_THE_SYSTEM_PROMPT, "Be brief.", True, "on"), (OVERRIDDEN, "Be brief. /think", False, "off")],
)
def test_a_system_prompt_that_defeats_the_switch_is_refused(bench, template, system, thinking, lost):
    chat = bench(template=template).chat
    assert "Be brief." in chat.decode(item_tokens(chat, around=Surroundings("Be brief.")).role_opening("original"))
    with pytest.raises(KvspliceError, match=f"no longer switches thinking {lost}"):
        item_tokens(chat, thinking=thinking, around=Surroundings(system)).probe_turn(PROBE)
