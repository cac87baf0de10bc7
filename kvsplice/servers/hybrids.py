"""Whether a served model may be a hybrid, which has a recurrent state beside its K/V.

Abandoned streams and repeated prompts have brought down servers with such models.
"""

from __future__ import annotations

import re

_HYBRID = re.compile(
    r"qwen-?3(?:[._][5-9]|5|.*next)|lfm|granite-?4|nemotron|[bjmz]amba|hymba|falcon-?h|rwkv|plamo|minimax"
    r"|linear|hybrid|recurrent|flash-reasoning"
)
_ATTENTION_ONLY = re.compile(
    r"smollm[23]|llama-?[234]|qwen-?2|qwen-?3[-:]\d|mi[sx]tral|gemma-?[23]|olmo-?2|granite-?3|phi-?[34]|gpt-oss"
    r"|deepseek-(?:v[23]|r1)"
)


def may_be_hybrid(model: str, *, rewinds: bool) -> bool:
    """By its name, or else by whether its server `rewinds` to any token, as a recurrent state cannot."""
    name = model.lower()
    return bool(_HYBRID.search(name)) or not (rewinds or _ATTENTION_ONLY.search(name))
