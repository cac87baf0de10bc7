"""A server check's folder: it resumes, cannot grow, and never costs anyone a file."""

import json
import shutil
from pathlib import Path

import pytest

from kvsplice.servers.result import read_server_check
from kvsplice.servers.rows import CheckFolder
from kvsplice.store.files import locked
from tests.cli import ROOT, as_json, invoke
from tests.servers.commands import down_after, failure
from tests.servers.mock import Model

FORMAT_1 = ROOT / "tests/servers/format_1"
RECORD, TRIALS = Path("run/server_check.json"), Path("run/server_trials.jsonl")


@pytest.fixture
def begun(serve):
    """A server, and a folder `run` that holds its first few trials."""
    server = serve(down_after(14, Model()))
    failure(server.url)
    server.answer = Model()
    server.received.clear()
    return server


def contents():
    return {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != ".lock"}


def test_a_run_resumes_past_a_torn_line_and_is_not_judged_before_its_end(begun):
    before = TRIALS.read_text()
    TRIALS.write_text(before + '{"scenario": "dele')
    partial = read_server_check(Path("run"))
    assert (partial.verdict, partial.trials, partial.scenarios) == ("INCOMPLETE", before.count("\n"), [])

    promised = as_json("check-server", begun.url, "--out", "run", "--dry-run")["requests"]
    assert as_json("check-server", begun.url, "--out", "run")["verdict"] == "NONE-FOUND"
    assert (TRIALS.read_text().startswith(before), 200 < len(begun.received) <= promised) == (True, True)
    begun.received.clear()
    again = invoke("check-server", begun.url, "--out", "run").stdout
    assert (again.startswith("0 requests"), "stored result" in again, begun.received) == (True, True, [])


@pytest.mark.parametrize("requests", [70, 150, 215, 235])
def test_a_check_that_is_stopped_at_any_stage_comes_to_the_same_condition(serve, requests):
    model = Model(lambda prompt, earlier: earlier[-1] if earlier and len(earlier[-1].split()) > 200 else "")
    server, flags = serve(down_after(requests, model)), ("--scenario", "fresh-conversation", "--longest-tokens", 600)
    stopped = invoke("check-server", server.url, "--out", "run", *flags, code=1)
    assert "stopped before its end" in stopped.stderr
    server.answer = model
    pair = as_json("check-server", server.url, "--out", "run", code=1)["reproduction"]
    assert pair["is_narrowed"]
    assert pair["not_seen_at"] <= 200 < pair["tokens"] < 260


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
    server = serve(None)
    for _ in range(2):
        server.answer = down_after(6, Model())
        invoke("check-server", server.url, code=2)
    assert [read_server_check(folder).verdict for folder in Path("runs").iterdir()] == ["INCOMPLETE"] * 2


@pytest.mark.parametrize(
    ("path", "text", "complaint"),
    [
        (RECORD, '{"mine": 1}', "is not from kvsplice"),
        (RECORD, "", "is not from kvsplice"),
        (RECORD, '{"format_version": 3}', "needs a newer kvsplice"),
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
    assert stored.count("\n") > 1
    TRIALS.write_text(stored + stored.replace('"It is', '"It was'))
    assert "two different rows of ('rolled-back-turn', 0, 0)" in failure(begun.url)
    TRIALS.write_text(stored.partition("\n")[2])
    assert "trial 1 of rolled-back-turn" in failure(begun.url)
    TRIALS.write_text(stored + "{}\n")
    assert f"line {len(stored.splitlines()) + 1}, is damaged" in failure(begun.url)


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


def test_the_second_format_still_reads():
    result = read_server_check(FORMAT_1.with_name("format_2"))
    assert (result.verdict, [scenario.name for scenario in result.scenarios]) == ("STALE", ["rolled-back-turn"])
    assert (result.reproduction.is_narrowed, result.reproduction.conditions.unusual) == (True, ["streamed"])
