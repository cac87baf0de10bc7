"""Figures of effect maps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from kvsplice.report.contents import Contents
from kvsplice.report.markup import address
from kvsplice.report.style import BLUE, GREY, RED, Plot, panels, values_of
from kvsplice.study.results import MapResult

_EFFECT = "effect on the log-odds (nats)"
_AXIS_NAMES = {"head": "K/V head", "kv": "keys or values"}
_MOST_LABELS = 60


def draw_map(axes: Axes, frame: pd.DataFrame, by: Sequence[str], tokens: Mapping[int, str]) -> None:
    """`by` names one or two of the frame's columns. Positions run along the bottom, under their `tokens`."""
    *down, across = sorted(by, key=lambda name: name == "position")
    if down:
        table = frame.pivot_table("effect", down[0], across)
        # Centred on no effect, since a part can work against the whole.
        reach = frame.effect.abs().max() or 1
        image = axes.imshow(table, aspect="auto", cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest")
        # A part that the frame lacks must not look like one without an effect.
        axes.set_facecolor(GREY)
        axes.figure.colorbar(image, ax=axes, label=_EFFECT)
        axes.set_yticks(*_ticks(list(table.index), {}, _MOST_LABELS // 3))
        axes.set_ylabel(_AXIS_NAMES.get(down[0], down[0]))
        values = list(table.columns)
    else:
        ordered = frame.sort_values(across)
        values = list(ordered[across])
        axes.bar(range(len(values)), ordered.effect, color=BLUE)
        axes.axhline(0, color=GREY, linewidth=0.7)
        axes.set_ylabel(_EFFECT)
    texts = tokens if across == "position" else {}
    places, labels = _ticks(values, texts, _MOST_LABELS if texts else _MOST_LABELS // 3)
    axes.set_xticks(places, labels, rotation=90 if texts else 0, parse_math=False)
    axes.set_xlabel(_AXIS_NAMES.get(across, across))


def map_plots(contents: Contents) -> Iterator[Plot]:
    for name, sweep in contents.sweeps.items():
        for number, result in enumerate((result for result in sweep.maps if result.n), 1):
            title = f"Effect on {name} of {contents.label}, by {result.name}, n = {result.n} (exploratory)"
            figure, ((axes,),) = panels(title + (", only a part" if sweep.part else ""), 1, 1, 9, 3.6)
            caption = _draw_stored(axes, result)
            if warnings := [*sweep.warnings, *result.warnings]:
                figure.supxlabel(" ".join(warnings), color=RED, wrap=True)
            yield Plot(address("sweep", name), f"sweep-{name}-effects-{number}", caption, figure)


def _draw_stored(axes: Axes, result: MapResult) -> str:
    """Gives the caption."""
    frame = pd.DataFrame([{**part.place, "effect": part.effect.value} for part in result.parts])
    shown, others = result.by[:2], result.by[2:]
    draw_map(axes, frame.groupby(shown)[["effect"]].sum().reset_index(), shown, {})
    caption = "The mean effect of making one part of the reply's cache stale. Positions count from the reply's start."
    if len(shown) == 1:
        effects = [part.effect for part in sorted(result.parts, key=lambda part: part.place[shown[0]])]
        axes.errorbar(range(len(effects)), *values_of(effects), fmt="none", ecolor="black", elinewidth=0.8)
        return f"{caption} Bars are 95% item intervals."
    return f"{caption} The effects are added up over {' and '.join(others)}." if others else caption


def _ticks(values: Sequence[Any], texts: Mapping[int, str], most: int) -> tuple[list[int], list[str]]:
    places = list(range(0, len(values), -(-len(values) // most)))
    return places, [f"{texts[values[place]]!r} {values[place]}" if texts else str(values[place]) for place in places]
