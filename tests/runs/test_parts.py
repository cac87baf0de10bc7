"""A shard or an unfinished folder never passes for a whole run."""

import shutil

import pytest
from kvsplice.beds.catalogue import find_bed

import kvsplice
from tests.audit.conversations import case, chat
from tests.cli import as_json, invoke, lines, on, refusal, write_lines
from tests.report.test_page import text_of

BED = """
bed = "mine"
hypothesis = "It moves."
primary_contrast = "D"
min_items = 2
min_mass = 0
settings = { items = 4, readout = "words" }
cells.stale = { visible = "edited", cache = "original" }
cells.fresh = { visible = "edited", cache = "edited" }
probes.fit = { text = "Does it fit?" }
contrasts.D = { probe = "fit", cell = "stale", minus = "fresh" }
"""


@pytest.fixture(scope="module")
def shards(tiny, tmp_path_factory):
    """Each has just as many items of `mine` as are registered."""
    parent = tmp_path_factory.mktemp("parts")
    (parent / "mine.toml").write_text(BED)
    cases = [case(chat(f"Who is {n}?", "A."), chat(f"Where is {n}?", "A.", "Which?"), id=f"c{n}") for n in range(4)]
    commands = [
        ["bed", parent / "mine.toml", "vr", "--items", 8],
        ["sweep", "--over", "kv", "--items", 4],
        ["audit", write_lines(parent / "cases.jsonl", cases), "--policy", "keep-all", "--max-tokens", 2, "--probes"],
    ]
    for number in range(2):
        for command in commands:
            invoke(*command, "--shard", f"{number}/2", *on(tiny("plain"), parent / str(number)))
    assert find_bed(parent / "mine.toml").entry.settings.items == 4
    return [parent / "0", parent / "1"]


@pytest.fixture(params=["shard", "unfinished"])
def part(request, shards, tmp_path):
    """A folder with 4 of 8 items, and what finishes it."""
    if request.param == "shard":
        return shutil.copytree(shards[0], tmp_path / "run"), "kvsplice merge"
    invoke("merge", *shards, "--out", folder := tmp_path / "run")
    rows = lines(folder / "measurements.jsonl")
    write_lines(folder / "measurements.jsonl", [row for row in rows if int(row["item"][-1]) % 2 == 0])
    return folder, "Rerun its command"


def test_every_output_says_that_it_is_a_part_and_what_finishes_it(part, tmp_path):
    folder, remedy = part
    formats = (["table", "--format", form] for form in ("terminal", "markdown", "csv", "latex"))
    for words in (
        ["verdict"],
        ["verdict", "--markdown"],
        ["verdict", "--json"],
        *formats,
        ["table", "--json"],
        ["export"],
    ):
        printed = " ".join(invoke(*words, folder).stdout.split())
        assert "Only a part: 4 of 8 items" in printed, words
        assert remedy in printed, words
    assert "(only a part) &" in " ".join(invoke("table", folder, "--format", "latex").stdout.split())
    verified = " ".join(invoke("prereg", "verify", folder, code=1).stdout.split())
    assert (remedy in verified, "as registered" in verified) == (True, False)
    assert "2 of 4 items" in as_json("verdict", folder)["sweep:fit"]["part"]
    with pytest.warns(UserWarning, match="Only a part"):
        assert remedy in kvsplice.load_run(folder).part[0]
    assert "only a part" in kvsplice.plot_bed(folder, "mine").get_title()


@pytest.mark.slow
def test_each_page_of_a_shards_report_says_so(shards, tmp_path):
    invoke("report", shards[0], "--out", tmp_path)
    html = (tmp_path / "report.html").read_text()
    for page in ("bed/mine", "sweep/fit", "audit"):
        assert "Only a part" in text_of(html, f"run/tiny-plain/{page}")


def test_a_merged_run_is_whole(shards, tmp_path):
    invoke("merge", *shards, "--out", tmp_path / "run")
    assert {result["part"] for result in as_json("verdict", tmp_path / "run").values()} == {None}
    assert "part" not in kvsplice.load_run(tmp_path / "run")


@pytest.mark.parametrize("file", ["measurements", "items", "audit", "audit_probes", "audit_cases"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_shard_that_was_cut_in_copying_is_not_merged(shards, tmp_path, file, kept):
    path = shutil.copytree(shards[1], tmp_path / "cut") / f"{file}.jsonl"
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert "was cut short in copying" in refusal("merge", shards[0], path.parent, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
