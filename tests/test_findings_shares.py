"""The findings' tables of shares are not generated, so each of their rows is held against the stored results."""

import json

import numpy as np
import pytest
from kvsplice.stats.ratios import share

import kvsplice
from tests.cli import ROOT

ALL = ("smollm2-1.7b", "smollm3-3b", "granite-3.3-2b")
# Per bed: the folders of its columns, and each row's contrast.
ROWS = {
    "accounts": (
        ALL,
        {
            "The reply was predictable, but misfitted": "S_primed",
            "One vector is added to a fresh cache": "S_vector",
            "It is taken from a stale cache": "S_removed",
            "A random vector is added": "S_random",
        },
    ),
    "wording": (
        ALL[1:],
        {
            "The study's wording": "S_fit",
            "Five paraphrases, pooled": "S",
            "`fit_relevant`": "S_fit_relevant",
            "`fit_asked`": "S_fit_asked",
            "`fit_match`": "S_fit_match",
            "`fit_address`": "S_fit_address",
            "`fit_satisfied`": "S_fit_satisfied",
            "After two sentences of filler": "S_fit_after_filler",
        },
    ),
    "distance": (
        ALL[1:],
        {
            "Asked about the first reply, at once": "S_0",
            "After one unrelated exchange": "S_1",
            "After three": "S_3",
        },
    ),
}


def written(number):
    return f"{number:z.2f}".replace("-", "−").replace("0.", ".", abs(number) < 1)


def with_bounds(estimate):
    return "{} [{}, {}]".format(*(written(estimate[field]) for field in ("value", "lo", "hi")))


def cell(folder, bed, name):
    result = json.loads((ROOT / "results" / folder / "verdicts" / f"{bed}.json").read_text())
    contrast = result["readouts"][result["primary_readout"]]["contrasts"][name]
    return with_bounds(contrast)


@pytest.mark.parametrize("bed", ROWS)
def test_each_row_is_the_stored_contrast(bed):
    page = (ROOT / "docs" / "findings.md").read_text().splitlines()
    folders, rows = ROWS[bed]
    expected = [
        f"| {label} | {' | '.join(cell(folder, bed, name) for folder in folders)} |" for label, name in rows.items()
    ]
    assert [row for row in expected if row not in page] == []


@pytest.mark.slow
def test_the_share_that_a_quote_leaves_follows_from_the_rows():
    cells = []
    for folder, suffix in zip(ALL, ("_words", "", ""), strict=True):
        log_odds = kvsplice.load_run(ROOT / "results" / folder).groupby(["probe", "cell", "item"]).log_odds.mean()
        quoted, plain = (
            log_odds[probe + suffix]["off_cached"] - log_odds[probe + suffix]["off_recomputed"]
            for probe in ("fit_visible", "fit")
        )
        cells.append(with_bounds(vars(share(quoted.to_numpy(), plain[quoted.index].to_numpy(), np.arange(60) // 3))))
    assert f"the visible question | {' | '.join(cells)} |" in (ROOT / "docs" / "findings.md").read_text()


def reader_rows():
    for folder, label in (("smollm3-3b", "SmolLM3"), ("granite-3.3-2b", "Granite")):
        sweep = json.loads((ROOT / "results" / folder / "sweeps" / "fit.json").read_text())
        heads = {site["name"]: site["reader"] for site in sweep["sites"]}
        for way, what in (("stale_into_fresh", "carried"), ("fresh_into_stale", "removed")):
            cells = [
                "layer {}, head {}: {}".format(*heads[reader["name"]], with_bounds(reader["held_out"]))
                for reader in sweep["strongest_readers"][way]
            ]
            yield f"| {label}, {what} | {' | '.join(cells)} |"


def test_the_strongest_readers_are_the_stored_ones():
    assert "\n".join(reader_rows()) in (ROOT / "docs" / "findings.md").read_text()
