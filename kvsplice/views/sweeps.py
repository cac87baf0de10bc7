"""A sweep's document."""

from __future__ import annotations

from kvsplice.analysis.results import ChosenPart, SweepResult
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.views.checks import check_alarms, check_notes
from kvsplice.views.document import Block, Document, Exhibit, Finding, Sentence, TextTable, sentences, text_table
from kvsplice.views.formats import number, with_interval


def sweep_document(sweep: SweepResult, label: str, progress: tuple[int, int] = (0, 0)) -> Document:
    """`progress` is how many items its least measured part has, and how many were asked for."""
    done, asked = progress
    found = [
        *sentences([f"Unfinished: some parts have only {done} of {asked} items."] * (done < asked), "caution"),
        *sentences((f"No finding. {warning}" for warning in sweep.warnings), "answer"),
        *sentences(sweep_sentences(sweep)),
    ]
    blocks: list[Block] = [
        *check_alarms(sweep.checks),
        Finding("no-finding" if sweep.warnings else "finding", found),
        Exhibit("figures"),
        sweep_table(sweep),
        Sentence(
            "A sweep makes one part of the reply's cache stale, or fresh, and gives that part's share of the effect.",
            "note",
        ),
        *check_notes(sweep.checks),
        *[Exhibit("items")] * bool(sweep.n),
    ]
    return Document(blocks, "Where in the cache does the effect live?", f"sweep of {sweep.name} on {label}")


def sweep_sentences(sweep: SweepResult) -> list[str]:
    """What a sweep found, beyond its table of shares."""
    sentences = [
        f"Exploratory, on {sweep.n} items, by {sweep.method}.",
        f"The full effect, off_cached − off_recomputed, is {with_interval(sweep.full_effect)} nats.",
    ]
    for way, band in sweep.smallest_band.items() if any(site.family == "layers" for site in sweep.sites) else ():
        found = "none of those tried"
        if band:
            found = f"{_chosen(band)}, {'confirmed' if band.confirmed else 'not confirmed'}"
        sentences.append(f"Smallest band with most of the effect, {way.replace('_', ' ')}: {found}.")
    for way, readers in sweep.strongest_readers.items():
        if readers:
            sentences.append(f"Strongest readers, {way.replace('_', ' ')}: {'; '.join(map(_chosen, readers))}.")
    return sentences


def sweep_line(sweep: SweepResult) -> str:
    if not sweep.n:
        return "No finding: no item is finished yet."
    if sweep.warnings or not sweep.checks.passed:
        return " ".join(["No finding.", *sweep.warnings])
    band = sweep.smallest_band[DIRECTIONS[0]]
    if band is None or not band.confirmed:
        return f"The stale cache was split into {len(sweep.sites)} parts, on {sweep.n} items. This is exploratory."
    return (
        f"A cache that is stale only in {band.name} carries {with_interval(band.held_out)} of the effect, on the "
        f"{band.held_out.n} items that had no part in choosing those layers. This is exploratory."
    )


def sweep_table(sweep: SweepResult) -> TextTable:
    rows = (
        (s.family, s.name, s.stale_into_fresh.n, with_interval(s.stale_into_fresh), with_interval(s.fresh_into_stale))
        for s in sweep.sites
    )
    return text_table(("over", "part", "n", "share carried, stale into fresh", "share removed, fresh into stale"), rows)


def _chosen(part: ChosenPart) -> str:
    return f"{part.name} ({number(part.chosen_on.value)} where chosen, {with_interval(part.held_out)} held out)"
