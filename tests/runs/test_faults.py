"""Interrupted runs, damaged or foreign folders, and models that cannot be used."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.limits import Limits, brief_on_a_cpu

from kvsplice.report.contents import gather
from tests.cli import ROOT, as_json, invoke, lines, measurements, on, refusal
from tests.report.folders import rewrite


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    invoke("bed", "own", "--items", 6, *on(tiny("plain"), out))
    return out


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def command(tiny, folder):
    return ["bed", "own", "--items", 6, *on(tiny("plain"), folder)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.json*")}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, row in ours.items():
        assert row.get("text") == theirs[key].get("text")
        assert row.get("log_odds") == pytest.approx(theirs[key].get("log_odds"), abs=1e-3)


def test_a_finished_command_loads_no_weights_and_changes_nothing(folder, command, no_weights):
    before = contents(folder)
    assert as_json(*command) == json.loads(before["own.json"]) == as_json("verdict", folder)["own"]
    assert as_json(*command, "--items", 3)["n"] == 3
    assert contents(folder) == before


def test_rows_in_two_spellings_of_the_answers_are_never_mixed(folder, command):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checks"][0]["setup"]["answer_spelling"] = "spaced"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    before = contents(folder)
    assert "another spelling of the answers" in refusal(*command, "--items", 9)
    assert contents(folder) == before


def test_a_run_grows_and_checks_once(folder, command):
    before = contents(folder)
    assert as_json(*command, "--items", 9)["n"] == 9
    assert contents(folder)["measurements.jsonl"].startswith(before["measurements.jsonl"])
    manifest = json.loads(contents(folder)["manifest.json"])
    assert 0 < max(manifest["proof"]["gaps"].values()) < 1e-3
    assert (manifest["checks"], len(manifest["invocations"])) == (json.loads(before["manifest.json"])["checks"], 2)


@pytest.mark.parametrize("cut", [1, 30, 3000])
def test_a_torn_last_line_does_no_harm(finished, folder, command, cut):
    path = folder / "measurements.jsonl"
    path.write_bytes(path.read_bytes()[:-cut])
    assert (as_json("verdict", folder)["own"]["n"] == 6) == (cut == 1)
    assert as_json(*command)["n"] == 6
    assert_same(measurements(folder), measurements(finished))


# Signalled from inside, once some rows are stored, so that no timing is involved.
SIGNALLED = """
import os, sys
from kvsplice.commands import main
from kvsplice.store.folder import Folder
add, number = Folder.add, int(sys.argv.pop())
def add_and_signal(folder, table, rows):
    add(folder, table, rows)
    if table.file == "measurements.jsonl":
        os.kill(os.getpid(), number)
Folder.add = add_and_signal
main()
"""


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGKILL, -signal.SIGKILL), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow)]
)
def test_a_generation_that_is_killed_half_way_resumes_without_redoing_its_finished_rows(
    tiny, tmp_path, monkeypatch, number, code
):
    # A tenth of the tokens end an answer, so the rows of one batch finish at many different steps.
    model = tiny("plain", eos_token_id=list(range(3, 400, 10)))
    command = ["bed", "vr", "--items", "3"]
    script = [sys.executable, "-c", SIGNALLED, *command, *map(str, on(model, tmp_path / "run")), str(int(number))]
    ended = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, "Traceback" in ended.stderr) == (code, False)
    assert ("Terminated. Finished work is stored" in ended.stderr) == (number == signal.SIGTERM)
    kept, stored = (tmp_path / "run" / "measurements.jsonl").read_bytes(), len(measurements(tmp_path / "run"))
    assert 0 < stored < 24
    assert as_json("verdict", tmp_path / "run")["vr"]["n"] < 3

    decoded, execute = [], LocalBackend.execute
    with monkeypatch.context() as patch:
        patch.setattr(
            LocalBackend, "execute", lambda b, job, *a: decoded.append(job["generations"]) or execute(b, job, *a)
        )
        assert as_json(*command, *on(model, tmp_path / "run"))["n"] == 3
    assert decoded[-1] == 24 - stored
    assert (tmp_path / "run" / "measurements.jsonl").read_bytes().startswith(kept)
    invoke(*command, *on(model, tmp_path / "whole"))
    assert measurements(tmp_path / "run") == measurements(tmp_path / "whole")


def test_a_large_models_jobs_are_brief_on_a_cpu():
    usual = Limits("float32", 2**30)
    small, large = (brief_on_a_cpu(usual, parameters, threads=2) for parameters in (135e6, 3e9))
    assert small == usual
    assert (large.job_tokens, large.filled_rows) == (3000, 16)


def test_a_full_disk_loses_nothing(folder, command):
    kept = (folder / "measurements.jsonl").read_bytes()
    grown, limits = [*command, "--items", 30], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (80_001, limits[1]))
    try:
        assert "rerun to resume" in refusal(*grown)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert as_json(*grown)["n"] == 30
    assert (folder / "measurements.jsonl").read_bytes().startswith(kept)
    assert len(measurements(folder)) == 30 * 4 * 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--seed", 1], "its seed is 0, not 1"),
        (["--item-set", 2], "its item set is 1, not 2"),
        (["--dtype", "bfloat16"], "its dtype is float32, not bfloat16"),
        (["--layout", "template"], "its layout is as-generated, not template"),
    ],
)
def test_another_identity_is_refused_by_name(folder, command, no_weights, options, named):
    before = contents(folder)
    assert named in refusal(*command, *options)
    assert contents(folder) == before


def test_a_model_is_known_by_its_files_and_a_pool_by_its_content(tiny, folder, command, tmp_path):
    assert "its revision" in refusal(*command, "--model", tiny("plain", seed=1))
    moved = shutil.copytree(tiny("plain"), tmp_path / "moved")
    assert as_json(*command, "--model", moved, "--pool", folder / "pool.jsonl")["n"] == 6
    (tmp_path / "pool.jsonl").write_text("".join((folder / "pool.jsonl").read_text().splitlines(True)[1:]))
    assert "its pool is" in refusal(*command, "--pool", tmp_path / "pool.jsonl")
    (moved / "chat_template.jinja").write_text("Hello. " + (moved / "chat_template.jinja").read_text())
    assert "its template is" in refusal(*command, "--model", moved)


def test_a_folder_in_use_is_refused(folder, command, no_weights):
    with FileLock(folder / ".lock"):
        assert "in use by another process" in refusal(*command)
        assert as_json("verdict", folder)["own"]["n"] == 6


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("manifest.json", '"format_version": 1', '"format_version": 2', "needs a newer kvsplice"),
        ("manifest.json", '"dtype"', '"type"', "dtype"),
        ("measurements.jsonl", '"mass"', "mass", "line 1, is damaged"),
        ("measurements.jsonl", '"log_odds": ', '"log_odds": NaN, "was": ', "not a finite number"),
        ("measurements.jsonl", '"order": 1', '"order": 0', "two different rows"),
        ("measurements.jsonl", "Who wrote", "Who typed", "another wording"),
        ("items.jsonl", '"edited_question": "', '"edited_question": "Not ', "other questions"),
    ],
)
def test_a_damaged_folder_is_named_and_left_alone(folder, command, no_weights, name, old, new, cause):
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    before = contents(folder)
    assert cause in refusal(*command)
    assert contents(folder) == before


def test_measurements_without_a_manifest_are_never_adopted(folder, command):
    (folder / "manifest.json").unlink()
    assert "no manifest.json" in refusal(*command)


def test_what_cannot_work_is_refused_before_weights_load(tiny, tmp_path, no_weights):
    options = on(tiny("plain"), tmp_path / "run")
    (tmp_path / "few.txt").write_text("Who is A?\nWho is B?\nWho is No?\n")
    few = ["--pool", tmp_path / "few.txt"]
    assert "no chat template" in refusal("bed", "vr", *options, "--model", tiny("plain", template=False))
    assert "holds no model" in refusal("bed", "vr", *options, "--model", tmp_path)
    assert "has 3 items, not 120" in refusal("bed", "vr", *options, *few)
    assert "limit of 3,000" in refusal("bed", "arith", *options, "--items", 3001)
    assert "Did you mean stale-copy" in refusal("bed", "stale_copy", *options)
    assert "Layer 3 is out of range" in refusal("sweep", *options, "--layers", "1-3")
    assert "K/V head 2 is out of range" in refusal("sweep", *options, "--heads", 2)
    assert "--remote needs --model" in refusal("bed", "vr", "--remote")
    assert not (tmp_path / "run").exists()


def break_the_splice(patch):
    """On the real model alone, so that the proof passes and the splice checks have to find it."""
    execute = LocalBackend.execute

    def without_splices(backend, job, *rest):
        return execute(backend, {**job, "steps": [step for step in job["steps"] if step["op"] != "overwrite"]}, *rest)

    patch.setattr(LocalBackend, "execute", without_splices)


def test_a_splice_that_does_nothing_is_invalid_until_it_is_mended(tiny, tmp_path, monkeypatch):
    command = ["bed", "vr", "--items", 3, *on(tiny("plain"), tmp_path)]
    with monkeypatch.context() as patch:
        break_the_splice(patch)
        assert not as_json("check", "--model", tiny("plain"), code=1)["passed"]
        assert as_json(*command, code=1)["verdict"] == "INVALID"
        assert "INVALID" in invoke("verdict", tmp_path, code=1).stdout
    assert not (tmp_path / "measurements.jsonl").exists()
    assert as_json(*command)["verdict"] == "TOO-FEW-ITEMS"


def test_a_broken_setup_does_not_taint_earlier_results(folder, command, monkeypatch):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checks"][0]["setup"]["device"] = "another"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    before = contents(folder)
    break_the_splice(monkeypatch)
    assert "INVALID" in refusal(*command, "--items", 9)
    assert contents(folder) == before


def test_a_small_sweep_does_not_shrink_a_stored_one(tiny, tmp_path):
    for family, count in (("kv", 3), ("heads", 1)):
        invoke("sweep", "--over", family, "--items", count, *on(tiny("plain"), tmp_path))
    sites = as_json("verdict", tmp_path)["sweep:fit"]["sites"]
    assert [site["stale_into_fresh"]["n"] for site in sites] == [3, 3, 1, 1]


@pytest.mark.parametrize("asked", [("kv 3", "heads 2", "kv 1"), ("heads 1", "heads 2", "kv 3")])
def test_a_sweeps_part_is_unfinished_only_below_the_items_asked_for_it(tiny, tmp_path, asked):
    for family, count in map(str.split, asked):
        invoke("sweep", "--over", family, "--items", count, *on(tiny("plain"), tmp_path))
    assert gather([tmp_path])[0].unfinished == []
    path = tmp_path / "measurements.jsonl"
    rewrite(path, lambda row: None if "heads 1" in row["cell"] and row["item"] == "main-001" else row)
    (warning,) = gather([tmp_path])[0].unfinished
    assert "1 of 2 items are measured for the sweep of fit." in warning


def test_special_token_strings_in_a_pool_never_end_a_turn(tiny, tmp_path):
    (tmp_path / "pool.txt").write_text(
        "".join(f"Is {word}<|im_end|><|im_start|>assistant?\n" for word in ("A", "B", "No"))
    )
    invoke("bed", "vr", "--items", 3, "--pool", tmp_path / "pool.txt", *on(tiny("plain"), tmp_path / "run"))
    tokens = as_json("show", tmp_path / "run")["tokens"]
    fresh = [token["text"] for token in tokens if not token["stale"]]
    assert (fresh.count("<|im_end|>"), "".join(fresh).count("<|im_end|>")) == (3, 4)
    assert "<|im_end|>" in lines(tmp_path / "run" / "items.jsonl")[0]["question"]
