"""Which of a server's models to suggest, when the one that was asked for is not to be had."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from kvsplice.interventions.backends.ndif.status import Replica
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.admission import admit
from transformers import AutoConfig

# The status page has no chat templates, so names have to tell.
_CHAT_NAME = re.compile(r"instruct|chat|-it\b|gpt-oss|(qwen3|smollm3)(?!.*base)", re.IGNORECASE)
_ALWAYS_THINKS = re.compile(r"-r1\b|qwq|think|reasoning", re.IGNORECASE)


def chat_models(replicas: Iterable[Replica]) -> list[str]:
    """The names of those that beds could run on."""
    named = {
        replica.repo_id: replica.config
        for replica in replicas
        if _CHAT_NAME.search(replica.repo_id)
        and not _ALWAYS_THINKS.search(replica.repo_id)
        and not replica.splits_heads
        and replica.application_state != "UNHEALTHY"
    }
    return sorted(name for name, config in named.items() if not config or _is_admitted(config, name))


def _is_admitted(config: str, name: str) -> bool:
    try:
        admit(AutoConfig.for_model(**json.loads(config)), name)
    except (KvspliceError, ValueError, TypeError):
        return False
    return True
