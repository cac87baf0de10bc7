"""kvsplice replaces no file that it did not write, and never ends well on output that is cut short."""

import json
import os
import resource
import shutil
import subprocess
import sys

import openpyxl
import pytest

from tests.cli import ROOT, as_json, in_export_order, invoke, lines, on, refusal, write_lines
from tests.release.interface import CASE, FOLDER, MODEL


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "run")


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize("name", ["pool.jsonl", "beds/my_bed.toml", "verdicts/my_bed.json"])
def test_a_users_file_in_the_run_folder_is_left_alone(tmp_path, name, in_use):
    out, bed = tmp_path / "data", tmp_path / "mine.toml"
    invoke("prereg", "new", bed)
    if in_use:
        invoke("bed", "arith", "--items", 1, *on(MODEL, out))
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("mine")
    assert f"{out / name} was not written by kvsplice" in refusal("bed", bed, "--items", 1, *on(MODEL, out))
    assert (out / name).read_text() == "mine"


def test_a_users_cases_are_not_taken_for_the_audits_own(tmp_path):
    invoke("bed", "arith", "--items", 1, *on(MODEL, tmp_path))
    (tmp_path / "audit.jsonl").write_text(json.dumps(CASE))
    invoke("bed", "arith", "--items", 2, *on(MODEL, tmp_path))
    assert "audit.jsonl" in refusal("audit", tmp_path / "audit.jsonl", *on(MODEL, tmp_path))
    assert (tmp_path / "audit.jsonl").read_text() == json.dumps(CASE)


def test_edits_to_a_folders_own_copies_are_neither_lost_nor_used_unnoticed(tmp_path):
    bed, out = tmp_path / "mine.toml", tmp_path / "run"
    invoke("prereg", "new", bed)
    invoke("bed", bed, "--items", 1, *on(MODEL, out))
    copy = out / "beds" / "my_bed.toml"
    copy.write_text(copy.read_text() + "# A note.\n")
    assert "has been edited" in refusal("bed", bed, "--items", 1, *on(MODEL, out))
    invoke("bed", copy, "--items", 1, *on(MODEL, out))
    assert copy.read_text().endswith("# A note.\n")

    write_lines(out / "pool.jsonl", lines(out / "pool.jsonl")[1:])
    assert "pool.jsonl has been changed" in refusal("verdict", out)
    assert "pool.jsonl has been changed" in refusal("bed", copy, "--items", 1, *on(MODEL, out))
    (out / "pool.jsonl").unlink()
    assert as_json("bed", copy, "--items", 1, *on(MODEL, out))["n"] == 1


@pytest.mark.parametrize("field", ["mass", "log_odds", "truncated", "prompt"])
def test_a_row_that_lacks_a_field_is_named(folder, field):
    rows = lines(folder / "measurements.jsonl")
    number = next(index for index, row in enumerate(rows) if field in row)
    del rows[number][field]
    write_lines(folder / "measurements.jsonl", rows)
    assert f"measurements.jsonl, line {number + 1}, is damaged" in refusal("verdict", folder)


def test_other_damage_is_one_line_that_names_the_file(folder):
    (folder / "measurements.jsonl").unlink()
    (folder / "measurements.jsonl").mkdir()
    assert f"Cannot read {folder / 'measurements.jsonl'}" in refusal("verdict", folder)
    edit_json(folder / "manifest.json", lambda manifest: manifest["checks"][0]["measured"].pop("noise_floor"))
    assert "manifest.json is damaged" in refusal("verdict", folder)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("words", [["export"], ["verdict", "--json"]], ids=" ".join)
def test_output_to_a_full_disk_fails(folder, tmp_path, words, unbuffered):
    with (tmp_path / "out").open("w") as out:
        done = subprocess.run(
            [sys.executable, "-B", "cli.py", *words, folder],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        )
    assert (done.returncode, done.stderr) == (1, "Error: Output: File too large.\n")


def test_out_means_what_it_usually_means(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    invoke("export", folder, "--out=~/rows.csv")
    assert invoke("export", folder, "--out", "-").stdout_bytes == (tmp_path / "rows.csv").read_bytes()[3:]
    assert "cannot use standard input or output" in invoke("bed", "vr", "--out", "-", code=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.csv", "run"]


def test_a_workbook_holds_numbers_as_numbers_and_text_as_text(folder, tmp_path):
    rows = in_export_order(folder)
    formula = next(row for row in rows if "text" in row)
    formula["text"] = "=1+1\x07"
    write_lines(folder / "measurements.jsonl", rows)
    invoke("export", folder, "--out", tmp_path / "rows.xlsx")
    header, *body = openpyxl.load_workbook(tmp_path / "rows.xlsx").active.iter_rows()
    columns = {name.value: [row[index] for row in body] for index, name in enumerate(header)}
    assert [cell.value for cell in columns["log_odds"]] == pytest.approx([row.get("log_odds") for row in rows])
    text = columns["text"][rows.index(formula)]
    assert (text.data_type, text.value[:4]) == ("s", "=1+1")


def test_a_terminal_escape_in_a_gates_name_stays_text(folder):
    bed = folder / "beds" / "my_bed.toml"
    bed.write_text(bed.read_text().replace("the text moves", "\\u001b[2J"))
    printed = invoke("verdict", folder, "--markdown", "--bed", "my_bed").stdout_bytes
    assert b"x1b[2J" in printed
    assert b"\x1b" not in printed
