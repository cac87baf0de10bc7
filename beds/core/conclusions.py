"""The answer that a reasoning trace itself states, which need not be the one that is scored after it."""

from __future__ import annotations

import re

from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import ANSWER_TOKENS, Choice

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])[\"'”*]*\s+|\n+")
# A trace often adds one remark after its answer.
_LAST_SENTENCES = 2
# "I should make sure that it answers the question" decides nothing.
_INTENTION = re.compile(r"\b(?:make sure|ensure|needs? to|should)\b.*")
_ANSWER_IS = r"(?i:\b(?:answer|choice|option|response)(?::|\b[^.?]*?\b(?:is|be|remains)\b:?)(?: \w+ly)?)\W+"
_NO_MORE = r"(?=\s*(?:[^\w\s]|\n|$|(?:because|since|as)\b))"
_LETTER = re.compile(rf"\b([AB])\)|{_ANSWER_IS}([AB])\b{_NO_MORE}|\b([AB]) is correct")
# A trace may quote the choice that it was given.
_BOTH_OPTIONS = re.compile(r"\bA\) [\w ]{1,20}?,?\s(?:or )?B\) \w+|\bA or B\b|\byes(?: or |/)no\b", re.IGNORECASE)


def stated_answer(probe: Choice, row: Measurement) -> bool | None:
    """Whether the trace ends on the first option. None if it is cut, or its end states neither.

    An option's own word counts first, since models write "B) no" where B stands for yes. Then a letter alone counts,
    then a phrase that the probe's `conclusions` recognise, and last the word as a sentence of its own.
    """
    if row.truncated:
        return None
    sentences = [sentence for sentence in _SENTENCE_BREAK.split(row.text or "") if re.search(r"\w", sentence)]
    ending = _BOTH_OPTIONS.sub("", "\n".join(sentences[-_LAST_SENTENCES:]))
    options = [name.casefold() for name in (probe.options if probe.readout == "letters" else ANSWER_TOKENS["words"])]
    word = f"(?i:({'|'.join(map(re.escape, options))}))\\b"
    if words := re.findall(rf"\b[AB]\)\W*{word}|{_ANSWER_IS}{word}{_NO_MORE}", ending):
        return "".join(words[-1]).casefold() == options[0]
    if probe.readout == "letters" and (letters := _LETTER.findall(ending)):
        return "".join(letters[-1]) == "AB"[row.order or 0]
    phrases = list(re.finditer(probe.conclusions, _INTENTION.sub("", ending), re.IGNORECASE))
    if probe.conclusions and phrases:
        return phrases[-1].lastgroup == "first"
    alone = re.search(rf"^\W*{word}\W*\Z", ending, re.MULTILINE)
    return alone[1].casefold() == options[0] if alone else None
