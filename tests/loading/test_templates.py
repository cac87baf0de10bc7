"""Templates that put a header before an answer, or trim a reply."""

import json
import shutil

import pytest
from kvsplice.interventions.models.chat import LAYOUTS, Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.models.renderer import assistant, user
from transformers import AutoTokenizer

from tests import real_templates
from tests.tiny import CHATML

# The generation prompt stops short of the channel, and the last reply ends unlike the earlier ones.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
HEADER = "<|start|>assistant<|channel|>final<|message|>"
CONVERSATION = [user("Which is it?"), assistant("The first."), user("Is it?")]


@pytest.fixture(scope="module", params=["own", "gptoss"])
def channelled(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("plain"), tmp_path_factory.mktemp("channels") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<|{name}|>" for name in ("start", "channel", "message", "end", "return")], True)
    tokenizer.chat_template = CHANNELS if request.param == "own" else real_templates.template("gptoss")
    tokenizer.save_pretrained(folder)
    return open_checkpoint(str(folder))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_answer_is_read_where_the_template_would_show_it(channelled, layout):
    chat = Chat(channelled, layout)
    chat.require_template()
    question, reply, probe = (message["content"] for message in CONVERSATION)
    ours = chat.opening(question) + chat.encode_reply(reply) + chat.probe_turn(probe) + (chat.answer_token("A"),)
    finished = chat.encode(chat.render([*CONVERSATION, assistant("A")], prompt=False))
    assert ours == finished[:-1]


def test_every_generation_starts_after_the_header_and_stops_at_either_ending(channelled):
    chat = Chat(channelled)
    for ids in (chat.generation_prompt("Why?"), chat.encode(chat.render(CONVERSATION))):
        assert chat.decode(ids).endswith("?<|end|>" + HEADER)
    assert set(chat.pieces(chat.stops)) == {"<|im_end|>", "<|end|>", "<|return|>"}


@pytest.mark.parametrize("shown", ["m['content']", "m['content'] | trim", "m['content'].lstrip('\\n')"])
def test_a_reply_keeps_the_white_space_that_the_template_keeps(tiny, shown):
    chat = Chat(open_checkpoint(str(tiny("plain", template=CHATML.replace("m['content']", shown)))))
    for reply in (" x ", "\n Six boxes \n", "a  b", "\t"):
        messages = [user("Why?"), assistant(reply), user("Is it?")]
        expected = chat.checkpoint.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ours = chat.opening("Why?") + chat.encode_reply(reply) + chat.probe_turn("Is it?")
        assert chat.decode(ours) == expected


def test_a_template_that_is_only_in_chat_template_json_is_found(tiny, tmp_path):
    folder = shutil.copytree(tiny("plain"), tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert Chat(open_checkpoint(str(folder))).template == template
