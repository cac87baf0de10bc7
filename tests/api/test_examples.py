"""The Python API, and the docs' examples as they are printed."""

import os
import re
import runpy
import subprocess
import sys

import nbclient
import nbformat
import pytest

import kvsplice
from tests.cli import ROOT, as_json, on
from tests.oracle import Oracle
from tests.tiny import SMOL

PAGE, BEDS_PAGE = ((ROOT / "docs" / f"{name}.md").read_text() for name in ("python", "custom-beds"))


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain"), dtype="float32")


@pytest.fixture
def examples(tiny, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    return [block.replace(SMOL, str(tiny("plain"))) for block in blocks]


@pytest.mark.slow
def test_the_examples_run_in_a_script_and_alike_in_a_kernel(examples, tmp_path):
    assert len(examples[0].splitlines()) < 10
    for name in ("script", "kernel"):
        (tmp_path / name).mkdir()
    (tmp_path / "first.py").write_text("".join(examples))
    printed = subprocess.run([sys.executable, "../first.py"], cwd=tmp_path / "script", capture_output=True, check=True)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(block) for block in examples])
    nbclient.execute(notebook, cwd=tmp_path / "kernel", kernel_name="python3", timeout=600)
    shown = "".join(out["text"] for cell in notebook.cells for out in cell.outputs if out.get("name") == "stdout")
    answers = [re.findall(r"Answer\(log_odds=(.*?),", text) for text in (printed.stdout.decode(), shown)]
    assert len(set(answers[0])) == 2
    assert list(map(float, answers[0])) == pytest.approx(list(map(float, answers[1])), abs=1e-3)
    assert "off_cached" in shown


@pytest.mark.slow
def test_the_notebook_goes_from_pairs_to_a_steered_answer(examples, tmp_path):
    text = (ROOT / "examples" / "minimal_pairs.ipynb").read_text()
    assert not re.search(r"from kvsplice|import kvsplice\.|\._\w", text)
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOL), 4)
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    steered = re.findall(r"scale +(\S+): log-odds +(\S+)", "".join(output.get("text", "") for output in outputs))
    assert len({log_odds for _, log_odds in steered}) == len(steered) == 3


@pytest.mark.slow
def test_the_notebook_goes_from_a_hook_to_a_verdict_a_map_and_a_report(examples, tmp_path):
    text = (ROOT / "examples" / "injected_concept.ipynb").read_text()
    assert not re.search(r"from kvsplice|import kvsplice\.|\._\w", text)
    smaller = text.replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMOL).replace('items\\": 30', 'items\\": 6')
    notebook = nbformat.reads(smaller, 4)
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    stored = as_json("verdict", tmp_path / "runs" / "concept")["concept"]
    assert (stored["n"], stored["exploratory"]) == (6, False)
    assert f"Verdict: {stored['verdict']}." in "".join(output.get("text", "") for output in outputs)
    assert "assistant, with patched K/V" in (tmp_path / "concept.html").read_text()


def test_the_experiments_of_the_manual_run(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "experiments.md").read_text(), re.DOTALL)
    exec("".join(blocks).replace(SMOL, str(tiny("plain"))), {"__name__": "notebook"})
    stored = as_json("verdict", "runs/values")["values"]
    hooked, verdict, bound, *_ = capsys.readouterr().out.splitlines()
    ablation = as_json("verdict", "runs/ablation")["ablation"]
    effect = ablation["readouts"]["words"]["contrasts"]["D"]
    assert hooked.startswith(f"{ablation['verdict']}: D = {effect['value']:.2f} [")
    assert effect["hi"] - effect["lo"] > 1e-3
    assert not ablation["exploratory"]
    assert (verdict, float(bound)) == (
        f"{stored['verdict']} values.html",
        stored["readouts"]["words"]["contrasts"]["D"]["lo"],
    )
    assert (tmp_path / "map.pdf").stat().st_size


def test_the_readmes_example_prints_the_lines_that_it_shows(tiny, capsys):
    """Their figures are left aside, since those take the 1.7B model."""
    code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S).groups()
    exec(code.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", str(tiny("plain"))), {})
    printed, expected = (re.sub(r"\d", "0", text).splitlines()[-2:] for text in (capsys.readouterr().out, shown))
    assert printed == expected


def test_the_example_bed_runs(tiny, tmp_path):
    (tmp_path / "recall.toml").write_text(re.search(r"```toml\n(.*?)```", BEDS_PAGE, re.DOTALL)[1])
    result = as_json("bed", tmp_path / "recall.toml", *on(tiny("plain"), tmp_path / "run"))
    assert (result["verdict"], result["n"], result["exploratory"]) == ("INCONCLUSIVE", 30, False)


def test_a_splice_of_unequal_lengths_matches_the_oracle(tiny, model):
    stale, oracle = (
        model.splice("Who wrote this?", "What is the capital of the largest one?", reply="Yes."),
        Oracle(tiny("plain")),
    )
    visible, source = oracle.opening("What is the capital of the largest one?"), oracle.opening("Who wrote this?")

    def past(opening, probe):
        return oracle.cell(visible, opening, oracle.encode("Yes."), oracle.tail(probe))

    for state, opening in ((stale, source), (stale.recomputed(), visible)):
        first = oracle.log_odds(
            past(opening, "Which? A) up B) down. Answer with A or B."), *oracle.encode("A"), *oracle.encode("B")
        )
        second = oracle.log_odds(
            past(opening, "Which? A) down B) up. Answer with A or B."), *oracle.encode("B"), *oracle.encode("A")
        )
        assert state.choose("Which?", ("up", "down")).log_odds == pytest.approx((first + second) / 2, abs=1e-3)
    assert stale.ask("Why?", max_tokens=5) == oracle.tokenizer.decode(oracle.greedy(past(source, "Why?"), 5))


def test_mistakes_raise_the_public_error(model, tmp_path):
    for mistake in (
        lambda: model.splice("A?", "B?").choose("Which?", ("up", "down"), readout="words"),
        lambda: model.splice("A?", "B?").ask("Why?", max_tokens=0),
        lambda: kvsplice.run_bed("fat", model),
        lambda: kvsplice.run_bed("fit", "a/name"),
        lambda: kvsplice.run_bed("fit", model, items=0),
        lambda: kvsplice.load_run(tmp_path),
    ):
        with pytest.raises(kvsplice.KvspliceError):
            mistake()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["patched_turn", "injected_concept", "repaired_document", "rolled_back_call"])
def test_each_script_is_short_uses_public_names_and_tells_its_states_apart(name, monkeypatch, capsys):
    path = ROOT / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 40
    assert not re.search(r"from kvsplice|import kvsplice\.|\._\w", path.read_text())
    monkeypatch.setattr(sys, "argv", [str(path), SMOL])
    runpy.run_path(str(path))
    figures = [float(line.rpartition(" ")[2]) for line in capsys.readouterr().out.splitlines()]
    assert len(set(figures)) == len(figures) > 1
