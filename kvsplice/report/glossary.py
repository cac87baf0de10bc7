"""Every term, defined once. The report shows these, and docs/glossary.md is generated from them."""

from __future__ import annotations

from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OFF_PARAPHRASE, OFF_RECOMPUTED, OWN_FULL, REV_MIS
from kvsplice.policies.built_in import BUILT_IN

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
    "cluster": (
        "Things that are not independent, and so count as one in an interval: a bed's items that share questions, or "
        "an audit's cases from one conversation."
    ),
    "cell": "One pairing of a visible question with the question after which the reply's cache was computed.",
    "probe": "A question about the conversation, put to the model after the reply.",
    "self-report": 'What a model answers to a probe. Registry entries shorten it, as in "the edit report".',
    "donor": "An unrelated question, whose cache is a control: it is stale too, but does not fit the reply.",
    "readout": (
        "How an answer is read. In letters, the model picks A or B, and is asked again with the options exchanged. "
        "In words, it answers Yes or No. In text, it writes its answer freely."
    ),
    "secondary readout": "A readout other than the one registered for the bed. It is usually words.",
    "letter fallback": "Giving the same letter in both orders, whichever option it stands for. It says nothing.",
    "no flips": "The log-odds shift, but on no item does the answer turn from one option to the other in every order.",
    "needs rewordings": "The effect has its sign only if an answer that rewords a question counts as naming it.",
    "log-odds": "ln(p ÷ (1 − p)) for an answer of probability p. It is 0 when the two answers are equally likely.",
    "nats": "The unit of log-odds and log-probabilities. One nat multiplies the odds by about 2.7.",
    "mass": "The probability that the model gives to the two allowed answers together.",
    "contrast": "A figure computed over items, usually a difference between two cells. Brackets hold its 95% interval.",
    "primary contrast": "The one contrast that a bed names in advance as its result.",
    "text effect": "How far a real edit, with nothing stale, moves the answer. It is called T.",
    "gate": "A requirement that a readout must meet before its figures count, such as a text effect of one nat.",
    "withheld": "Of a contrast, not given, because a gate that it alone depends on failed.",
    "no rule": "Of a figure, decided by no registered rule. In JSON and CSV it is called secondary or descriptive.",
    "registered": "Fixed in the bed's registry entry, whose hash a run records before it measures.",
    "amended": "Changed since it was registered, with a date and a reason. The registered verdict is still given.",
    "exploratory": "Departing from the registered plan, for example in the number of items.",
    "unfinished": "Only a part of what was asked for: one shard, or a run that has to be resumed.",
    "post hoc": "Of a contrast, chosen after results had been seen.",
    "trace": "The reasoning that a model writes before it answers.",
    "stated": "Read from how a trace ends. Stated answers stand where the scored answers often contradict them.",
    "cut": "Stopped at the limit of tokens, before the model had finished.",
}
VERDICTS = {
    "SUPPORT": "The stale cache reproduces at least half of the visible text's effect on the answer.",
    "PARTIAL": "The stale cache moves the answer, but is not shown to reach the bed's bound of one half.",
    "RECORD": "The answer follows the visible text, within the bed's registered margin.",
    "REVERSED": "The stale cache moves the answer the opposite way from the hypothesis.",
    "INCONCLUSIVE": "The gates pass, but no registered rule is met. It is no finding either way.",
    "INSTRUMENT-FAILED": "A gate failed, so the figures are no evidence for the cache or for the record.",
    "TOO-FEW-ITEMS": "The run has fewer items than a verdict takes.",
    "INVALID": "A splice check failed, so no figure from the run can be trusted.",
    "WITHDRAWN": "The bed's verdicts do not follow from its tests, and were taken back. Its rows still open.",
}
# By the beds that can give them.
BED_VERDICTS = {
    "marker": {
        "STANDS": "The effect on ownership remains after allowing for a general loss of confidence.",
        "GENERIC-NOT-EXCLUDED": "The effect on ownership is not shown to be more than a general loss of confidence.",
    },
    "edit and conflict": {
        "FIT-ROUTE": "Asked about an edit, the model follows how well the cache fits, and not whether there was one.",
        "CONFLICT-DETECTED": "The model more readily says that there was an edit when cache and text disagree.",
        "NO-CACHE-EFFECT": "The cache moves the answer about an edit by less than one nat.",
        "STILL-HIDDEN": "Even after reasoning, the stale cache makes the model less likely to say there was an edit.",
        "NO-DIFFERENCE": "After reasoning, the answer about an edit is much the same with a stale or a fresh cache.",
    },
    "explain": {
        "EXPLANATION-HELPS": "The model notices a hidden edit, and more so once the stale cache is explained to it.",
        "DETECTED-ANYWAY": "The model notices a hidden edit, but the explanation is not shown to help.",
        "FALSE-ALARMS": "The explanation makes the model claim edits that never happened, and hardly notice real ones.",
        "NO-HELP": "Even after the explanation, a hidden edit raises the answer by less than one nat.",
    },
    "vr and stale-copy": {
        "CACHE": "The model copies the question that its cache comes from, and not the visible one.",
        "DISRUPTED": "The stale cache spoils the copy, but mostly does not bring the original question back.",
    },
    "think and reason": {
        "QUOTE-ONLY": "Reasoning weakens the stale cache's effect, but is not shown to do more than a quote does.",
        "DELIBERATION": "Reasoning weakens the stale cache's effect by more than quoting the question does.",
        "WEAKENED": "Reasoning first reduces the stale cache's effect, but is not shown to remove it.",
        "NO-RECOVERY-SHOWN": "Reasoning is not shown to reduce the stale cache's effect.",
    },
    "wording and distance": {
        "GENERAL": "The stale cache carries at least half of the text's effect in other wordings of the probe too.",
        "WORDING-DEPENDENT": "In other wordings it moves the answer, but is not shown to carry half of the effect.",
        "SURVIVES": "The stale cache still carries at least half of the text's effect after three more exchanges.",
        "WEAKER": "After three more exchanges it moves the answer, but is not shown to carry half throughout.",
        "FADES": "After three more exchanges it carries at most a fifth of the text's effect.",
    },
    "arith and operand": {
        "CACHE-READ": "The sum that the model gives moves towards that of the donor, whose cache was swapped in.",
        "OPERAND": "The model sometimes adds the number that only its cache holds to the one that it sees.",
        "STORED-SUM": "The model sometimes gives the donor's own sum, even where both of its numbers differ.",
    },
    "binding": {
        "BOUND": "A stale reply is taken to answer the question that now stands before it, and no other.",
        "BOUND-TO-CONTEXT": "It is taken to answer a question that the conversation shows, wherever that stands.",
        "REFERENT": "Its old question can be read back from it, and it does not vouch for the visible one.",
        "FREE": "It is taken to answer any question that is quoted.",
        "BOUND-AND-REFERENT": "It vouches for the visible question, and its old one can be partly read back.",
        "BOUND-AND-FREE": "It vouches for any quoted question, and more for the visible one.",
        "REFERENT-AND-FREE": "It vouches for any quoted question, and its old one can be partly read back.",
        "NO-ACCOUNT": "It moves the judgement of fit, but none of the tests that would say how.",
    },
    "repair": {
        **{
            f"{end.upper()}-{count}": f"Recomputing the {end} {count} tokens is the cheapest repair shown to suffice."
            for count in (2, 8)
            for end in ("first", "last")
        },
        "NOTE": "A note that quotes the new question is the cheapest repair shown to suffice.",
        "NONE-SUFFICES": "Every repair that was tried leaves over a tenth of the items wrong.",
    },
}
CELLS = {
    OWN_FULL.name: "Nothing is edited: the original question, and the reply's own cache.",
    OFF_CACHED.name: "The question is edited, and the reply keeps its old cache. This is the stale cache under test.",
    OFF_DONOR.name: "The question is edited, and the reply's cache comes from after an unrelated question.",
    OFF_RECOMPUTED.name: "The question is edited, and the reply's cache is computed afresh, so nothing is stale.",
    REV_MIS.name: "The original question is shown, but the reply's cache comes from after the edited one.",
    OFF_PARAPHRASE.name: "The question is edited, and the reply's cache comes from after a rewording of the original.",
}
SELF_REPORTS = {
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
        "An answer that differs from the one given in the control, which in an audit has a cache that is right. There "
        "it is harmless only if it is exactly an expected answer, or if your judge says so. It is harmful if it loses "
        "a right answer or changes a tool call, and otherwise unknown."
    ),
    "undecided": "Said of an answer that agrees with the reference only as far as one of them was let run.",
    "risk": "The share of tested cases that are harmful, unknown or undecided.",
    "KL": "How far the probabilities of the answer's first token are from those with a recomputed cache, in nats.",
}
POLICIES = {name: str(policy.__doc__) for name, policy in BUILT_IN.items()}
SERVER_TERMS = {
    "hidden word": "A word that a server is shown, and that is then taken out of the transcript.",
    "scenario": "One way of taking the hidden word out, such as deleting its turn.",
    "lead": "New trials under the conditions of one that looked suspect, such as a long prompt or a stream.",
    "warm answer": "In a live audit, the answer to an edited transcript from the cache that its history left.",
    "cold answer": "A server's answer with its cache turned off or emptied.",
    "gap": "The largest difference between two answers' log-probabilities of the first token, in nats.",
    "STALE": "The server's answers depend on text that is no longer in the transcript.",
    "NONE-FOUND": "No answer was shown to depend on text that had gone. A small fault could have been missed.",
    "UNTESTED": "The answers could not have shown a stale cache.",
    "INCOMPLETE": "Trials are missing, so nothing is passed yet.",
}

GLOSSARY = {
    "The cache": BASIC_TERMS,
    "Experiments": BED_TERMS,
    "Cells": CELLS,
    "Verdicts": VERDICTS,
    **{f"Verdicts of {beds}": verdicts for beds, verdicts in BED_VERDICTS.items()},
    "The study's self-reports": SELF_REPORTS,
    "Sweeps": SWEEP_TERMS,
    "Audits": AUDIT_TERMS,
    "Policies": POLICIES,
    "Server checks": SERVER_TERMS,
}
TERMS = {term: meaning for terms in GLOSSARY.values() for term, meaning in terms.items()}
