"""What is the least that must be recomputed, or appended, to get the fresh answer back?"""

from dataclasses import replace

import numpy as np
from kvsplice.beds.core.analysis import Analysis, above
from kvsplice.beds.core.bed import Bed, ProbedCell
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell, RefreshedCell
from kvsplice.beds.core.probes import Choice
from kvsplice.beds.core.wordings import FIT, NOTE
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import Reworded
from kvsplice.beds.items.source import Drawn, Sampling
from kvsplice.beds.items.text import fill
from kvsplice.interventions.models.chat import Chat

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
    false, true = (
        {name: analysis.log_odds(probe, cell) for name, (cell, probe) in pair.items()}
        for pair in (FALSE_PAIR, TRUE_PAIR)
    )
    analysis.mean("T", "fit with a fresh cache: true pair − false pair", true["fresh"] - false["fresh"])
    reply = np.array([len(item.reply_ids) for item in analysis.items], float)
    note = np.array([item.facts["note_tokens"] for item in analysis.items], float)
    tokens = {"fresh": reply, "note": note, **{name: np.minimum(reply, sum(SIZES[name])) for name in SIZES}}
    for name in FALSE_PAIR:
        analysis.rate(f"false_yes_{name}", f"{name}: Yes to the false pair", above(false[name]))
        analysis.rate(f"true_yes_{name}", f"{name}: Yes to the true pair", above(true[name]))
        if name != "fresh":
            worse = above(false[name]) - above(false["fresh"]), above(true["fresh"]) - above(true[name])
            analysis.rate(
                f"missed_{name}", f"{name}: an answer is wrong that is right when fresh", above(np.maximum(*worse))
            )
            analysis.mean(f"D_{name}", f"{name} − fresh, on the false pair", false[name] - false["fresh"])
        if name in tokens:
            analysis.mean(f"tokens_{name}", f"{name}: tokens encoded", tokens[name], "tokens")


DESIGN = (*FALSE_PAIR.values(), *TRUE_PAIR.values())
BED = Bed("repair", "What is the cheapest repair of a stale reply?", DESIGN, analyse, WithNoteLength())
