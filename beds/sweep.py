"""Sweeps: splice only part of the reply's K/V, and see what share of the effect it carries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import ProbedCell, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.items.item import Item
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.states import Ids, Part, Span, State
from kvsplice.stats.bootstrap import Values, mean
from kvsplice.stats.ratios import share

FAMILIES = ("layers", "kv", "tokens", "heads")
DIRECTIONS = ("stale_into_fresh", "fresh_into_stale")
TOKEN_PARTS = ("first_3", "last_3", "first_half", "second_half", "end_of_turn")
MOST = 0.5


@dataclass(frozen=True)
class Site:
    """A part of the reply's K/V. `None` means every layer, or every K/V head."""

    family: str
    layers: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    kv: str = "both"
    tokens: str = "reply"

    @property
    def name(self) -> str:
        parts = [
            f"{key} {_ranges(at)}" for key, at in (("layers", self.layers), ("heads", self.heads)) if at is not None
        ]
        parts += [value for value in (self.kv, self.tokens) if value not in ("both", "reply")]
        return ", ".join(parts) or "everything"

    def cell(self, direction: str) -> SiteCell:
        return SiteCell(f"{direction}: {self.name}", "edited", "original", self, direction)


@dataclass(frozen=True)
class SiteCell(Cell):
    """One of off_cached and off_recomputed, with a site's K/V taken from the other by cache surgery."""

    site: Site
    direction: str

    def state(self, item: Item, chat: Chat, turn: Ids, thinking: bool = False) -> State:
        reply = len(item.reply_ids)
        offset, length = {
            "reply": (0, reply),
            "first_3": (0, min(3, reply)),
            "last_3": (max(0, reply - 3), min(3, reply)),
            "first_half": (0, reply // 2),
            "second_half": (reply // 2, reply - reply // 2),
            "end_of_turn": (reply, 1),
        }[self.site.tokens]
        cells = (OFF_RECOMPUTED, OFF_CACHED) if self.direction == DIRECTIONS[0] else (OFF_CACHED, OFF_RECOMPUTED)
        base, other = (cell.state(item, chat, turn[:1]) for cell in cells)
        start = len(base.ids) - 1 - reply + offset
        part = Part(self.site.layers, self.site.heads, self.site.kv != "values", self.site.kv != "keys")
        frozen = base.overlaid(Span(start, length, base, start)) if self.site.tokens == "end_of_turn" else base
        return frozen.overlaid(Span(start, length, other, start, part)).then(turn[1:])


def choose_sites(
    families: Sequence[str],
    shape: tuple[int, int],
    layers: Sequence[int] = (),
    heads: Sequence[int] = (),
    widths: Sequence[int] = (),
) -> list[Site]:
    """The sites of each family, within `layers` and `heads`. `shape` is the model's (layers, K/V heads)."""
    for what, chosen, count in (("Layer", layers, shape[0]), ("K/V head", heads, shape[1])):
        if outside := [index for index in chosen if not 0 <= index < count]:
            raise KvspliceError(f"{what} {outside[0]} is out of range: this model has 0 to {count - 1}.")
    within = Site("", tuple(sorted(set(layers))) or None, tuple(sorted(set(heads))) or None)
    depth = within.layers or tuple(range(shape[0]))
    if wrong := [width for width in widths if not 1 <= width <= len(depth)]:
        raise KvspliceError(f"A band cannot be {wrong[0]} layers wide: the sweep covers {len(depth)}.")
    changes: dict[str, list[dict[str, Any]]] = {
        "layers": [{"layers": band} for band in _bands(depth, widths)],
        "kv": [{"kv": kv} for kv in ("keys", "values")],
        "tokens": [{"tokens": part} for part in TOKEN_PARTS],
        "heads": [{"heads": (head,)} for head in within.heads or range(shape[1])],
    }
    return [
        replace(within, family=family, **change) for family in dict.fromkeys(families) for change in changes[family]
    ]


def sweep_design(probe: Probe, sites: Sequence[Site]) -> tuple[ProbedCell, ...]:
    return cross((OFF_CACHED, OFF_RECOMPUTED, *(site.cell(way) for site in sites for way in DIRECTIONS)), probe)


def analyse_sweep(analysis: Analysis, probe: Probe, sites: Sequence[Site]) -> dict[str, Any]:
    """Each site's share of the full effect: how much it brings in, or how much its refresh takes away."""
    full = analysis.gap(probe, OFF_CACHED, OFF_RECOMPUTED)
    effects = {
        DIRECTIONS[0]: {site: analysis.gap(probe, site.cell(DIRECTIONS[0]), OFF_RECOMPUTED) for site in sites},
        DIRECTIONS[1]: {site: analysis.gap(probe, OFF_CACHED, site.cell(DIRECTIONS[1])) for site in sites},
    }
    masses = [analysis.field("mass", probe, cell) for cell in (OFF_CACHED, OFF_RECOMPUTED)]
    return {
        "full_effect": asdict(mean(full, analysis.triads)),
        "mass": min(float(np.median(mass)) for mass in masses) if analysis.items else None,
        "sites": [
            {
                "name": site.name,
                **asdict(site),
                **{way: asdict(share(effects[way][site], full, analysis.triads)) for way in DIRECTIONS},
            }
            for site in sites
        ],
        "smallest_band": {way: _smallest_band(analysis, effects[way], full) for way in DIRECTIONS},
    }


def _smallest_band(analysis: Analysis, effects: dict[Site, Values], full: Values) -> dict[str, Any] | None:
    """Chosen on the even triads and tested on the odd ones, so that the choice cannot flatter its test."""
    even = analysis.triads % 2 == 0
    # Bands compete only with bands over the same heads.
    head_sets = [site.heads for site in effects if site.family == "layers"]
    heads = None if None in head_sets else next(iter(head_sets), None)
    found = {
        site: estimate
        for site, effect in effects.items()
        if site.family == "layers"
        and site.heads == heads
        and ((estimate := share(np.where(even, effect, np.nan), full, analysis.triads)).value or 0) > MOST
    }
    if not found:
        return None
    best = min(found, key=lambda site: (len(site.layers or ()), -(found[site].value or 0)))
    held_out = share(np.where(even, np.nan, effects[best]), full, analysis.triads)
    return {
        "name": best.name,
        "chosen_on": asdict(found[best]),
        "held_out": asdict(held_out),
        "confirmed": held_out.lo is not None and held_out.lo > MOST,
    }


def _bands(depth: tuple[int, ...], widths: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Bands of each width that overlap by half, the last one ending on the last layer."""
    for width in sorted(set(widths) or {1, *(max(1, len(depth) // part) for part in (6, 3, 2))}):
        last = len(depth) - width
        yield from (depth[start : start + width] for start in sorted({*range(0, last, max(1, width // 2)), last}))


def _ranges(indices: tuple[int, ...]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return "+".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)) or "none"
