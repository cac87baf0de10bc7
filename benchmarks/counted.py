"""Runs a kvsplice command, and records what its jobs computed: `python -m benchmarks.counted REPORT ARGUMENTS...`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.job import Job, Output

from benchmarks.commands import JobCount, Report
from kvsplice.commands import main


def count(job: Job, output: Output, seconds: float) -> JobCount:
    """Only the tokens that the answers need, so that work which is thrown away does not raise the floor."""
    passes = [step for step in job["steps"] if step["op"] == "prefill"]
    decoded = sum(len(text["ids"]) + (not text["truncated"]) for text in output["generations"])
    tokens, logits = (sum(len(step[field]) for step in passes) + decoded for field in ("ids", "readouts"))
    return JobCount(tokens=tokens, logits=logits, seconds=seconds)


def peak_bytes() -> int:
    """The most memory that this process has held."""
    import resource

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if psutil.LINUX:
        # Linux's `ru_maxrss` starts at the parent's peak, which would hide any smaller one.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run(report: Path) -> None:
    jobs, execute = [], LocalBackend.execute

    def counting(backend: LocalBackend, job: Job, *rest: Any) -> Output:
        started = time.perf_counter()
        output = execute(backend, job, *rest)
        jobs.append(count(job, output, time.perf_counter() - started))
        return output

    LocalBackend.execute = counting  # type: ignore[assignment,method-assign]
    try:
        main()
    finally:
        report.write_text(Report(jobs=jobs, peak_bytes=peak_bytes()).model_dump_json())


if __name__ == "__main__":
    run(Path(sys.argv.pop(1)))
