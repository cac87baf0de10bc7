"""Chat templates with the habits that matter to an audit, and tiny models under them."""

import shutil

from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from tokenizers import Tokenizer
from transformers import LlamaConfig

from tests import real_templates
from tests.tiny import save_real_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# Shows tools and calls, allows one call a turn, and keeps reasoning only after the last real question.
AGENT = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% set asked = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}{% set asked.at = loop.index %}"
    "{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% elif loop.index < asked.at %}{{ m.content.split('</think>')[-1] }}"
    "{% else %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% endif %}"
    "{% for call in m.tool_calls or [] %}{% if not loop.first %}{{ raise_exception('One call at a time.') }}"
    "{% endif %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
) + _PROMPT
ALWAYS_THINKING = AGENT + "{% if add_generation_prompt %}<think>\n{% endif %}"
SWITCHED = AGENT + "{% if add_generation_prompt and not enable_thinking %}<think></think>{% endif %}"
# Has no system turn: the system text opens the first user turn.
MERGED_SYSTEM = (
    "{% set lead = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{{ lead if loop.first }}{{ m.content }}<|im_end|>\n{% endfor %}"
) + _PROMPT

# Mistral's older habits: strict turns and call ids, and tools and system text that move to the last question.
_STRICT = (
    "{{ bos_token }}{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}{% if (m.role == 'user') != loop.index is odd %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}"
    "{% for m in turns %}{% if m.role == 'user' %}"
    "{% if tools and m == turns | selectattr('role', 'eq', 'user') | list | last %}"
    "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "[INST]{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}{{ raise_exception('Bad id.') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ raise_exception('An empty reply.') if not (m.content or m.tool_calls) }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ raise_exception('Bad id.') if call.id | length != 9 }}WRITTEN{% endfor %}"
    "{{ eos_token }}{% endif %}{% endfor %}"
)
STRICT = {
    "id before arguments": _STRICT.replace(
        "WRITTEN",
        "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments|tojson }}",
    ),
    "id after arguments": _STRICT.replace(
        "WRITTEN",
        "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ dict(call.function, id=call.id) | tojson }}"
        "{{ ']' if loop.last }}",
    ),
}


def chat_of(folder):
    return Chat(open_checkpoint(str(folder)))


def real_chat(name, folder, template=None):
    """With the tokens of one of `real_templates`, and under it by default. It has no weights."""
    folder.mkdir(exist_ok=True)
    LlamaConfig(**save_real_tokenizer(name, folder), max_position_embeddings=16384).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template or real_templates.template(name))
    return chat_of(folder)


def with_tags_as_tokens(model, folder):
    """A copy whose tokenizer has a token for each tag. Its weights lack them, so it only tokenises."""
    shutil.copytree(model, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
