"""Memory estimates against measured peaks, and the benchmark's own agreement check."""

import re
import subprocess
import sys
from functools import partial

import pytest
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.limits import GIB
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint

from benchmarks.baseline import Baseline
from benchmarks.calls import measure_calls
from benchmarks.commands import ROOT
from benchmarks.memory import working_peak
from benchmarks.task import AGREEMENT, task_of
from kvsplice.runner.handle import ModelHandle, ModelOptions
from kvsplice.study.rows import Run
from kvsplice.study.task import Experiment
from tests import qwen3
from tests.cli import as_json, invoke, on
from tests.tiny import DEVICE, SMOL

WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}


@pytest.mark.parametrize(("bed", "cap"), [("edit", None), ("vr", None), ("vr", 0.012)])
@pytest.mark.slow
def test_the_estimate_bounds_the_measured_peak(tiny, tmp_path, bed, cap):
    handle = ModelHandle(ModelOptions(str(tiny("plain", **WIDE)), dtype="float32", device="cpu", max_memory=cap))
    experiment = Experiment(handle, Sampling(built_in_pool(), 3), tmp_path)
    experiment.add_bed(find_bed(bed))
    cost = experiment.cost()
    assert handle.checks().passed
    measured = working_peak(partial(experiment.run, shown=False), "cpu") / GIB
    assert measured <= cost["peak_memory_gib"] - cost["weights_gib"] <= 2.5 * measured
    assert measured + cost["weights_gib"] <= (cap or 1)


def test_the_studys_model_is_planned_inside_an_l4(tmp_path):
    model = qwen3.save_without_weights(tmp_path / "model")
    options = ["--model", model, "--dtype", "bfloat16", "--max-memory", 22, "--out", tmp_path / "run"]
    cost = as_json("bed", "think", "--items", 18, "--readout", "both", "--dry-run", *options)
    assert cost["weights_gib"] == pytest.approx(15.26, abs=0.01)
    assert 17 < cost["peak_memory_gib"] < 21


@pytest.mark.parametrize(("bed", "texts"), [("edit", 2), ("vr", 18)])
def test_the_baseline_agrees_and_would_notice_if_it_did_not(tiny, tmp_path, monkeypatch, bed, texts):
    invoke("bed", bed, "--items", 2, *on(tiny("plain"), tmp_path))
    chat = Chat(open_checkpoint(str(tiny("plain"))))
    baseline = Baseline(task_of(Run.read(tmp_path), find_bed(bed).bed.design, chat, "float32", DEVICE))
    right = baseline.run()
    assert right.texts == [None] * texts
    assert right.largest < AGREEMENT["float32"]
    monkeypatch.setattr(Baseline, "_overwrite", lambda *arguments: None)
    assert baseline.run().largest > 10 * AGREEMENT["float32"]


@pytest.mark.slow
def test_a_commands_peak_memory_is_its_own_and_not_its_parents():
    held = b"x" * (3 * GIB // 2)
    code = "from benchmarks.counted import peak_bytes as peak; a = peak(); b'x' * 2**28; print(a, peak())"
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout
    before, after = map(int, output.split())
    assert before + 2**27 < after < len(held)


@pytest.mark.slow
def test_each_call_of_the_benchmark_gives_what_plain_transformers_does():
    lines = list(measure_calls(SMOL, "float32", "cpu", scale=0.05))
    assert len(lines) == 9
    assert all(re.search(r"(\d+)/\1 texts equal", line.detail) for line in lines if "texts" in line.detail)
