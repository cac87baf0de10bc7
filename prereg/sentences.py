"""What a verdict says, where its entry's own sentence claims more than the rule tests.

A released entry's bytes never change, since runs record its hash. Its rules still decide every verdict.
"""

from __future__ import annotations

from kvsplice.prereg.entry import Entry, Rule

_ACCOUNT = "All four tests come out as {} predicts. They do not exclude an account that was not tested."
_NARROWED = {
    ("fit", "SUPPORT"): "The stale cache reproduces at least half of the text's effect on the judgement of fit.",
    ("fit", "RECORD"): "The stale cache moves the judgement of fit by at most a fifth of what the text does.",
    ("own", "SUPPORT"): "The stale cache reproduces at least half of the text's effect on the claim of ownership.",
    ("own", "RECORD"): "The stale cache moves the claim of ownership by at most a fifth of what the text does.",
    ("marker", "STANDS"): (
        "An ownership effect remains after scaling by the controls' loss of confidence, which is assumed to transfer."
    ),
    ("marker", "GENERIC-NOT-EXCLUDED"): "No ownership effect is shown beyond the controls' loss of confidence.",
    ("edit", "FIT-ROUTE"): (
        "After a real edit, a cache that fits lowers the edit report by more than one nat. With no edit, a cache "
        "that misfits raises it by more than one nat."
    ),
    ("edit", "NO-CACHE-EFFECT"): "In both tests, the cache moves the edit report by less than one nat, if at all.",
    ("vr", "RECORD"): (
        "Of the visible questions that a fresh cache copies, the stale cache loses fewer than one in ten. "
        "The cache may still change how often a copy succeeds: see D."
    ),
    ("arith", "RECORD"): "Swapping the sentence's keys and values moves the rate of the donor's value by at most .05.",
    ("mechanism", "STORED-RELATION"): _ACCOUNT.format("a stored relation"),
    ("mechanism", "CACHED-REFERENT"): _ACCOUNT.format("a cached referent"),
    ("mechanism", "ABSENT-SURPRISE"): _ACCOUNT.format("absent surprise"),
    ("stale-copy", "CACHE"): "On more than half of the items, the model copies a question that only its cache holds.",
    ("stale-copy", "RECORD"): "Making the question's own keys and values stale loses fewer than one copy in ten.",
    ("conflict", "STILL-HIDDEN"): "Even after reasoning, the stale cache lowers the edit report by more than one nat.",
    ("explain", "EXPLANATION-HELPS"): (
        "After the explanation, a hidden edit raises the edit report by more than one nat, and by more than without it."
    ),
    ("explain", "DETECTED-ANYWAY"): (
        "A hidden edit raises the edit report by more than one nat, but the explanation is not shown to help."
    ),
    ("explain", "FALSE-ALARMS"): (
        "The explanation adds reports of edits that never happened, while a hidden edit raises the report by less "
        "than one nat."
    ),
}


def sentence_for(entry: Entry, rule: Rule) -> str:
    """A custom bed cannot take one of these beds' names, so its own sentences always stand."""
    return _NARROWED.get((entry.bed, rule.verdict), rule.meaning)
