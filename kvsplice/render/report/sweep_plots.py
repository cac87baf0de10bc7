"""Figures of sweeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from kvsplice.analysis.results import SiteShares
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.render.report.contents import Contents
from kvsplice.render.report.style import BLUE, GREY, PALE, RED, SERIES, Plot, panels, values_of

_TITLES = dict(zip(DIRECTIONS, ("stale into fresh: share carried", "fresh into stale: share removed"), strict=True))


def sweep_plots(contents: Contents) -> Iterator[Plot]:
    for name, sweep in contents.sweeps.items():
        if all(site.share(way).value is None for site in sweep.sites for way in DIRECTIONS):
            continue
        title = f"Sweep of {name} on {contents.label}, n = {sweep.n} (exploratory)"
        bands: dict[int, list[SiteShares]] = defaultdict(list)
        # A band that is kept to some heads is another quantity than the curve's, so it goes among the parts.
        whole = [site for site in sweep.sites if site.family == "layers" and site.heads is None]
        for site in sorted(whole, key=lambda site: (len(site.layers or ()), site.layers)):
            bands[len(site.layers or ())].append(site)
        parts = [site for site in sweep.sites if site not in whole]
        plots = [_curves(title, name, bands), _heat_map(title, name, bands)] if bands else []
        for plot in plots + ([_parts(title, name, parts)] if parts else []):
            if sweep.warnings or not sweep.checks.passed:
                plot.figure.supxlabel(" ".join(sweep.warnings) or "INVALID: a splice check failed.", color=RED)
            yield plot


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
    return Plot(f"sweep {name}", f"sweep-{name}-layers", "By band of layers, with 95% item intervals.", figure)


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
    return Plot(f"sweep {name}", f"sweep-{name}-map", "Each band, drawn over the layers that it covers.", figure)


def _parts(title: str, name: str, sites: list[SiteShares]) -> Plot:
    figure, (row,) = panels(title, 1, 2, 4.6, 0.25 * len(sites) + 0.9, sharey=True, sharex=True)
    for axes, way in zip(row, DIRECTIONS, strict=True):
        value, error = values_of([site.share(way) for site in sites])
        axes.barh(range(len(sites)), value, xerr=error, color=BLUE, capsize=2)
        axes.axvline(1, color=PALE)
        _label_sites(axes, sites)
        axes.set(title=_TITLES[way], xlabel="share of the full effect")
    row[0].invert_yaxis()
    return Plot(f"sweep {name}", f"sweep-{name}-parts", "Other parts of the cache, with 95% item intervals.", figure)


def _label_sites(axes: Axes, sites: list[SiteShares]) -> None:
    axes.set_yticks(range(len(sites)), [site.name for site in sites], fontsize=8)
