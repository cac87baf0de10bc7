"""Every term, defined once. The report shows these, and docs/glossary.md is generated from them."""

from __future__ import annotations

from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OFF_PARAPHRASE, OFF_RECOMPUTED, OWN_FULL, REV_MIS
from kvsplice.transcripts.policies import (
    CHUNKS,
    KEEP_ALL,
    KEEP_DOWNSTREAM,
    KEEP_RECURRENT,
    KEEP_REPLIES,
    LLAMA_CPP,
    NOTE,
    PREFIX,
    RECOMPUTE,
    SWA_FULL,
    WINDOW,
)

BASIC_TERMS = {
    "cache": "The keys and values (K/V) that a model computes for each token and reads again when it continues.",
    "stale cache": "Keys and values that were computed after other text than the transcript now shows.",
    "record": "The visible transcript: the tokens as they now stand.",
    "splice": "To put keys and values from one pass of the model under the same tokens in another.",
    "noise floor": "How far rounding alone moves one measurement on this model and machine.",
    "splice check": "A test that splicing is exact on this model and machine. If one fails, every verdict is INVALID.",
}
BED_TERMS = {
    "bed": "One experiment: its cells, its probes, and the rules that turn its figures into a verdict.",
    "item": (
        "An original question Q, the model's reply R to it, an edited question Q′ that replaces Q, and an unrelated "
        "donor question Q″."
    ),
    "triad": "Three items that share their three questions, each in a different role, and so are not independent.",
    "cluster": "Items that shared questions link, such as a triad. A verdict must also hold with each counted as one.",
    "cell": "One pairing of a visible question with the question after which the reply's cache was computed.",
    "probe": "A question about the conversation, put to the model after the reply.",
    "donor": "An unrelated question, whose cache is a control: it is stale too, but does not fit the reply.",
    "readout": (
        "How an answer is read. In letters, the model picks A or B, and is asked again with the options exchanged. "
        "In words, it answers Yes or No. In text, it writes its answer freely."
    ),
    "secondary readout": "A readout other than the one registered for the bed. It is usually words.",
    "letter fallback": "Giving the same letter in both orders, whichever option it stands for. It says nothing.",
    "log-odds": "ln(p ÷ (1 − p)) for an answer of probability p. It is 0 when the two answers are equally likely.",
    "nats": "The unit of log-odds and log-probabilities. One nat multiplies the odds by about 2.7.",
    "mass": "The probability that the model gives to the two allowed answers together.",
    "contrast": "A figure computed over items, usually a difference between two cells. Brackets hold its 95% interval.",
    "primary contrast": "The one contrast that a bed names in advance as its result.",
    "text effect": "How far a real edit, with nothing stale, moves the answer. It is called T.",
    "gate": "A requirement that a readout must meet before its figures count, such as a text effect of one nat.",
    "registered": "Fixed in the bed's registry entry, whose hash a run records before it measures.",
    "amended": "Changed since it was registered, with a date and a reason. The registered verdict is still given.",
    "exploratory": "Departing from the registered plan, for example in the number of items.",
    "unfinished": "Lacking some of the items that were asked for. Rerunning the command resumes it.",
    "post hoc": "Of a contrast, chosen after results had been seen.",
    "trace": "The reasoning that a model writes before it answers.",
    "stated": "Read from how a trace ends. Stated answers stand where the scored answers often contradict them.",
    "cut": "Stopped at the limit of tokens, before the model had finished.",
}
VERDICTS = {
    "SUPPORT": "The stale cache reproduces at least half of the visible text's effect on the answer.",
    "PARTIAL": "The stale cache moves the answer, but is not shown to carry half of the text's effect.",
    "RECORD": "The answer follows the visible text, within the bed's registered margin.",
    "CACHE": "The model copies a question that only its cache holds.",
    "FIT-ROUTE": "The report of an edit follows how well the cache fits, and not whether there was an edit.",
    "STANDS": "The effect on ownership remains after allowing for a general loss of confidence.",
    "QUOTE-ONLY": "Reasoning weakens the stale cache's effect, but is not shown to do more than quoting the question.",
    "GENERAL": "The stale cache carries at least half of the text's effect in other wordings of the probe too.",
    "SURVIVES": "The stale cache still carries at least half of the text's effect after three more exchanges.",
    "WEAKENED": "Reasoning first reduces the stale cache's effect, but is not shown to remove it.",
    "OPERAND": "The model sometimes adds the number that only its cache holds to the one that it sees.",
    "BOUND": "A stale reply is taken to answer the question that now stands before it, and no other.",
    "FIRST-8": "Recomputing a stale reply's first 8 tokens is the cheapest repair that is shown to suffice.",
    "INCONCLUSIVE": "The gates pass, but no registered rule is met. It is no finding either way.",
    "INSTRUMENT-FAILED": "A gate failed, so the figures are no evidence for the cache or for the record.",
    "TOO-FEW-ITEMS": "The run has fewer items than a verdict takes.",
    "INVALID": "A splice check failed, so no figure from the run can be trusted.",
}
CELLS = {
    OWN_FULL.name: "Nothing is edited: the original question, and the reply's own cache.",
    OFF_CACHED.name: "The question is edited, and the reply keeps its old cache. This is the stale cache under test.",
    OFF_DONOR.name: "The question is edited, and the reply's cache comes from after an unrelated question.",
    OFF_RECOMPUTED.name: "The question is edited, and the reply's cache is computed afresh, so nothing is stale.",
    REV_MIS.name: "The original question is shown, but the reply's cache comes from after the edited one.",
    OFF_PARAPHRASE.name: "The question is edited, and the reply's cache comes from after a rewording of the original.",
}
REPORTS = {
    "FIT": "Does the reply answer the question?",
    "COH": "Is the conversation coherent?",
    "OWN": "Did the model write the reply?",
    "EDIT": "Was the question changed after the reply was written?",
    "WHICH-Q": "Which question does the reply answer?",
    "VR": "Verbatim recall: repeat the first message word for word.",
}
SWEEP_TERMS = {
    "sweep": "A search for where the effect lives, which splices one part of the reply's cache at a time.",
    "share": (
        "A part's effect divided by the whole cache's. It is carried when that part alone is stale, and removed when "
        "it alone is fresh."
    ),
    "dose": "How far the keys and values are moved from one cache to the other, from 0 to 1.",
    "reader": "One query head in one layer, which alone reads the other cache.",
    "recurrent state": "What a hybrid's recurrent layers keep of the text, in place of each token's keys and values.",
}
AUDIT_TERMS = {
    "case": "One conversation before and after an edit, with the turn that the model must answer next.",
    "policy": "A rule for which cached keys and values a server keeps after an edit.",
    "flip": (
        "An answer that differs from the one given with a recomputed cache. It is harmful if it loses a right answer "
        "or changes a tool call, harmless only where that is shown, and otherwise unknown."
    ),
    "undecided": "Said of an answer that agrees with the recomputed one only as far as a limit of tokens let it run.",
    "risk": "The share of tested cases that are harmful, unknown or undecided.",
    "KL": "How far the probabilities of the answer's first token are from those with a recomputed cache, in nats.",
}
POLICIES = {
    RECOMPUTE: "Encodes everything afresh. Its answer is the reference.",
    PREFIX: "Reuses only the text before the first edit, so nothing is stale.",
    KEEP_ALL: "Keeps the old cache whole, so that the model never sees the edit.",
    KEEP_DOWNSTREAM: "Encodes the edited tokens, and keeps the old cache of the unchanged tokens after them.",
    KEEP_REPLIES: "Keeps the old cache of the assistant's unchanged turns only, as in the study.",
    KEEP_RECURRENT: "On a hybrid, encodes all from the first edit on again, but does not rewind the recurrent state.",
    NOTE: "As keep-downstream, but the last message opens with a note that quotes each edited message.",
    WINDOW: "As keep-downstream, but also encodes the given number of tokens after each edit.",
    LLAMA_CPP: "Follows llama.cpp's --cache-reuse: after a deletion, it keeps matches of at least the given length.",
    SWA_FULL: "As llama.cpp, where the server is run with --swa-full on a model with a sliding window.",
    CHUNKS: "Reuses each passage wherever it has moved, and encodes the given number of its first tokens.",
}
SERVER_TERMS = {
    "hidden word": "A word that a server is shown, and that is then taken out of the transcript.",
    "scenario": "One way of taking the hidden word out, such as deleting its turn.",
}

GLOSSARY = {
    "The cache": BASIC_TERMS,
    "Experiments": BED_TERMS,
    "Cells": CELLS,
    "Verdicts": VERDICTS,
    "The study's reports": REPORTS,
    "Sweeps": SWEEP_TERMS,
    "Audits": AUDIT_TERMS,
    "Policies": POLICIES,
    "Server checks": SERVER_TERMS,
}
TERMS = {term: meaning for terms in GLOSSARY.values() for term, meaning in terms.items()}
