"""The documents of beds, and of one of their items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.measurement import Measurement
from kvsplice.documents.checks import check_alarms, check_notes
from kvsplice.documents.document import (
    Block,
    Details,
    Document,
    Exhibit,
    Finding,
    Passage,
    Sentence,
    sentences,
    text_table,
)
from kvsplice.study.documents.bed_tables import (
    cells_table,
    contrasts_table,
    overview,
    probes_table,
    readout_tables,
    rules_table,
)
from kvsplice.study.documents.plain import describe_readout
from kvsplice.study.documents.verdicts import bed_parts, findings_first, labelled, verdict_lines
from kvsplice.study.item_tokens import ItemLayout
from kvsplice.study.results import BedResult

_LEGEND = (
    "A cell is one pairing of visible text and cache. Brackets hold 95% intervals over items. "
    "Nats are units of log-odds."
)
_RULES = (
    "In a rule, lo and hi are the outer ends of a contrast's 95% intervals by item and by cluster. "
    "The first rule that holds gives the verdict."
)


def beds_document(beds: Sequence[tuple[BedResult, Registered]]) -> Document:
    """Some beds of one folder: each verdict before its figures, and then what they have in common."""
    results = [result for result, _ in beds]
    verdicts = (
        (bed.name, labelled(result), readout, result.n, bed.summary)
        for bed in results
        for readout, result in findings_first(bed)[:1]
    )
    blocks: list[Block] = [
        *check_alarms(results[0].checks),
        *bed_parts(results),
        *([text_table(("bed", "verdict", "readout", "n", "asks"), verdicts)] if len(beds) > 1 else []),
        *(block for bed in beds for block in (*_answer(*bed), *_details(*bed))),
        *check_notes(results[0].checks),
        *sentences([*dict.fromkeys(result.caveat for result in results), _LEGEND], "note"),
    ]
    return Document(blocks, " ".join(result.summary for result in results))


def overview_document(beds: Sequence[BedResult]) -> Document:
    """Every verdict, in one table."""
    return Document([*bed_parts(beds), overview(beds)])


def item_document(shown: ItemLayout) -> Document:
    def answer(row: Measurement) -> list[object]:
        numbers = ["" if value is None else f"{value:.3f}" for value in (row.log_odds, row.mass, row.surprisal)]
        text = (row.text or "") + (" [cut]" if row.truncated else "")
        return [row.probe, "" if row.order is None else row.order, *numbers, text]

    probe = f"with the probe {shown.probe}" if shown.probe else "up to the probe"
    texts = f"Visible: {shown.visible}\nReply:   {shown.reply}\nSource:  {shown.source}\n"
    undeclared = f"Reply: {shown.reply}\nNo bed of this folder declares these rows any more, so only they are shown.\n"
    tokens = ((token.position, token.id, repr(token.text), token.kv) for token in shown.tokens)
    stretches = [("".join(t.text for t in tokens), stale) for stale, tokens in groupby(shown.tokens, lambda t: t.stale)]
    whole: list[Block] = [
        Sentence("The model was given this, with stale tokens between ⟦ and ⟧:\n", "heading"),
        Passage(stretches),
    ]
    return Document(
        [
            Sentence(f"{shown.item} in {shown.cell}, {probe}", "heading"),
            Sentence(texts if shown.tokens else undeclared),
            *(whole if stretches else []),
            text_table(("position", "id", "token", "K/V"), tokens, (t.position for t in shown.tokens if t.stale)),
            text_table(
                ("probe", "order", "log-odds", "mass", "surprisal", "text or trace"), map(answer, shown.answers)
            ),
        ]
    )


def _answer(bed: BedResult, registered: Registered) -> Iterator[Block]:
    for line in verdict_lines(bed, registered):
        verdict = f"Verdict ({bed.name}, {line.readout}): {labelled(bed.readouts[line.readout])}. {line.sentence}"
        answer = [Sentence(verdict, "answer"), *sentences([line.figure]), *sentences(line.against, "against")]
        yield Finding(line.tone, [*answer, *sentences([line.primary, *line.caveats, line.advice])])
    readout, result = findings_first(bed)[0]
    if result.n:
        evidence = "" if result.is_finding else ", no evidence"
        read_as = describe_readout(registered.bed, readout)
        yield Sentence(f"{bed.name}, {readout} readout ({read_as}{evidence}): {bed.summary}", "heading")
        yield from (cells_table(registered, readout, result), contrasts_table(result))
    successor = registered.bed.superseded_by
    superseded = [f"This bed is superseded b{str(successor)[1:]}"] if successor else []
    yield from sentences((f"Note: {note}" for note in (*result.notes, *superseded)), "note")
    yield from (Exhibit("items"), Exhibit("figures")) if any(readout.n for readout in bed.readouts.values()) else ()
    yield Sentence("")


def _details(bed: BedResult, registered: Registered) -> Iterator[Block]:
    readouts = findings_first(bed)
    for readout, result in (pair for pair in readouts if pair[1].n):
        notes = (f"Note: {note}" for note in result.notes if note not in readouts[0][1].notes)
        summary = (
            f"Every cell, contrast and gate of {bed.name}, in the {readout} readout ({result.verdict}, n = {result.n})"
        )
        yield Details(summary, [*readout_tables(bed, readout), *sentences(notes, "note")])
    amended = (
        f"It was amended on {a.date}, {'after' if a.after_data else 'before'} these data. {a.reason}"
        for a in bed.amendments
    )
    dropped = "; ".join(f"{count} ({reason})" for reason, count in bed.dropped.items() if count)
    plan: list[Block] = [
        *sentences([f"The registered hypothesis: {' '.join(registered.entry.hypothesis.split())}", *amended]),
        probes_table(registered),
        rules_table(registered, bed),
        *sentences([_RULES, dropped and f"Pool questions dropped: {dropped}."], "note"),
    ]
    yield Details(f"What {bed.name} asks, and how its verdict is reached", plan)
