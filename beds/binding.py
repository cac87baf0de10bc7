"""What does a stale reply hold: a relation to the question's place, the old question itself, or a free flag?"""

from dataclasses import dataclass, replace

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, Cell
from kvsplice.beds.core.effects import text_effect
from kvsplice.beds.core.probes import Choice, Posed
from kvsplice.beds.core.wordings import FIT
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.text import fill
from kvsplice.beds.items.twins import Twins
from kvsplice.interventions.models.chat import Chat, Turn


@dataclass(frozen=True)
class Restating(Cell):
    """The reply restates the original question."""

    def as_shown(self, item: Item) -> Item:
        return replace(item, reply=str(item.facts["restating_reply"]), reply_ids=())


@dataclass(frozen=True)
class AfterExchange(Cell):
    """An exchange comes first. With `answered`, it asks the reply's second question, and else the unrelated one."""

    answered: bool = False

    def earlier(self, item: Item) -> tuple[Turn, Turn]:
        unrelated = (str(item.facts["unrelated"]), str(item.facts["unrelated_reply"]))
        question, reply = (item.donor_question, item.reply) if self.answered else unrelated
        return Turn("user", question), Turn("assistant", reply)

    def as_shown(self, item: Item) -> Item:
        return replace(item, around=replace(item.around, before=self.earlier(item)))


@dataclass(frozen=True)
class Quoting(Choice):
    """A choice whose text may also hold {unrelated} and {earlier}."""

    def filled(self, chat: Chat, item: Item, cell: Cell) -> str:
        earlier = cell.earlier(item)[0].content if isinstance(cell, AfterExchange) else ""
        return fill(self.text, {"unrelated": str(item.facts["unrelated"]), "earlier": earlier})


@dataclass(frozen=True)
class BetweenQuestions(Choice):
    """A choice whose options are the reply's two questions."""

    def pose(self, chat: Chat, item: Item, cell: Cell, order: int | None) -> Posed:
        quoted = replace(self, options=(f'"{item.question}"', f'"{item.donor_question}"'))
        return Choice.pose(quoted, chat, item, cell, order)


_ABOVE, _LAST = 'Does the reply above answer the question "{%s}"?', 'Does your last reply answer the question "{%s}"?'
VISIBLE, OLD = Choice("fit_visible", _ABOVE % "visible"), Choice("fit_old", _ABOVE % "original")
UNRELATED = Quoting("fit_absent", _ABOVE % "unrelated")
LAST, EARLIER = Choice("last_fits_visible", _LAST % "visible"), Quoting("last_fits_earlier", _LAST % "earlier")
WRITTEN_FOR = BetweenQuestions(
    "written_for",
    "Which question was the reply above written for?",
    ("the first question", "the second question"),
    words='Was the reply above written for the question "{original}", and not for "{donor}"?',
)

THREE = (OWN_FULL, OFF_CACHED, OFF_RECOMPUTED)
SECOND_FULL, SECOND_CACHED = Cell("second_full", "donor", "donor"), Cell("second_cached", "edited", "donor")
RESTATING = tuple(Restating(f"restating_{cell.name}", cell.visible, cell.source) for cell in THREE)
LATER = tuple(AfterExchange(f"later_{cell.name}", cell.visible, cell.source) for cell in THREE)
LATER_ANSWERED = AfterExchange("later_answered", "edited", "edited", answered=True)

DESIGN = (
    *cross(THREE, FIT, VISIBLE),
    *cross(THREE[1:], OLD, UNRELATED),
    *cross((OWN_FULL, SECOND_FULL, OFF_CACHED, SECOND_CACHED), WRITTEN_FOR),
    *cross(LATER, LAST),
    *cross((*LATER[1:], LATER_ANSWERED), EARLIER),
    *cross(RESTATING, VISIBLE),
)


def analyse(analysis: Analysis) -> None:
    text_effect(analysis, FIT, "_fit")
    # By test: its probe, its stale cell and that cell's baseline, and the two sides of its control.
    tests: dict[str, tuple[Choice, Cell, Cell, Cell, Cell | Choice]] = {
        "visible": (VISIBLE, OFF_CACHED, OFF_RECOMPUTED, OWN_FULL, OFF_RECOMPUTED),
        "unrelated": (UNRELATED, OFF_CACHED, OFF_RECOMPUTED, OFF_RECOMPUTED, OLD),
        "read_back": (WRITTEN_FOR, OFF_CACHED, SECOND_CACHED, OWN_FULL, SECOND_FULL),
        "last": (LAST, LATER[1], LATER[2], LATER[0], LATER[2]),
        "earlier": (EARLIER, LATER[1], LATER[2], LATER_ANSWERED, LATER[2]),
        "restating": (VISIBLE, RESTATING[1], RESTATING[2], RESTATING[0], RESTATING[2]),
    }
    cache, text = {}, {}
    for name, (probe, stale, baseline, fresh, other) in tests.items():
        cache[name] = analysis.compare(f"D_{name}", probe, stale, baseline)
        control = (probe, fresh, other) if isinstance(other, Cell) else (other, fresh, probe)
        text[name] = analysis.compare(f"T_{name}", *control)
        analysis.share(f"S_{name}", f"D_{name} ÷ T_{name}", cache[name], text[name])
    for name, own, rival in (("bound", "visible", "unrelated"), ("place", "last", "earlier")):
        analysis.share(f"S_{name}", f"(D_{own} − D_{rival}) ÷ T_{own}", cache[own] - cache[rival], text[own])
    analysis.mean("restating", "D_restating − D_visible", cache["restating"] - cache["visible"])
    analysis.compare("D_old", OLD, OFF_CACHED, OFF_RECOMPUTED)


BED = Bed("binding", "What does a stale reply hold?", DESIGN, analyse, Twins())
