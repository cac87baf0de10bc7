"""Figures of sweeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from kvsplice.beds.sweep import DIRECTIONS, Site
from kvsplice.report.contents import Contents
from kvsplice.report.markup import address
from kvsplice.report.style import BLUE, GREY, PALE, RED, SERIES, Plot, panels, values_of
from kvsplice.study.documents.sweeps import items_of
from kvsplice.study.results import SiteShares

_TITLES = dict(zip(DIRECTIONS, ("stale into fresh: share carried", "fresh into stale: share removed"), strict=True))


def sweep_plots(contents: Contents) -> Iterator[Plot]:
    for name, sweep in contents.sweeps.items():
        if all(site.share(way).value is None for site in sweep.sites for way in DIRECTIONS):
            continue
        title = partial(_title, name, contents.label)
        bands: dict[int, list[SiteShares]] = defaultdict(list)
        # A band that is kept to some heads is another quantity than the curve's, so it goes among the parts.
        whole = [site for site in sweep.sites if site.family == "layers" and site.heads is None]
        for site in sorted(whole, key=lambda site: (len(site.layers or ()), site.layers)):
            bands[len(site.layers or ())].append(site)
        doses = [site for site in sweep.sites if site.dose is not None]
        readers = [site for site in sweep.sites if site.reader]
        parts = [site for site in sweep.sites if site not in whole and site.dose is None and not site.reader]
        plots = [draw(title(whole), name, bands) for draw in (_curves, _heat_map)] if bands else []
        drawings = ((_dose_curve, doses), (_head_map, readers), (_parts, parts))
        for plot in plots + [draw(title(sites), name, sites) for draw, sites in drawings if sites]:
            if sweep.warnings or not sweep.checks.passed:
                plot.figure.supxlabel(" ".join(sweep.warnings) or "INVALID: a splice check failed.", color=RED)
            if sweep.part:
                plot.figure.suptitle(f"{plot.figure.get_suptitle()}, only a part")
            yield plot


def _title(name: str, model: str, sites: list[SiteShares]) -> str:
    return f"Sweep of {name} on {model}, n = {items_of(sites)} (exploratory)"


def _curves(title: str, name: str, bands: dict[int, list[SiteShares]]) -> Plot:
    figure, (row,) = panels(title, 1, 2, 4.6, 2.9, sharey=True)
    for axes, way in zip(row, DIRECTIONS, strict=True):
        for (width, sites), colour, marker in zip(bands.items(), cycle(SERIES), cycle("os^Dv"), strict=False):
            value, error = values_of([site.share(way) for site in sites])
            centres = [np.mean(site.layers or ()) for site in sites]
            axes.errorbar(centres, value, error, color=colour, marker=marker, markersize=4, label=f"{width} wide")
        axes.axhline(0, color=GREY, linewidth=0.7)
        axes.axhline(1, color=GREY, linewidth=0.7, linestyle=":")
        axes.set(title=_TITLES[way], xlabel="the band's middle layer")
    row[0].set_ylabel("share of the full effect")
    row[1].legend()
    return Plot(address("sweep", name), f"sweep-{name}-layers", "By band of layers, with 95% item intervals.", figure)


def _heat_map(title: str, name: str, bands: dict[int, list[SiteShares]]) -> Plot:
    sites = [site for group in bands.values() for site in group]
    depth = 1 + max(layer for site in sites for layer in site.layers or ())
    figure, (row,) = panels(title, 1, 2, 4.6, 0.16 * len(sites) + 0.9, sharey=True)
    for axes, way in zip(row, DIRECTIONS, strict=True):
        shares = np.full((len(sites), depth), np.nan)
        for index, site in enumerate(sites):
            shares[index, list(site.layers or ())] = site.share(way).value
        image = axes.imshow(shares, aspect="auto", cmap="cividis", vmin=0, vmax=1, interpolation="nearest")
        _label_sites(axes, sites)
        axes.set(title=_TITLES[way], xlabel="layer")
    figure.colorbar(image, ax=row, label="share of the full effect", extend="both")
    return Plot(address("sweep", name), f"sweep-{name}-map", "Each band, drawn over the layers that it covers.", figure)


def _dose_curve(title: str, name: str, sites: list[SiteShares]) -> Plot:
    figure, (row,) = panels(title, 1, 2, 4.6, 2.9, sharey=True)
    for axes, way in zip(row, DIRECTIONS, strict=True):
        for (within, group), colour in zip(_by_extent(sites).items(), cycle(SERIES), strict=False):
            ordered = sorted(group, key=lambda site: site.dose or 0)
            value, error = values_of([site.share(way) for site in ordered])
            axes.errorbar([site.dose or 0 for site in ordered], value, error, color=colour, marker="o", label=within)
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.7, linestyle=":")
        axes.set(title=_TITLES[way], xlabel="dose: how far the keys and values are moved")
    row[0].set_ylabel("share of the full effect")
    row[1].legend()
    caption = "The effect as one cache is mixed into the other, with 95% item intervals. The dotted line is linear."
    return Plot(address("sweep", name), f"sweep-{name}-dose", caption, figure)


def _head_map(title: str, name: str, sites: list[SiteShares]) -> Plot:
    readers = np.array([site.reader for site in sites])
    layers, heads = readers.max(axis=0) + 1
    first, groups = readers[:, 0].min(), _by_extent(sites)
    figure, grid = panels(title, len(groups), 2, 4.6, min(6, 0.12 * (layers - first) + 1.6), sharey=True)
    # One scale for every panel, centred on no effect, since a head can work against the whole.
    reach = max(abs(site.share(way).value or 0) for site in sites for way in DIRECTIONS) or 1
    for row, (within, group) in zip(grid, groups.items(), strict=True):
        for axes, way in zip(row, DIRECTIONS, strict=True):
            shares = np.full((layers, heads), np.nan)
            for site in group:
                shares[site.reader] = site.share(way).value
            image = axes.imshow(shares, aspect="auto", cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest")
            heading = _TITLES[way] + (f"\n{within}" if within != Site("").name else "")
            axes.set(title=heading, xlabel="query head", facecolor=GREY, ylim=(layers - 0.5, first - 0.5))
            axes.locator_params(integer=True)
        row[0].set_ylabel("layer")
    figure.colorbar(image, ax=figure.axes, label="share of the full effect")
    caption = "The share of the effect when one query head alone reads the other cache. Grey heads have no figure."
    return Plot(address("sweep", name), f"sweep-{name}-readers", caption, figure)


def _by_extent(sites: list[SiteShares]) -> dict[str, list[SiteShares]]:
    """Sites that are kept to other layers or K/V heads measure another quantity, so they are drawn apart."""
    groups: dict[str, list[SiteShares]] = defaultdict(list)
    for site in sites:
        groups[Site("", None if site.reader else site.layers, site.heads, site.kv, site.tokens).name].append(site)
    return groups


def _parts(title: str, name: str, sites: list[SiteShares]) -> Plot:
    figure, (row,) = panels(title, 1, 2, 4.6, 0.25 * len(sites) + 0.9, sharey=True, sharex=True)
    for axes, way in zip(row, DIRECTIONS, strict=True):
        value, error = values_of([site.share(way) for site in sites])
        axes.barh(range(len(sites)), value, xerr=error.tolist(), color=BLUE, capsize=2)
        axes.axvline(1, color=PALE)
        _label_sites(axes, sites)
        axes.set(title=_TITLES[way], xlabel="share of the full effect")
    row[0].invert_yaxis()
    return Plot(
        address("sweep", name), f"sweep-{name}-parts", "Other parts of the cache, with 95% item intervals.", figure
    )


def _label_sites(axes: Axes, sites: list[SiteShares]) -> None:
    axes.set_yticks(range(len(sites)), [site.name for site in sites], fontsize=8)
