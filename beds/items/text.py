"""Users' text: read from a file, compared and templated."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from kvsplice.interventions.errors import KvspliceError

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_DECORATION = re.compile(r"[\"'`‘’‚“”„«»「」『』*_~]|^\s*(?:[>#]+|[-•]\s)", re.MULTILINE)


def read_text(path: Path, max_bytes: int, encoding: str = "utf-8") -> str:
    """The file's text, without a byte-order mark. The encoding is never guessed."""
    try:
        if path.stat().st_size > max_bytes:
            raise KvspliceError(f"{path} is larger than the limit of {max_bytes // 10**6} MB.")
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise KvspliceError(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise KvspliceError(f"Unknown text encoding {encoding!r}: use a name such as cp1252 or utf-16.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise KvspliceError(
            f'{path} is not {encoding.upper()} text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8"), '
            "or name its encoding with --encoding, such as cp1252 or utf-16."
        )
    return text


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
