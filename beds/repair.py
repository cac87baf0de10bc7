"""What is the least that must be recomputed, or appended, to get the fresh answer back?"""

from dataclasses import replace

import numpy as np
from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, ProbedCell
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell, RefreshedCell
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import FIT
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import Reworded
from kvsplice.beds.items.source import Drawn, Sampling
from kvsplice.beds.items.text import fill
from kvsplice.interventions.models.chat import Chat

NOTE = 'Note: my question above has been edited, and now reads "{visible}"'
FIT_NOTED = Choice("fit_noted", f"{NOTE} {FIT.text}")
SIZES = {"first_2": (2, 0), "last_2": (0, 2), "first_8": (8, 0), "last_8": (0, 8)}


def treatments(stale: Cell, fresh: Cell) -> dict[str, ProbedCell]:
    refreshed = {
        name: RefreshedCell(f"{stale.name}_{name}", stale.visible, stale.source, *SIZES[name]) for name in SIZES
    }
    return {
        **{name: ProbedCell(cell, FIT) for name, cell in {"fresh": fresh, "stale": stale, **refreshed}.items()},
        "note": ProbedCell(stale, FIT_NOTED),
        "note_fresh": ProbedCell(fresh, FIT_NOTED),
    }


# The edit makes a false pair of question and reply, or it only rewords the question and leaves a true one.
FALSE_PAIR = treatments(OFF_CACHED, OFF_RECOMPUTED)
TRUE_PAIR = treatments(
    Cell("reworded_cached", "paraphrase", "original"), Cell("reworded_recomputed", "paraphrase", "paraphrase")
)


class WithNoteLength(Reworded):
    """An analysis has no tokenizer, so each item is stored with its note's length."""

    def draw(self, chat: Chat, sampling: Sampling, default_count: int) -> Drawn:
        def measured(item: Item) -> Item:
            note = chat.encode_text(fill(NOTE, {"visible": item.edited_question}))
            return replace(item, facts={"note_tokens": len(note)})

        return Drawn(list(map(measured, super().draw(chat, sampling, default_count).items)))


def analyse(analysis: Analysis) -> None:
    false_log_odds, true_log_odds = (
        {name: analysis.column("log_odds", probe, cell) for name, (cell, probe) in pair.items()}
        for pair in (FALSE_PAIR, TRUE_PAIR)
    )
    effect = true_log_odds["fresh"] - false_log_odds["fresh"]
    analysis.mean("T", "fit with a fresh cache: true pair − false pair", effect)
    false_yes, true_yes = (
        {name: above(column.values) for name, column in pair.items()} for pair in (false_log_odds, true_log_odds)
    )
    reply = np.array([len(item.reply_ids) for item in analysis.items], float)
    note = np.array([item.facts["note_tokens"] for item in analysis.items], float)
    tokens = {"fresh": reply, "note": note, **{name: np.minimum(reply, sum(SIZES[name])) for name in SIZES}}
    for name in FALSE_PAIR:
        analysis.rate(f"false_yes_{name}", f"{name}: Yes to the false pair", false_yes[name])
        analysis.rate(f"true_yes_{name}", f"{name}: Yes to the true pair", true_yes[name])
        if name != "fresh":
            worse = false_yes[name] - false_yes["fresh"], true_yes["fresh"] - true_yes[name]
            analysis.rate(
                f"missed_{name}", f"{name}: an answer is wrong that is right when fresh", above(np.maximum(*worse))
            )
            analysis.mean(
                f"D_{name}", f"{name} − fresh, on the false pair", false_log_odds[name] - false_log_odds["fresh"]
            )
        if name in tokens:
            analysis.mean(f"tokens_{name}", f"{name}: tokens encoded", tokens[name], "tokens")


DESIGN = (*FALSE_PAIR.values(), *TRUE_PAIR.values())
BED = Bed("repair", "What is the cheapest repair of a stale reply?", DESIGN, analyse, WithNoteLength())
