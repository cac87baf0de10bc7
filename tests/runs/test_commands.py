import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
from kvsplice.beds.catalogue import BEDS, withdrawal
from kvsplice.interventions.backends.local import LocalBackend

from tests.cli import ROOT, as_json, in_export_order, invoke, items, measurements, on, write_lines


@pytest.fixture(scope="module")
def verdicts(everything):
    return as_json("verdict", everything)


def test_a_random_model_fails_every_instrument(everything, verdicts):
    # Only a third of operand's items count in its primary contrast.
    expected = dict.fromkeys(BEDS, "INSTRUMENT-FAILED") | {"operand": "TOO-FEW-ITEMS"}
    assert {name: result["verdict"] for name, result in verdicts.items()} == expected
    assert verdicts == {path.stem: json.loads(path.read_text()) for path in (everything / "verdicts").iterdir()}


def test_beds_share_their_measurements(everything):
    asked = sum(len(bed.design) for bed in BEDS.values())
    distinct = {(ask.cell.name, ask.probe.name) for bed in BEDS.values() for ask in bed.design}
    assert len({(cell, probe) for _, cell, probe, _ in measurements(everything)}) == len(distinct) < asked


def test_the_printed_result(tiny, everything, tmp_path):
    folder = shutil.copytree(everything, tmp_path / "run")
    printed = invoke("bed", "fit", "--items", 30, "--readout", "both", "--verbose", *on(tiny("plain"), folder)).stdout
    printed = " ".join(printed.split())
    assert printed.startswith(f"Model: {tiny('plain')} (as asked).")
    for expected in (
        "both A",
        "by cluster",
        "flipped in every order",
        "lo(T) >= 1",
        "(fit, words): INSTRUMENT-FAILED",
        "reconstruction",
    ):
        assert expected in printed
    assert "Exploratory because: 30 items, where 120 are registered." in printed
    assert json.loads((folder / "verdicts" / "fit.json").read_text())["primary_readout"] == "letters"


def test_show_marks_exactly_the_reply_as_stale(everything):
    reply = items(everything)["main-004"]["reply_ids"]
    shown = {cell: as_json("show", everything, "--item", 4, "--cell", cell) for cell in ("off_donor", "off_recomputed")}
    assert [token["id"] for token in shown["off_donor"]["tokens"] if token["stale"]] == reply
    assert not any(token["stale"] for token in shown["off_recomputed"]["tokens"])
    assert "⟦" in invoke("show", everything, "--item", 4).stdout.partition("position")[0].rpartition("⟧:")[2]
    assert "stale: from the donor pass" in invoke("show", everything, "--item", "arith-001").stdout


def test_check_reports_what_a_model_can_do(tiny):
    found = as_json("check", "--model", tiny("qwen3"), "--dtype", "float32")
    assert found["passed"]
    assert found["noise_floor"] < 1e-3
    assert [row["readout"] for row in found["readouts"] if row["usable"]] == ["own thinking mode"]


def test_table_one(everything, verdicts, tmp_path):
    measured, published = (line for line in as_json("table", everything) if line["report"] == "EDIT")
    cells = verdicts["edit"]["readouts"]["words"]["cells"]["edit_words"]
    assert measured["off_donor"] == cells["off_donor"]["probability"]["value"]
    assert (measured["verdict"], measured["follows"]) == ("INSTRUMENT-FAILED", "")
    assert (published["source"], published["value"]) == ("published: Qwen3-8B", -10.43)

    folder = shutil.copytree(everything, tmp_path / "run")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest |= {"model": "a_b & 5% | <c>", "beds": {"vr": manifest["beds"]["vr"]}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    forms = {
        form: invoke("table", folder, "--format", form).stdout for form in ("terminal", "markdown", "csv", "latex")
    }
    assert all(text.count("missing") == 5 for text in forms.values())
    assert r"a\_b \& 5\%" in forms["latex"]
    assert r"a_b \& 5% \| \<c\>" in forms["markdown"]
    assert len(list(csv.DictReader(io.StringIO(forms["csv"])))) == 14


def test_export_is_tidy_and_inert(everything, tmp_path):
    folder = shutil.copytree(everything, tmp_path / "run")
    rows = in_export_order(folder)
    hostile = next(row for row in rows if row["probe"] == "vr")
    hostile["text"] = '=cmd("é"),\r\n\x1b[2J[red]'
    write_lines(folder / "measurements.jsonl", rows)
    invoke("export", folder, "--out", tmp_path / "run.csv")
    with (tmp_path / "run.csv").open(encoding="utf-8-sig", newline="") as file:
        exported = list(csv.DictReader(file))
    assert exported[rows.index(hostile)]["text"] == "'" + hostile["text"]
    assert [float(row["log_odds"]) for row in exported if row["log_odds"]] == [
        r["log_odds"] for r in rows if "log_odds" in r
    ]
    assert len(exported) == len(rows)
    assert r"\x1b[2J[red]" in invoke("show", folder, "--cell", hostile["cell"], "--probe", "vr").stdout


def test_the_registry_can_be_read_and_a_run_verified(everything, tmp_path):
    recorded = json.loads((everything / "manifest.json").read_text())["registry"]
    assert {row["bed"]: row["hash"] for row in as_json("prereg", "list")} == {name: recorded[name] for name in BEDS}
    assert as_json("prereg", "show", "fit")["gates"][0]["when"] == ["lo(T) >= 1"]
    assert all(name in invoke("bed", "list").stdout for name in BEDS)
    assert "30 items, where 400 are registered" in invoke("prereg", "verify", everything, code=1).stdout


def test_an_entry_is_late_only_if_its_primary_measurements_exist(tiny, tmp_path):
    options = ["--items", 3, *on(tiny("plain"), tmp_path)]
    invoke("bed", "edit", *options)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["registry"] |= {"own": "older", "vr": "older"}
    del manifest["registry"]["fit"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    reasons = {name: result["departures"][0] for name, result in as_json("bed", "fit", "own", "vr", *options).items()}
    assert reasons == {
        "fit": "the entry was added after its primary measurements were made",
        "own": "the entry has changed since this run recorded it",
        "vr": "3 items, where 120 are registered",
    }


def test_a_dry_run_bounds_the_work_and_touches_nothing(tiny, tmp_path, monkeypatch, request):
    command = ["bed", "fit", "--items", 12, *on(tiny("plain"), tmp_path / "real")]
    jobs, execute = [], LocalBackend.execute
    monkeypatch.setattr(LocalBackend, "execute", lambda self, job, *rest: jobs.append(job) or execute(self, job, *rest))
    invoke("bed", "arith", "--items", 1, *command[4:])
    jobs.clear()
    invoke(*command)
    request.getfixturevalue("no_weights")
    cost = as_json(*command, "--out", tmp_path / "dry", "--dry-run")
    encoded = sum(len(step["ids"]) for job in jobs for step in job["steps"] if step["op"] == "prefill")
    assert encoded <= cost["encoded_tokens"] <= 1.1 * encoded
    assert not (tmp_path / "dry").exists()
    assert as_json(*command, "--dry-run")["jobs"] == 0


def test_reading_a_run_never_imports_torch_and_works_in_ascii(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    run = str(shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / "run"))
    commands = [
        ["--help"],
        ["bed", "--help"],
        ["bed", "list"],
        *([name, run] for name in ("verdict", "table", "export")),
    ]
    script = (
        "import sys; from kvsplice.commands import main\n"
        f"for words in {commands}: main(words, standalone_mode=False)\n"
        "import kvsplice.report.page\n"
        "assert not {'torch', 'transformers', 'nnsight'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert " ".join(done.stderr.split()) == withdrawal("mechanism")
