"""Whether a text mentions an answer, which must stand whole in it."""

from __future__ import annotations

import re
import unicodedata

from kvsplice.beds.core.classify import undressed

_DASHES = str.maketrans("−–‐", "---")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[-+]?[$€£¥]?\d+(\.\d+)?")
# What makes a number part of another: a sign, a decimal point, a fraction, a time, a range or a date.
_NUMBER_BEFORE = re.compile(r"(?:(?<!\w)[-.][$€£¥]?|\d[-.,:/⁄])\Z")
_NUMBER_AFTER = re.compile(r"[-.,:/⁄]\d")
# In these scripts a word's neighbours, or its endings, stand right against it.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# As an English word, "A" or "I" leads on to another word. As a label, it ends a phrase or is said to be something.
_AS_A_LABEL = r"(?<![\w'’]){}(?![\w'’+#]|-\w)(?! +(?!is\b|was\b|and\b|or\b|because\b)\w)"


def mentions(text: str, expected: str) -> bool:
    """Case, quotes, Markdown and thousands separators do not count."""
    wanted, folded = _fold(expected), _fold(text)
    if wanted in ("a", "i"):
        return folded == wanted or bool(re.search(_AS_A_LABEL.format(wanted.upper()), text.replace("_", " ")))
    return any(_stands_alone(folded, *match.span()) for match in re.finditer(_pattern(wanted), folded))


def _fold(text: str) -> str:
    return _THOUSANDS.sub("", undressed(text.translate(_DASHES)))


def _pattern(wanted: str) -> str:
    """A number may gain trailing zeros, as a price does. It may not lose them: version 3.10 is not 3.1."""
    if not _NUMBER.fullmatch(wanted):
        return re.escape(wanted)
    wanted = wanted.removesuffix(".0")
    return re.escape(wanted) + ("0*" if "." in wanted else r"(?:\.0{1,2}(?!\d))?")


def _stands_alone(text: str, start: int, end: int) -> bool:
    if start == end:
        return False
    before, first, last, after = text[max(0, start - 3) : start], text[start], text[end - 1], text[end : end + 2]
    if _joins(before[-1:], first) or _joins(last, after[:1]):
        return False
    if (first.isdigit() and _NUMBER_BEFORE.search(before)) or (last.isdigit() and _NUMBER_AFTER.match(after)):
        return False
    if first == "-" and before[-1:].isalnum() and not _is_unspaced(before[-1]):
        return False
    return not (last.isalpha() and after.startswith(("+", "#")))


def _joins(left: str, right: str) -> bool:
    """Whether two characters side by side belong to one word."""
    return all(
        character and unicodedata.category(character)[0] in "LMN" and not _is_unspaced(character)
        for character in (left, right)
    )


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)
