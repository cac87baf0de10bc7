"""Plain words for the beds whose contrasts' names say too little by themselves."""

from __future__ import annotations

from kvsplice.study.results import ReadoutResult

_REPAIRS = {
    "first_2": "recomputing the reply's first 2 tokens",
    "last_2": "recomputing the reply's last 2 tokens",
    "first_8": "recomputing the reply's first 8 tokens",
    "last_8": "recomputing the reply's last 8 tokens",
    "note": "a note that quotes the new question",
}
_EARLIER = "whether the reply is also taken to answer an earlier question"
_RESTATING = "whether the effect needs a reply that restates its question"
_CONTRASTS = {
    "repair": {f"missed_{name}": f"the share left wrong by {words}" for name, words in _REPAIRS.items()},
    "binding": {
        "S_earlier": _EARLIER,
        "S_restating": _RESTATING,
        "T_earlier": "the effect of a reply that really does answer that earlier question",
        "T_restating": "the effect of a restating reply that really does fit",
        "T_unrelated": "the preference for the question that the reply really answers over an unrelated one",
    },
}


def contrast_in_words(bed: str, contrast: str) -> str:
    """Empty where its label is plain enough."""
    return _CONTRASTS.get(bed, {}).get(contrast, "")


def own_answer(bed: str, result: ReadoutResult) -> str:
    """The answer to the bed's question, where its verdict alone does not give it."""
    if bed != "repair" or not result.is_finding:
        return ""
    wrong = {name: result.contrasts[f"missed_{name}"].count or 0 for name in ("stale", *_REPAIRS)}
    fewest = min(wrong[name] for name in _REPAIRS)
    best = " or ".join(words for name, words in _REPAIRS.items() if wrong[name] == fewest)
    others = "; ".join(f"{words}, {wrong[name]}" for name, words in _REPAIRS.items() if wrong[name] > fewest)
    leaves = f"{fewest} of {result.n} items wrong, against {wrong['stale']} with none"
    answer = f"The best repair is {best}: that leaves {leaves}."
    return f"{answer} The others leave more: {others}." if others else answer
