from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from kvsplice.beds.sweep import DIRECTIONS, choose_sites

from kvsplice.report.sweep_plots import sweep_plots
from kvsplice.store.manifest import SweepRecord
from kvsplice.study.documents.sweeps import sweep_sentences
from kvsplice.study.sweeps import sweep_result
from tests.analysis.synthetic import build_run

SITES = choose_sites(["layers"], (12, 2))


def swept(carriers):
    """`carriers(item index)` are the layers that share that item's effect of 10 nats equally."""

    def answer(site, start, sign):
        return lambda index, order: start + sign * 10 * len(carriers(index) & {*site.layers}) / len(carriers(index))

    fit = {"off_cached": 6, "off_recomputed": -4}
    for site in SITES:
        fit |= {site.cell(DIRECTIONS[0]).name: answer(site, -4, 1), site.cell(DIRECTIONS[1]).name: answer(site, 6, -1)}
    record = SweepRecord(probe="fit", readout="letters", items=30, sites=SITES)
    return sweep_result(build_run("fit", record.design, {"fit": fit}, 30), "fit", record)


def test_shares_and_the_smallest_band():
    result = swept(lambda index: {4, 5, 6}).model_dump()
    shares = {site["name"]: [site[way]["value"] for way in DIRECTIONS] for site in result["sites"]}
    assert shares["layers 5"] == pytest.approx([1 / 3] * 2)
    assert shares["layers 8-11"] == pytest.approx([0, 0], abs=1e-9)
    assert [(band["name"], band["confirmed"]) for band in result["smallest_band"].values()] == [
        ("layers 4-5", True)
    ] * 2


def test_the_heat_map_draws_each_band_over_its_layers():
    run = SimpleNamespace(label="synthetic", sweeps={"fit": swept(lambda index: {5})})
    plots = {plot.name: plot.figure for plot in sweep_plots(run)}
    drawn = plots["sweep-fit-map"].axes[0].images[0].get_array().filled(np.nan)
    for site, row in zip(SITES, drawn, strict=True):
        expected = [float(5 in site.layers) if layer in site.layers else np.nan for layer in range(12)]
        assert row == pytest.approx(expected, abs=1e-9, nan_ok=True)


def test_a_band_found_on_half_the_triads_can_fail_on_the_rest():
    band = swept(lambda index: {9 if index // 3 % 2 else 2}).smallest_band[DIRECTIONS[0]]
    assert (band.name, band.confirmed) == ("layers 2", False)


def test_readers_are_ranked_on_half_the_triads_and_tested_on_the_rest():
    sites = choose_sites(["readers"], (2, 1), query_heads=3)
    # Nats of a full effect of 10, on the even and on the odd triads.
    nats = {None: (10, 10), (0, 1): (3, 3), (1, 2): (5, 0), (1, 0): (0, 9), (0, 0): (-6, -6)}
    fit = {"off_cached": 10, "off_recomputed": 0}
    for site in sites:
        halves = nats.get(site.reader, (0, 0))
        fit[site.cell(DIRECTIONS[0]).name] = lambda index, order, halves=halves: halves[index // 3 % 2]
        fit[site.cell(DIRECTIONS[1]).name] = 10
    record = SweepRecord(probe="fit", readout="letters", items=12, sites=sites)
    result = sweep_result(build_run("fit", record.design, {"fit": fit}, 12, noise=0), "fit", record)
    assert sweep_sentences(result)[2:] == [
        "Single heads were tried only in layers 0-1, on 12 items.",
        "Strongest readers, stale into fresh: "
        "layers 1, read by head 2 (0.50 on the 6 items that chose it, 0.00 [0.00, 0.00] on 6 held out); "
        "layers 0, read by head 1 (0.30 on the 6 items that chose it, 0.30 [0.30, 0.30] on 6 held out).",
    ]


@pytest.mark.parametrize("depth", [1, 5, 24, 36])
def test_each_width_covers_every_layer(depth):
    sites = choose_sites(["layers"], (depth, 1))
    for width in {len(site.layers) for site in sites}:
        assert {layer for site in sites if len(site.layers) == width for layer in site.layers} == set(range(depth))


def test_a_sweep_without_a_finding_shows_the_interval_that_says_so_and_names_no_band():
    result = swept(lambda index: {4})
    doubtful = replace(result.full_effect, triad_lo=-1.0, triad_hi=12.0)
    said = " ".join(sweep_sentences(result.model_copy(update={"full_effect": doubtful, "warnings": ["Touches 0."]})))
    assert "[-1.00, 12.00]" in said
    assert "Smallest band" in " ".join(sweep_sentences(result))
    assert "Smallest band" not in said
