"""The findings' tables of shares are laid out by hand, so each of their rows is held against the stored results."""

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
}


def written(number):
    return f"{number:z.2f}".replace("-", "−").replace("0.", ".", abs(number) < 1)


def cell(folder, bed, name):
    result = json.loads((ROOT / "results" / folder / "verdicts" / f"{bed}.json").read_text())
    contrast = result["readouts"][result["primary_readout"]]["contrasts"][name]
    if contrast["value"] is None:
        return "control failed" if contrast["withheld"] else "undefined"
    return "{} [{}, {}]".format(*(written(contrast[field]) for field in ("value", "lo", "hi")))


@pytest.mark.parametrize("bed", ROWS)
def test_each_row_is_the_stored_contrast(bed):
    page = (ROOT / "docs" / "findings.md").read_text().splitlines()
    folders, rows = ROWS[bed]
    expected = [
        f"| {label} | {' | '.join(cell(folder, bed, name) for folder in folders)} |" for label, name in rows.items()
    ]
    assert [row for row in expected if row not in page] == []
