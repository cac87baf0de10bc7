"""Sweeps: splice only part of the reply's K/V, and see what share of the effect it carries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvsplice.beds.core.bed import ProbedCell, cross
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED, Cell
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.items.item import ChatTokens
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.states import Ids, Part, Readers, Span, State

FAMILIES = ("layers", "kv", "tokens", "heads", "dose", "readers", "memory")
DIRECTIONS = ("stale_into_fresh", "fresh_into_stale")
TOKEN_PARTS = ("first_3", "last_3", "first_half", "second_half", "end_of_turn")
DOSE_STEPS = 8
# By a site's `kv`: whether it takes in keys, values, and what a hybrid's tokens write to its recurrent layers.
_TENSORS = {
    "both": (True, True, True),
    "keys": (True, False, False),
    "values": (False, True, False),
    "attention K/V": (True, True, False),
    "recurrent state": (False, False, True),
}


@dataclass(frozen=True)
class Site:
    """A part of the reply's K/V. `None` means every layer, or every K/V head.

    A `dose` is how far the part moves towards the other cell. In the family `readers`, only query heads read the
    other cell's K/V: the `reader`, which is a layer and a head, or else all of those in `layers`.
    """

    family: str
    layers: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    kv: str = "both"
    tokens: str = "reply"
    dose: float | None = None
    reader: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        parts = [
            f"{key} {_ranges(at)}" for key, at in (("layers", self.layers), ("heads", self.heads)) if at is not None
        ]
        parts += [value for value in (self.kv, self.tokens) if value not in ("both", "reply")]
        if self.dose is not None:
            parts.append(f"dose {self.dose:.4g}")
        if self.family == "readers":
            parts.append(f"read by head {self.reader[1]}" if self.reader else "read by all heads")
        return ", ".join(parts) or "everything"

    def cell(self, direction: str) -> SiteCell:
        return SiteCell(f"{direction}: {self.name}", "edited", "original", self, direction)


@dataclass(frozen=True)
class SiteCell(Cell):
    """One of off_cached and off_recomputed, with a site's K/V taken from the other by cache surgery."""

    site: Site
    direction: str

    def state(self, tokens: ChatTokens, turn: Ids) -> State:
        reply = len(tokens.item.reply_ids)
        offset, length = {
            "reply": (0, reply),
            "first_3": (0, min(3, reply)),
            "last_3": (max(0, reply - 3), min(3, reply)),
            "first_half": (0, reply // 2),
            "second_half": (reply // 2, reply - reply // 2),
            "end_of_turn": (reply, 1),
        }[self.site.tokens]
        cells = (OFF_RECOMPUTED, OFF_CACHED) if self.direction == DIRECTIONS[0] else (OFF_CACHED, OFF_RECOMPUTED)
        base, other = (cell.state(tokens, turn[:1]) for cell in cells)
        start = len(base.ids) - 1 - reply + offset
        keys, values, recurrent = _TENSORS[self.site.kv]
        share = 1.0 if self.site.dose is None else self.site.dose
        part = Part(self.site.layers, self.site.heads, keys, values, share, recurrent)
        frozen = base.overlaid(Span(start, length, base, start)) if self.site.tokens == "end_of_turn" else base
        spliced = frozen.overlaid(Span(start, length, other, start, part))
        if self.site.family == "readers":
            heads = (
                self.site.reader[1:] if self.site.reader else tuple(range(tokens.chat.checkpoint.architecture.heads))
            )
            spliced = replace(base, readers=Readers(start, length, spliced, heads))
        return spliced.then(turn[1:])


def choose_sites(
    families: Sequence[str],
    shape: tuple[int, int],
    layers: Sequence[int] = (),
    heads: Sequence[int] = (),
    widths: Sequence[int] = (),
    *,
    steps: int = DOSE_STEPS,
    query_heads: int = 0,
    hybrid: Architecture | None = None,
) -> list[Site]:
    """The sites of each family, within `layers` and `heads`. `shape` is the model's (layers, K/V heads).

    `hybrid` is the model, if it has recurrent layers.
    """
    for what, chosen, count in (("Layer", layers, shape[0]), ("K/V head", heads, shape[1])):
        if outside := [index for index in chosen if not 0 <= index < count]:
            raise KvspliceError(f"{what} {outside[0]} is out of range: this model has 0 to {count - 1}.")
    within = Site("", tuple(sorted(set(layers))) or None, tuple(sorted(set(heads))) or None)
    depth = attending = within.layers or tuple(range(shape[0]))
    if hybrid:
        attending = tuple(layer for layer in depth if layer in hybrid.kv_layers)
        if heads or {"kv", "heads", "readers", "memory"} & {*families}:
            hybrid.require_kv(depth)
        # A layer that keeps nothing would seem to carry none of the effect.
        depth = attending if heads else tuple(layer for layer in depth if layer in hybrid.keeping_layers)
        if not depth:
            raise KvspliceError("None of these layers keeps keys and values, or a recurrent state.")
    if "memory" in families and (heads or not hybrid or hybrid.mixers.keys().isdisjoint(depth)):
        cause = "this model has none" if not hybrid else "they have no heads" if heads else "--layers names none"
        raise KvspliceError(f"A sweep over memory needs recurrent layers, and {cause}.")
    if wrong := [width for width in widths if not 1 <= width <= len(depth)]:
        raise KvspliceError(f"A band cannot be {wrong[0]} layers wide: the sweep covers {len(depth)}.")
    changes: dict[str, list[dict[str, Any]]] = {
        "layers": [{"layers": band} for band in _bands(depth, widths)],
        "kv": [{"kv": kv} for kv in ("keys", "values")],
        "tokens": [{"tokens": part} for part in TOKEN_PARTS],
        "heads": [{"heads": (head,)} for head in within.heads or range(shape[1])],
        "dose": [{"dose": step / steps} for step in range(steps + 1)],
        "readers": [{}, *({"layers": (n,), "reader": (n, head)} for n in attending for head in range(query_heads))],
        "memory": [{"kv": kv} for kv in ("attention K/V", "recurrent state")],
    }
    return [
        replace(within, family=family, **change) for family in dict.fromkeys(families) for change in changes[family]
    ]


def sweep_design(probe: Probe, sites: Sequence[Site]) -> tuple[ProbedCell, ...]:
    return cross((OFF_CACHED, OFF_RECOMPUTED, *(site.cell(way) for site in sites for way in DIRECTIONS)), probe)


def _bands(depth: tuple[int, ...], widths: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Bands of each width that overlap by half, the last one ending on the last layer."""
    for width in sorted(set(widths) or {1, *(max(1, len(depth) // part) for part in (6, 3, 2))}):
        last = len(depth) - width
        yield from (depth[start : start + width] for start in sorted({*range(0, last, max(1, width // 2)), last}))


def _ranges(indices: tuple[int, ...]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return "+".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)) or "none"
