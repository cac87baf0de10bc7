"""A sweep's document."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kvsplice.beds.sweep import DIRECTIONS, Site
from kvsplice.documents.checks import check_alarms, check_notes
from kvsplice.documents.document import (
    Block,
    Document,
    Exhibit,
    Finding,
    Sentence,
    TextTable,
    part_warnings,
    sentences,
    text_table,
)
from kvsplice.documents.formats import number, with_interval
from kvsplice.study.results import ChosenPart, MapResult, SiteShares, SweepResult

_SITES = "A sweep makes one part of the reply's cache stale, or fresh, and gives that part's share of the effect."
_MAPS = (
    "A map gives the effect, in nats, of making one part stale by itself. Positions count from the reply's start. The "
    "strongest parts are chosen on half of the items, and the other half tests them."
)


def sweep_document(sweep: SweepResult, label: str) -> Document:
    found = [Sentence(sweep_line(sweep), "answer"), *sentences(sweep_sentences(sweep))]
    blocks: list[Block] = [
        *check_alarms(sweep.checks),
        *part_warnings([sweep.part]),
        Finding("no-finding" if sweep.warnings else "finding", found),
        Exhibit("figures"),
        sweep_table(sweep),
        *(block for result in sweep.maps if result.n for block in _map_blocks(result, sweep)),
        *sentences([_SITES if sweep.sites else "", _MAPS if sweep.maps else ""], "note"),
        *check_notes(sweep.checks),
        *([Exhibit("items")] if sweep.n else []),
    ]
    return Document(blocks, "Where in the cache does the effect live?", f"sweep of {sweep.name} on {label}")


def sweep_sentences(sweep: SweepResult) -> list[str]:
    """What a sweep found, beyond its table of shares."""
    sentences = [
        *(_map_line(result) for result in sweep.maps if sweep.sites and result.n),
        f"The method is {sweep.method}.",
        f"The full effect, off_cached − off_recomputed, is {with_interval(sweep.full_effect)} nats, n = {sweep.n}.",
    ]
    if sweep.n and (widest := sweep.full_effect.widest()).touches_zero and not sweep.full_effect.touches_zero:
        sentences.append(f"Allowing for the questions that items share, it is {with_interval(widest)}.")
    # Where there is no finding, no part may be named as its place.
    by_layer = not sweep.warnings and any(site.family == "layers" for site in sweep.sites)
    for way, band in sweep.smallest_band.items() if by_layer else ():
        found = "none of those tried"
        if band:
            found = f"{_chosen(band)}, {'confirmed' if band.confirmed else 'not confirmed'}"
        sentences.append(f"Smallest band with most of the effect, {way.replace('_', ' ')}: {found}.")
    if heads := [site for site in sweep.sites if site.reader]:
        layers = Site("", tuple(sorted({site.reader[0] for site in heads if site.reader})))
        sentences.append(f"Single heads were tried only in {layers.name}, on {items_of(heads)} items.")
    for way, readers in sweep.strongest_readers.items():
        if readers and not sweep.warnings:
            sentences.append(f"Strongest readers, {way.replace('_', ' ')}: {'; '.join(map(_chosen, readers))}.")
    return sentences


def sweep_line(sweep: SweepResult) -> str:
    if not sweep.n:
        return "No finding: no item is finished yet."
    if sweep.warnings or not sweep.checks.passed:
        return " ".join(["No finding.", *sweep.warnings])
    if not sweep.sites:
        return " ".join([*(_map_line(result) for result in sweep.maps), "This is exploratory."])
    band = sweep.smallest_band[DIRECTIONS[0]]
    if band is None or not band.confirmed:
        return f"{_largest_carrier(sweep.sites)} This is exploratory."
    return (
        f"A cache that is stale only in {band.name} carries {with_interval(band.held_out)} of the effect, on the "
        f"{band.held_out.n} items that had no part in choosing those layers. This is exploratory."
    )


def _largest_carrier(sites: Sequence[SiteShares]) -> str:
    """Where no band held on items that did not choose it: the narrowest that carries most on all of them."""
    bands = [site for site in sites if site.family == "layers" and (site.stale_into_fresh.widest().lo or 0) > 0.5]
    if bands:
        site = min(bands, key=lambda site: (len(site.layers or ()), -(site.stale_into_fresh.value or 0)))
    else:
        site = max(sites, key=lambda site: site.stale_into_fresh.value or 0)
    share = site.stale_into_fresh
    which = "the narrowest band that is shown to carry over half" if bands else "the part that carries most"
    return (
        f"A cache that is stale only in {site.name} carries {with_interval(share)} of the effect. That is {which}, "
        f"on the same {share.n} items."
    )


def sweep_table(sweep: SweepResult) -> TextTable:
    rows = (
        (s.family, s.name, s.stale_into_fresh.n, with_interval(s.stale_into_fresh), with_interval(s.fresh_into_stale))
        for s in sweep.sites
    )
    return text_table(("over", "part", "n", "share carried, stale into fresh", "share removed, fresh into stale"), rows)


def _map_line(result: MapResult) -> str:
    if result.warnings or not result.strongest:
        return " ".join([f"The map by {result.name} gives no finding.", *result.warnings])
    part = result.strongest[0]
    return (
        f"By {result.name}, the strongest part is {part.name}. Alone, it moves the answer by "
        f"{with_interval(part.held_out)} nats, on the {part.held_out.n} items that had no part in choosing it."
    )


def _map_blocks(result: MapResult, sweep: SweepResult) -> list[Block]:
    rows = ((part.name, number(part.chosen_on.value), with_interval(part.held_out)) for part in result.strongest)
    notes = [
        f"Its {len(result.parts):,} parts add up to {with_interval(result.sum_of_parts)} nats, where the full "
        f"effect is {number(sweep.full_effect.value)}."
    ]
    if result.relative_error is not None:
        notes.append(
            f"On {result.checked_parts} parts that were also spliced, the estimates miss the exact effects by "
            f"{result.relative_error:.0%} of their size."
        )
    return [
        Sentence(f"The map by {result.name}, n = {result.n}", "heading"),
        text_table(("strongest parts", "where chosen", "held out"), rows),
        Sentence(" ".join(notes) + "\n", "caution" if result.warnings else "plain"),
    ]


def _chosen(part: ChosenPart) -> str:
    chosen = f"{number(part.chosen_on.value)} on the {part.chosen_on.n} items that chose it"
    return f"{part.name} ({chosen}, {with_interval(part.held_out)} on {part.held_out.n} held out)"


def items_of(sites: Iterable[SiteShares]) -> str:
    """Such as "12 to 30": parts that were asked for at different times may have different numbers of items."""
    counts = [site.share(way).n for site in sites for way in DIRECTIONS] or [0]
    return " to ".join(map(str, sorted({min(counts), max(counts)})))
