"""Committed run folders open whole, and what is said about them follows from their measurements."""

import json
import shutil

import pytest
from kvsplice.beds.catalogue import WITHDRAWN

import kvsplice
from tests.cli import ROOT, as_json, lines

MEASURED = sorted(path.parent for path in (ROOT / "results").glob("*/verdicts"))
PROSE = {"meaning", "notes", "label", "caveat", "summary", "warnings", "method"}


# What the changelog lists as corrected since the fixtures were written.
CORRECTED = {"triad_lo", "triad_hi", "entry_hash", "gates", "rules", "fuzzy", "D_which_q"}


def assert_holds(stored, recomputed, ignored, path=()):
    """Every stored field keeps its value. A later release may add others, and reword its prose."""
    if isinstance(stored, dict):
        for key in stored.keys() - ignored:
            assert_holds(stored[key], recomputed[key], ignored, (*path, key))
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(stored, recomputed, strict=True)):
            assert_holds(*pair, ignored, (*path, index))
    else:
        assert recomputed == (pytest.approx(stored, abs=1e-9) if isinstance(stored, float) else stored), path


@pytest.mark.parametrize(
    "folder",
    [*sorted((ROOT / "tests" / "formats").iterdir()), *(pytest.param(run, marks=pytest.mark.slow) for run in MEASURED)],
    ids=lambda p: p.name,
)
def test_the_stored_results_follow_from_the_measurements(folder, tmp_path):
    stored = {path.stem: json.loads(path.read_text()) for path in folder.glob("verdicts/*.json")}
    stored |= {f"sweep:{path.stem}": json.loads(path.read_text()) for path in folder.glob("sweeps/*.json")}
    recomputed = as_json("verdict", shutil.copytree(folder, tmp_path / "run"))
    for withdrawn in [stored.pop(name) for name in WITHDRAWN if name in stored]:
        assert (withdrawn["verdict"] == "WITHDRAWN") == (folder in MEASURED)
    assert stored.keys() == recomputed.keys()
    assert_holds(stored, recomputed, set() if folder in MEASURED else PROSE | CORRECTED)
    assert len(kvsplice.load_run(folder)) == len(lines(folder / "measurements.jsonl"))
