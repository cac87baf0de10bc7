"""Text as it is compared and templated."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_DECORATION = re.compile(r"[\"'`‘’‚“”„«»「」『』*_~]|^\s*(?:[>#]+|[-•]\s)", re.MULTILINE)


def normalise(text: str) -> str:
    """Without case, quotes, Markdown, extra spaces or final punctuation."""
    plain = _DECORATION.sub("", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(plain.split()).rstrip(" .?!,;:。؟")


def find_phrase(phrase: str, text: str) -> int | None:
    """Where `phrase` first stands in `text` without cutting into a Latin word or a number."""
    if not phrase or phrase not in text:
        return None
    start = r"(?<![a-z0-9])(?<!\d[.,:](?=\d))" if re.match("[a-z0-9]", phrase) else ""
    end = r"(?![a-z0-9])(?!(?<=\d)[.,:]\d)" if re.match("[a-z0-9]", phrase[-1]) else ""
    match = re.search(start + re.escape(phrase) + end, text)
    return match.start() if match else None


def fill(template: str, values: Mapping[str, str]) -> str:
    """One pass, so that braces in the values stay text."""
    return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)
