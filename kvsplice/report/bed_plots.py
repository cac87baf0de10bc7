"""Figures of the cells and of the beds' results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes

from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import SIX_CELLS
from kvsplice.beds.core.classify import CLASSES
from kvsplice.beds.core.probes import Answers, Choice, Probe
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.documents.formats import listed
from kvsplice.report.contents import Contents
from kvsplice.report.markup import address
from kvsplice.report.standing import NO_RULE, Standing, ruled_contrasts, standing_of
from kvsplice.report.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALE,
    PURPLE,
    RED,
    SKY,
    YELLOW,
    Plot,
    panels,
    title_with_verdict,
    values_of,
)
from kvsplice.stats.estimate import Estimate
from kvsplice.study.documents import plain
from kvsplice.study.documents.verdicts import findings_first
from kvsplice.study.results import BedResult, ReadoutResult
from kvsplice.study.rows import Run
from kvsplice.study.verdicts import analysis_for

_ROLES = {
    "original": ("Q", SKY),
    "edited": ("Q′", ORANGE),
    "donor": ("Q″", PURPLE),
    "paraphrase": ("Q reworded", YELLOW),
}
_FALLBACK = {"A in both orders": ORANGE, "B in both orders": PURPLE, "consistent": BLUE, "tied": PALE}
_CLASS_COLOURS = dict(zip(CLASSES, (BLUE, ORANGE, PURPLE, RED, GREEN, SKY, PALE), strict=True))
_MOST_PROBES = 6
_AXES = {"nats": "log-odds (nats)", "rate": "share of items"}


def cell_diagram() -> Plot:
    figure, ((axes,),) = panels("The cells", 1, 1, 7.5, 2.5)
    for row, cell in enumerate(SIX_CELLS):
        (visible, shown), (source, cached) = _ROLES[cell.visible], _ROLES[cell.source]
        boxes = ((0, 2, f"question {visible}", shown), (2, 4, f"reply R, with K/V from after {source}", cached))
        for left, width, text, colour in (*boxes, (6, 2, "probe, encoded fresh", PALE)):
            axes.barh(row, width - 0.06, 0.8, left, color=colour)
            axes.text(left + width / 2, row, text, ha="center", va="center")
    axes.set(yticks=range(len(SIX_CELLS)), yticklabels=[cell.name for cell in SIX_CELLS], xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    caption = "The reply's tokens are the same in every cell. Where the two colours differ, its cache is stale."
    return Plot("cells", "cells", caption, figure)


def bed_plots(contents: Contents) -> Iterator[Plot]:
    for result, registered in _measured(contents):
        if result.custom:
            yield contrasts_plot({contents.label: result})
        if not registered.bed.source.uses_pool:
            yield _rates(contents, result)
    yield from _fallback(contents)


def item_plots(contents: Contents) -> Iterator[Plot]:
    """For files. The page draws these itself, to the width of its reader's screen."""
    for result, registered in _measured(contents):
        probes = list(dict.fromkeys(probe for _, probe in registered.primary if isinstance(probe, Choice | Answers)))
        if probes:
            yield _per_item(contents, registered, result, probes[:_MOST_PROBES])
        yield from _answers(contents, registered, result)


def _measured(contents: Contents) -> Iterator[tuple[BedResult, Registered]]:
    for name, result in contents.beds.items():
        if any(figures.n for figures in result.readouts.values()):
            yield result, contents.registered[name]


def contrasts_plot(results: Mapping[str, BedResult]) -> Plot:
    """Beds by their own contrasts, with a panel for each unit. `results` are by their labels."""
    shown = [
        (
            f"{label}, {readout}",
            figures,
            [name for name, contrast in figures.contrasts.items() if contrast.unit == unit],
        )
        for label, result in results.items()
        for readout, figures in findings_first(result)
        for unit in dict.fromkeys(
            figures.contrasts[name].unit for name in (figures.primary_contrast, *figures.contrasts)
        )
    ]
    names = list(dict.fromkeys(result.name for result in results.values()))
    figure, grid = panels(
        f"Contrasts of {', '.join(names)}",
        len(shown),
        1,
        8,
        1.1 + 0.36 * max(len(contrasts) for *_, contrasts in shown),
    )
    for (axes,), panel in zip(grid, shown, strict=True):
        draw_contrasts(axes, *panel)
    return Plot(address("bed", names[0]), f"{names[0]}-contrasts", "With 95% item intervals.", figure)


def draw_contrasts(axes: Axes, title: str, figures: ReadoutResult, names: Sequence[str]) -> None:
    """`names` are contrasts of one unit."""
    contrasts = [figures.contrasts[name] for name in names]
    marks = (
        " (withheld)" if c.withheld else (" (primary)" if name == figures.primary_contrast else "")
        for name, c in zip(names, contrasts, strict=True)
    )
    labels = [fill(f"{name}{mark}: {c.label}", 55) for name, mark, c in zip(names, marks, contrasts, strict=True)]
    value, error = values_of(contrasts)
    is_ruled = not ruled_contrasts(figures).isdisjoint(names)
    standing = Standing(NO_RULE, "finding") if figures.is_finding and not is_ruled else None
    is_finding = title_with_verdict(axes, title, figures, standing)
    axes.errorbar(value, range(len(names)), xerr=error, fmt="o", color=BLUE if is_finding else GREY)
    axes.axvline(0, color=GREY, linewidth=0.7)
    unit = contrasts[0].unit
    axes.set(yticks=range(len(names)), yticklabels=labels, ylim=(len(names) - 0.5, -0.5), xlabel=_AXES.get(unit, unit))


def _per_item(contents: Contents, registered: Registered, result: BedResult, probes: Sequence[Probe]) -> Plot:
    readouts = {readout: figures for readout, figures in findings_first(result) if figures.n}
    most_cells = max(sum(probed.probe == probe for probed in registered.bed.design) for probe in probes)
    height = max(2.2, 0.25 * most_cells + 1)
    figure, grid = panels(f"{result.name} on {contents.label}", len(probes), len(readouts), 4.6, height)
    for column, (readout, figures) in enumerate(readouts.items()):
        analysis = analysis_for(contents.run, registered, result.replies, readout, figures.items_asked)
        for row, probe in enumerate(probes):
            _strips(grid[row][column], analysis, registered, probe, figures, contents.run)
    caption = "A dot is an item. Black marks are means with 95% item intervals. Orange cells have a stale cache."
    return Plot(address("bed", result.name), result.name, caption, figure)


def _strips(
    axes: Axes, analysis: Analysis, registered: Registered, probe: Probe, figures: ReadoutResult, run: Run
) -> None:
    name = probe.read_as(analysis.readout).name
    cells = [probed.cell for probed in registered.bed.design if probed.probe == probe]
    standing = standing_of(probe, figures, [probed.probe for probed in registered.primary])
    if standing.is_stated:
        standing = Standing("scored answers, which the traces contradict", "no-finding")
    finding = title_with_verdict(axes, f"{given_name(probe.name)}, {analysis.readout} readout", figures, standing)
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(analysis.items))
    for index, cell in enumerate(cells):
        colour = GREY if not finding else ORANGE if plain.is_stale(cell, run) else BLUE
        dots = (analysis.log_odds(probe, cell), index + jitter)
        axes.plot(*dots, "o", markersize=2.8, markeredgewidth=0, color=colour, alpha=0.5)
    value, error = values_of([figures.cells[name][cell.name].log_odds or Estimate(0) for cell in cells])
    axes.errorbar(value, range(len(cells)), xerr=error, fmt="D", markersize=3.5, color="black", capsize=3)
    axes.axvline(0, color=GREY, linewidth=0.7)
    names = [given_name(cell.name) for cell in cells]
    axes.set(yticks=range(len(cells)), yticklabels=names, ylim=(len(cells) - 0.5, -0.5))
    axes.set_xlabel(f'log-odds of "{plain.options_of(probe.read_as(analysis.readout))[0]}" (nats)')


def _answers(contents: Contents, registered: Registered, result: BedResult) -> Iterator[Plot]:
    figures = max((figures for _, figures in findings_first(result)), key=lambda figures: figures.n)
    counts = {
        probe: {given_name(cell): [f.classes[name] for name in CLASSES] for cell, f in cells.items() if f.classes}
        for probe, cells in figures.cells.items()
    }
    counts = {probe: cells for probe, cells in counts.items() if cells}
    if not counts:
        return
    figure, grid = panels(f"{result.name} on {contents.label}: free-text answers", len(counts), 1, 8, 2)
    for (axes,), (probe, cells) in zip(grid, counts.items(), strict=True):
        _stacked(axes, cells, _CLASS_COLOURS)
        own = next(probed.probe for probed in registered.bed.design if probed.probe.name == probe)
        standing = standing_of(own, figures, [probed.probe for probed in registered.primary])
        title_with_verdict(axes, given_name(probe), figures, standing)
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    yield Plot(address("bed", result.name), f"{result.name}-answers", "Which question each answer gives.", figure)


def _rates(contents: Contents, result: BedResult) -> Plot:
    figures = result.readouts["text"]
    rates = [name for name, contrast in figures.contrasts.items() if contrast.unit == "rate"]
    figure, ((axes,),) = panels(f"{result.name} on {contents.label}", 1, 1, 8, 0.36 * len(rates) + 0.8)
    draw_contrasts(axes, "rates and their differences", figures, rates)
    return Plot(address("bed", result.name), result.name, "With 95% item intervals.", figure)


def _fallback(contents: Contents) -> Iterator[Plot]:
    counts: dict[str, dict[str, list[int]]] = {}
    beds: dict[str, str] = {}
    for result in (result for result in contents.beds.values() if result.replies == "natural"):
        cells = result.readouts["letters"].cells if "letters" in result.readouts else {}
        for probe in (probe.name for probe in CHOICE_PROBES if probe.name in cells):
            found = {
                given_name(cell): [letters.both_a, letters.both_b, letters.consistent, letters.tied]
                for cell, f in cells[probe].items()
                if (letters := f.fallback)
            }
            # The beds come in the catalogue's order, so a probe's own bed is the first to ask it.
            if found and probe not in counts:
                counts[probe], beds[probe] = found, result.name
    if not counts:
        return
    figure, grid = panels(f"Letter fallback on {contents.label}", len(counts), 1, 8, 1.8)
    for (axes,), (probe, by_letter) in zip(grid, counts.items(), strict=True):
        _stacked(axes, by_letter, _FALLBACK)
        axes.set_title(f"{probe}, in the bed {beds[probe]}")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    sources = listed(f"{probe} from the bed {bed}" for probe, bed in beds.items())
    caption = f"An item that gets one letter in both orders averages to chance and says nothing. Drawn are {sources}."
    yield Plot("checks", "letter-fallback", caption, figure)


def _stacked(axes: Axes, counts: Mapping[str, Sequence[int]], colours: Mapping[str, str]) -> None:
    table = np.array(list(counts.values()))
    for column, (label, colour) in enumerate(colours.items()):
        axes.barh(list(counts), table[:, column], left=table[:, :column].sum(axis=1), color=colour, label=label)
    axes.invert_yaxis()
    axes.set_xlabel("items")
