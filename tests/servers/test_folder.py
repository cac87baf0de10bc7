"""A server check's folder: it resumes, cannot grow, and never costs anyone a file."""

import json
import shutil
from pathlib import Path

import pytest

from kvsplice.servers.result import read_server_check
from kvsplice.servers.rows import CheckFolder
from kvsplice.store.files import locked
from tests.cli import ROOT, as_json, invoke, lines
from tests.servers.commands import FITTING, failure
from tests.servers.mock import Model, Raw, failing_at

FORMAT_1 = ROOT / "tests/servers/format_1"
RECORD, TRIALS = Path("run/server_check.json"), Path("run/server_trials.jsonl")


@pytest.fixture
def begun(serve):
    """A server, and a folder `run` that holds its first three trials."""
    server = serve(failing_at({FITTING + 7: Raw(400, "no")}, Model()))
    failure(server.url)
    server.received.clear()
    return server


def contents():
    return {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != ".lock"}


def test_a_run_resumes_past_a_torn_line_and_is_not_judged_before_its_end(begun):
    before = TRIALS.read_text()
    TRIALS.write_text(before + '{"scenario": "dele')
    partial = read_server_check(Path("run"))
    assert (partial.verdict, partial.trials, partial.scenarios) == ("INCOMPLETE", 3, [])

    assert invoke("check-server", begun.url, "--out", "run").stdout.startswith("Up to 195 requests")
    assert (len(begun.received), len(lines(TRIALS)), TRIALS.read_text().startswith(before)) == (195, 100, True)
    again = invoke("check-server", begun.url, "--out", "run").stdout
    assert (again.startswith("0 requests"), "stored result" in again, len(begun.received)) == (True, True, 195)


@pytest.mark.parametrize("flags", [("--trials", 40), ("--text-only",), ("--served-model", "b"), ("--max-tokens", 9)])
def test_a_check_cannot_grow_or_change(begun, flags):
    before = contents()
    assert "settings are fixed" in failure(begun.url, *flags)
    assert (contents(), begun.received) == (before, [])


def test_a_check_does_not_resume_on_another_server_or_model(begun, serve):
    assert "holds a server check with url" in failure(serve(Model()).url)
    begun.models = ["newer"]
    assert "served model mock, not newer" in failure(begun.url)
    assert not begun.chats


def test_without_out_each_check_gets_a_new_folder(serve):
    server = serve(failing_at({FITTING + 2: Raw(400), 2 * FITTING + 5: Raw(400)}, Model()))
    for _ in range(2):
        invoke("check-server", server.url, code=2)
    assert [read_server_check(folder).trials for folder in Path("runs").iterdir()] == [1, 1]


@pytest.mark.parametrize(
    ("path", "text", "complaint"),
    [
        (RECORD, '{"mine": 1}', "is not from kvsplice"),
        (RECORD, "", "is not from kvsplice"),
        (RECORD, '{"format_version": 2}', "needs a newer kvsplice"),
        (TRIALS, "my notes", "but no server_check.json"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(serve, path, text, complaint):
    path.parent.mkdir()
    path.write_text(text)
    assert complaint in failure(serve(Model()).url)
    assert contents() == {path.name: text.encode()}


def test_a_repeated_or_damaged_trial_is_refused(begun):
    stored = TRIALS.read_text()
    TRIALS.write_text(stored + stored.replace('"It is', '"It was'))
    assert "two different rows of ('rolled-back-turn', 0)" in failure(begun.url)
    TRIALS.write_text(stored.partition("\n")[2])
    assert "trial 1 of rolled-back-turn" in failure(begun.url)
    TRIALS.write_text(stored + "{}\n")
    assert "line 4, is damaged" in failure(begun.url)


def test_a_folder_in_use_is_refused(begun):
    with locked(Path("run")):
        assert "in use" in failure(begun.url)


def test_the_first_format_still_reads_and_resumes(serve):
    result = read_server_check(FORMAT_1)
    assert (CheckFolder.is_at(FORMAT_1), CheckFolder.is_at(ROOT / "tests/formats/1")) == (True, False)
    assert [scenario.name for scenario in result.scenarios if scenario.verdict == "STALE"] == ["deleted-turn"]
    assert (result.verdict, result.trials, result.prompt_tokens) == ("STALE", 100, 80_000)
    assert result.scenarios[0].log_probs.shift.nats == pytest.approx(0.3, abs=0.03)

    server = serve(Model())
    shutil.copytree(FORMAT_1, "run")
    record = json.loads(RECORD.read_text())
    RECORD.write_text(json.dumps({**record, "settings": {**record["settings"], "url": f"{server.url}/v1"}}))
    TRIALS.write_text("".join(TRIALS.read_text().splitlines(keepends=True)[:-1]))
    assert (as_json("check-server", server.url, "--out", "run", code=1)["trials"], len(server.chats)) == (100, 2)
