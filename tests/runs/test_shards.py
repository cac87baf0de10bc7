"""`--shard` and `merge`."""

import json
import shutil

import pytest

from tests.audit.conversations import case, chat
from tests.cli import as_json, invoke, items, lines, measurements, on, refusal, write_lines

BED = ["bed", "vr", "own", "arith", "--items", 7, "--readout", "words"]
SWEEP = ["sweep", "--over", "kv", "--items", 4]


def alike(value):
    """With rounding allowed for, since shards pack their passes otherwise."""
    if isinstance(value, dict):
        return {key: alike(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(alike, value))
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def contents(folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def in_shards(model, parent, *commands):
    folders = [parent / f"shard-{number}" for number in range(3)]
    for command in commands:
        for number, folder in enumerate(folders):
            printed = as_json(*command, "--shard", f"{number}/3", *on(model, folder))
            assert printed == {"shard": f"{number}/3", "folder": str(folder)}
    return folders


@pytest.fixture(scope="module")
def shards(tiny, tmp_path_factory):
    return in_shards(tiny("plain"), tmp_path_factory.mktemp("shards"), BED, SWEEP)


def test_three_merged_shards_equal_one_run(tiny, shards, tmp_path, request):
    whole, merged, before = tmp_path / "whole", tmp_path / "merged", contents(shards)
    for command in (BED, SWEEP):
        invoke(*command, *on(tiny("plain"), whole))
    invoke("merge", *reversed(shards), "--out", merged)
    assert contents(shards) == before
    assert sum(len(measurements(shard)) for shard in shards) == len(measurements(whole))
    assert measurements(merged) == alike(measurements(whole))
    assert items(merged) == items(whole)
    assert not list(shards[0].glob("verdicts/*"))
    for name in ("verdicts/vr.json", "verdicts/own.json", "verdicts/arith.json"):
        assert json.loads((merged / name).read_text()) == alike(json.loads((whole / name).read_text()))
    assert as_json("verdict", merged)["sweep:fit"]["full_effect"] == alike(
        as_json("verdict", whole)["sweep:fit"]["full_effect"]
    )
    request.getfixturevalue("no_weights")
    assert as_json(*BED, *on(tiny("plain"), merged))["vr"]["n"] == 7


def test_an_audits_shards_keep_each_log_whole(tiny, tmp_path):
    turns = [f"Which is the largest of {number}?" if number % 2 == 0 else "The first." for number in range(9)]
    log = [{"id": f"r{end}", "messages": chat(*turns[max(0, end - 3) : end])} for end in (3, 5, 7, 9)]
    written = [case(chat(f"Who is {n}?", "A."), chat(f"Where is {n}?", "A.", "Which?"), id=f"c{n}") for n in range(4)]
    file = write_lines(tmp_path / "cases.jsonl", [*written[:1], *log, *written[1:]])
    command = ["audit", file, "--policy", "keep-all,keep-downstream", "--max-tokens", 3]
    folders = in_shards(tiny("plain"), tmp_path, command)
    assert [[row["case"] for row in lines(folder / "audit_cases.jsonl")] for folder in folders] == [
        ["c0", "c2"],
        ["r5", "r7", "r9", "c3"],
        ["c1"],
    ]
    invoke("merge", *folders, "--out", tmp_path / "merged")
    invoke(*command, *on(tiny("plain"), tmp_path / "whole"))
    ours, theirs = (
        {(row["case"], row["policy"]): row for row in lines(tmp_path / name / "audit.jsonl")}
        for name in ("merged", "whole")
    )
    assert ours == alike(theirs)
    assert lines(tmp_path / "merged" / "audit_cases.jsonl") == lines(tmp_path / "whole" / "audit_cases.jsonl")
    invoke(*command, "--shard", "0/3", "--fail-over", 0, *on(tiny("plain"), folders[0]), code=2)


def test_missing_and_repeated_shards_are_named(shards, tmp_path):
    assert "Missing shards: 0/3, 2/3." in refusal("merge", shards[1], "--out", tmp_path / "out")
    again = shutil.copytree(shards[0], tmp_path / "again")
    assert "each once" in refusal("merge", *shards, again, "--out", tmp_path / "out")
    assert "one of the folders" in refusal("merge", *shards, "--out", shards[0] / "inside")
    assert "is not empty" in refusal("merge", *shards, "--out", again)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "its seed is 1, not 0"),
        ({"dtype": "bfloat16"}, "its dtype is bfloat16"),
        ({"revision": "other"}, "its revision is other"),
        ({"registry": {"vr": "other"}}, "another registry entry for vr"),
        ({"shard": "2/4"}, "not the shards of one run"),
        ({"shard_request": None}, "Unfinished shards: 2/3"),
        ({"shard_request": "other"}, "other work"),
    ],
)
def test_a_shard_of_another_run_is_refused(shards, tmp_path, change, cause):
    manifest = shutil.copytree(shards[2], tmp_path / "last") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert cause in refusal("merge", *shards[:2], manifest.parent, "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["last"]


def test_a_folder_holds_one_shard(tiny, shards, tmp_path, monkeypatch):
    assert "holds shard 0/3, not shard 1/3" in refusal(*BED, "--shard", "1/3", *on(tiny("plain"), shards[0]))
    assert "holds shard 0/3, not a whole run" in refusal(*BED, *on(tiny("plain"), shards[0]))
    for wrong in ("3/3", "1", "0/0", "-1/3"):
        assert "the first is 0" in invoke(*BED, f"--shard={wrong}", code=2).stderr
    monkeypatch.chdir(tmp_path)
    empty = as_json("bed", "vr", "--items", 1, "--shard", "1/2", "--model", tiny("plain"))
    assert empty["folder"] == "runs/tiny-plain-shard-1-of-2"
    full = as_json("bed", "vr", "--items", 1, "--shard", "0/2", "--model", tiny("plain"))
    invoke("merge", empty["folder"], full["folder"], "--out", "merged")
    assert as_json("verdict", "merged")["vr"]["n"] == 1


def test_whole_folders_merge_unless_their_rows_conflict(tiny, tmp_path):
    for bed in ("own", "edit"):
        invoke("bed", bed, "--items", 1, *on(tiny("plain"), tmp_path / bed))
    rows = lines(tmp_path / "own" / "measurements.jsonl")
    other = shutil.copytree(tmp_path / "own", tmp_path / "other")
    write_lines(other / "measurements.jsonl", [rows[0] | {"log_odds": 9.0}, *rows[1:]])
    assert "different rows" in refusal("merge", tmp_path / "own", other, "--out", tmp_path / "out")
    invoke("bed", "arith", "--items", 1, *on(tiny("plain"), tmp_path / "arith"))
    invoke("merge", tmp_path / "arith", tmp_path / "edit", "--out", tmp_path / "out")
    assert {name: result["n"] for name, result in as_json("verdict", tmp_path / "out").items()} == {
        "arith": 1,
        "edit": 1,
    }
