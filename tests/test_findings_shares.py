"""The findings' tables of shares are not generated, so each of their rows is held against the stored results."""

import json

import pytest

from tests.cli import ROOT

ALL = ("smollm2-1.7b", "smollm3-3b", "granite-3.3-2b")
# Per bed: the folders of its columns, and each row's contrast.
ROWS = {
    "accounts": (
        ALL,
        {
            "The probe quotes the visible question": "S_quoted",
            "The reply was predictable, but misfitted": "S_primed",
            "The reply fitted, but was improbable": "S_improbable",
            "One vector is added to a fresh cache": "S_vector",
            "`fit`, with the vector taken from a stale cache": "S_removed",
            "`fit`, with a random vector added": "S_random",
            "`own`, with the vector added": "S_vector_own",
            "`own`, with it taken away": "S_removed_own",
            "`edit`, with the vector added": "S_vector_edit",
            "`edit`, with it taken away": "S_removed_edit",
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
    if contrast["value"] is None:
        return "control failed" if contrast["withheld"] else "undefined"
    return with_bounds(contrast)


@pytest.mark.parametrize("bed", ROWS)
def test_each_row_is_the_stored_contrast(bed):
    page = (ROOT / "docs" / "findings.md").read_text().splitlines()
    folders, rows = ROWS[bed]
    expected = [
        f"| {label} | {' | '.join(cell(folder, bed, name) for folder in folders)} |" for label, name in rows.items()
    ]
    assert [row for row in expected if row not in page] == []


def reader_rows():
    for folder, label in (("smollm3-3b", "SmolLM3"), ("granite-3.3-2b", "Granite")):
        sweep = json.loads((ROOT / "results" / folder / "sweeps" / "fit.json").read_text())
        heads = {site["name"]: site["reader"] for site in sweep["sites"]}
        for way, share in (("stale_into_fresh", "carried"), ("fresh_into_stale", "removed")):
            cells = [
                "layer {}, head {}: {}".format(*heads[reader["name"]], with_bounds(reader["held_out"]))
                for reader in sweep["strongest_readers"][way]
            ]
            yield f"| {label}, {share} | {' | '.join(cells)} |"


def test_the_strongest_readers_are_the_stored_ones():
    assert "\n".join(reader_rows()) in (ROOT / "docs" / "findings.md").read_text()
