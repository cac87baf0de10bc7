"""Runs beds and sweeps: from a pool to stored results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kvsplice.analysis.registration import record_entries
from kvsplice.analysis.verdicts import Result, bed_result, stored_bed_result, sweep_result
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.items.item import INSTRUCTIONS, Draw
from kvsplice.beds.items.pool import Pool, built_in_pool
from kvsplice.beds.sweep import Site
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.entry import MAX_ITEMS
from kvsplice.runner.lifecycle import estimate_task, run_task
from kvsplice.runner.missing_rows import Work, is_complete, measure
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.store.files import replace_file, replace_json
from kvsplice.store.manifest import BedRecord, SweepRecord, result_name
from kvsplice.store.run import Run
from kvsplice.store.writer import Writer


@dataclass(frozen=True)
class Sampling:
    """Which items to use. Without `items`, a bed takes its registered count."""

    pool: Pool
    items: int | None = None
    seed: int = 0
    item_set: int = 1
    replies: str = "natural"

    def __post_init__(self) -> None:
        if self.items is not None and self.items not in range(1, MAX_ITEMS + 1):
            raise KvspliceError(f"The number of items must be from 1 to the limit of {MAX_ITEMS:,}.")
        if self.item_set not in (1, 2):
            raise KvspliceError("The item set must be 1 or 2.")
        if self.replies not in INSTRUCTIONS:
            raise KvspliceError(f"Unknown replies {self.replies!r}: use {' or '.join(INSTRUCTIONS)}.")

    def obstacle(self, bed: Bed) -> str | None:
        """Why `bed` cannot run on these items, if it cannot."""
        if bed.draw and self.replies != "natural":
            return f"`bed {bed.name}` has no replies, so --replies does not apply."
        if bed.needs and not any(getattr(question, bed.needs) for question in self.pool.questions):
            return f"`bed {bed.name}` needs a pool with the column {bed.needs}."
        return None


class Experiment:
    """Adding a bed or a sweep checks all that can be checked; only `run` loads weights."""

    def __init__(self, handle: ModelHandle, sampling: Sampling, folder: Path | None = None) -> None:
        self.handle = handle
        self.sampling = sampling
        self.folder = folder or handle.default_folder
        self.works: list[Work] = []
        self._beds: list[tuple[Registered, dict[str, int]]] = []
        self._sweeps: dict[str, SweepRecord] = {}
        self.identity: dict[str, Any] = {"seed": sampling.seed, "item_set": sampling.item_set}

    def add_bed(self, registered: Registered, readout: str | None = None) -> None:
        bed, sampling, chat = registered.bed, self.sampling, self.handle.chat
        count = sampling.items or registered.entry.settings.items
        if any(bed.name == other.bed.name for other, _ in self._beds):
            raise KvspliceError(f"Two beds are named {bed.name!r}. Give each file its own `bed` name.")
        if obstacle := sampling.obstacle(bed):
            raise KvspliceError(obstacle)
        if bed.draw:
            items = bed.draw(chat, sampling.seed, sampling.item_set, count)
        else:
            items = self._draw.items(count, sampling.replies)
        readouts = registered.readouts(readout)
        for name in readouts:
            self._add(Work(items, bed.design_for(name)))
        self._beds.append((registered, dict.fromkeys(readouts, count)))

    def add_sweep(self, probe: Probe, readout: str, sites: Sequence[Site], count: int) -> None:
        replies = self.sampling.replies
        record = SweepRecord(probe=probe.name, readout=readout, replies=replies, items=count, sites=list(sites))
        self._add(Work(self._draw.items(count, replies), record.design))
        self._sweeps[result_name(record.read_probe.name, replies)] = record

    def cost(self) -> dict[str, Any]:
        return estimate_task(self, self.handle, self.folder)

    def run(self, *, shown: bool = True) -> list[Result]:
        """The results for what was added. The folder's own files cover all that it was ever asked."""
        return run_task(self, self.handle, self.folder, shown=shown)

    @property
    def name(self) -> str:
        return ", ".join([*(self._name(bed) for bed, _ in self._beds), *(f"sweep {name}" for name in self._sweeps)])

    def enter(self, run: Run) -> bool:
        complete = is_complete(run, self.handle.chat, self.works)
        self._register(run)
        return not complete

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        measure(run, engine, self.handle.chat, self.works, shown=shown)

    @cached_property
    def _draw(self) -> Draw:
        chat, sampling = self.handle.chat, self.sampling
        chat.require_template()
        self.identity |= {"layout": chat.layout, "pool_hash": sampling.pool.hash}
        return Draw(sampling.pool, chat, sampling.seed, sampling.item_set)

    def _add(self, work: Work) -> None:
        # Posing one item finds a missing answer token or a rejected wording before the long work.
        for cell, probe in work.design:
            if cell.subject_id(work.items[0]):
                probe.pose(self.handle.chat, work.items[0], cell, probe.orders[0])
        self.works.append(work)

    def _name(self, registered: Registered) -> str:
        return result_name(registered.bed.name, self.sampling.replies)

    def _register(self, run: Run) -> None:
        manifest = run.manifest
        record_entries(run, [registered for registered, _ in self._beds if registered.is_custom])
        for registered, counts in self._beds:
            blank = BedRecord(bed=registered.bed.name, replies=self.sampling.replies, custom=registered.is_custom)
            record = manifest.beds.setdefault(self._name(registered), blank)
            record.items = {key: count for key, count in record.items.items() if key in registered.bed.readouts()}
            record.items |= {key: max(count, record.items.get(key, 0)) for key, count in counts.items()}
        for name, sweep in self._sweeps.items():
            manifest.sweeps[name] = _merged(manifest.sweeps.get(name, sweep), sweep)
        if "pool_hash" in self.identity:
            manifest.dropped = self._draw.dropped
            manifest.built_in_pool = manifest.built_in_pool or self.sampling.pool.hash == built_in_pool().hash

    def store_inputs(self, run: Writer) -> None:
        """All that analysis needs beside the measurements."""
        if "pool_hash" in self.identity:
            run.keep_pool(self.sampling.pool)
        for registered, _ in self._beds:
            if registered.is_custom:
                replace_file(run.path / "beds" / f"{registered.bed.name}.toml", registered.entry.text)

    def conclude(self, run: Writer) -> list[Result]:
        results = []
        for registered, counts in self._beds:
            name = self._name(registered)
            stored = stored_bed_result(run, name)
            replace_json(run.path / "verdicts" / f"{name}.json", stored)
            same = counts == run.manifest.beds[name].items
            results.append(stored if same else bed_result(run, registered, self.sampling.replies, counts))
        for name, record in self._sweeps.items():
            stored = sweep_result(run, name, run.manifest.sweeps[name])
            replace_json(run.path / "sweeps" / f"{name}.json", stored)
            results.append(stored if record == run.manifest.sweeps[name] else sweep_result(run, name, record))
        return results


def _merged(earlier: SweepRecord, later: SweepRecord) -> SweepRecord:
    """Both sweeps' sites. Each site's share uses the items that have it."""
    sites = list(dict.fromkeys([*earlier.sites, *later.sites]))
    return later.model_copy(update={"items": max(earlier.items, later.items), "sites": sites})
