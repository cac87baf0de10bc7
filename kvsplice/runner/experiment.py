"""Beds and sweeps as a task: from a pool to stored results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsplice.analysis.registration import record_entries
from kvsplice.analysis.results import BedResult, SweepResult
from kvsplice.analysis.sweeps import sweep_result
from kvsplice.analysis.verdicts import bed_result, stored_bed_result
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import ItemSource, Sampling
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB, Limits
from kvsplice.prereg.document import text_hash
from kvsplice.runner.dry_run import Cost
from kvsplice.runner.lifecycle import estimate_task, run_task
from kvsplice.runner.missing_rows import Work, adopt_items, is_complete, measure
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.store.files import replace_file, replace_json
from kvsplice.store.manifest import BedRecord, SweepRecord, bed_file, result_name
from kvsplice.store.run import Run
from kvsplice.store.writer import Writer


@dataclass(frozen=True)
class Results:
    """For what was asked this time. The folder's own files cover all that it was ever asked."""

    beds: list[BedResult]
    sweeps: list[SweepResult]


def obstacle(bed: Bed, sampling: Sampling) -> str | None:
    """Why `bed` cannot run on these items, if it cannot."""
    if not bed.source.uses_pool and sampling.replies != "natural":
        return f"`bed {bed.name}` has no replies, so --replies does not apply."
    if not bed.source.uses_pool and sampling.pool.system:
        return f"`bed {bed.name}` is raw text, so --system does not apply."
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
        self._uses_pool = False
        self._dropped: dict[str, int] = {}

    def add_bed(self, registered: Registered, readout: str | None = None) -> None:
        bed = registered.bed
        if any(bed.name == other.bed.name for other, _ in self._beds):
            raise KvspliceError(f"Two beds are named {bed.name!r}. Give each file its own `bed` name.")
        if reason := obstacle(bed, self.sampling):
            raise KvspliceError(reason)
        items, readouts = self._draw(bed.source, registered.entry.settings.items), registered.readouts(readout)
        for name in readouts:
            self._add(Work(items, bed.design_for(name)))
        self._beds.append((registered, dict.fromkeys(readouts, len(items))))

    def add_sweep(self, record: SweepRecord) -> None:
        """`record.items` is the count to take if the sampling names none."""
        items = self._draw(QUESTIONS, record.items)
        self._add(Work(items, record.design))
        name = result_name(record.read_probe.name, record.replies)
        self._sweeps[name] = record.model_copy(update={"items": len(items)})

    def cost(self) -> Cost:
        return estimate_task(self, self.handle, self.folder)

    def run(self, *, shown: bool = True) -> Results:
        return run_task(self, self.handle, self.folder, shown=shown)

    @property
    def name(self) -> str:
        return ", ".join([*(self._name(bed) for bed, _ in self._beds), *(f"sweep {name}" for name in self._sweeps)])

    @property
    def identity(self) -> dict[str, Any]:
        sampling = self.sampling
        of_pool = {"layout": self.handle.chat.layout, "system": sampling.pool.system, "pool_hash": sampling.pool.hash}
        return {"seed": sampling.seed, "item_set": sampling.item_set, **(of_pool if self._uses_pool else {})}

    def enter(self, run: Run) -> bool:
        adopt_items(run, self.handle.chat, self.works)
        manifest, pool = run.manifest, self.sampling.pool
        for registered, _ in self._beds:
            if any(r.bed == registered.bed.name and r.custom != registered.is_custom for r in manifest.beds.values()):
                raise KvspliceError(
                    f"{run.path} holds another bed named {registered.bed.name!r}. Choose another --out."
                )
        record_entries(run, [registered for registered, _ in self._beds if registered.is_custom])
        for registered, counts in self._beds:
            blank = BedRecord(bed=registered.bed.name, replies=self.sampling.replies, custom=registered.is_custom)
            record = manifest.beds.setdefault(self._name(registered), blank)
            record.items = {key: count for key, count in record.items.items() if key in registered.bed.readouts()}
            record.items |= {key: max(count, record.items.get(key, 0)) for key, count in counts.items()}
            for sharing_the_copy in (r for r in manifest.beds.values() if r.custom and r.bed == record.bed):
                sharing_the_copy.copy_hash = text_hash(registered.entry.text)
        for name, sweep in self._sweeps.items():
            manifest.sweeps[name] = manifest.sweeps.get(name, sweep).merged(sweep)
        if self._uses_pool:
            manifest.dropped = self._dropped
            manifest.built_in_pool = (
                manifest.built_in_pool or pool.hash == built_in_pool().with_system(pool.system).hash
            )
        return not is_complete(run, self.works)

    def store_inputs(self, run: Writer) -> None:
        if self._uses_pool:
            run.keep_pool(self.sampling.pool)
        for registered, _ in self._beds:
            if registered.is_custom:
                replace_file(run.path / bed_file(registered.bed.name), registered.entry.text)

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        measure(run, engine, self.handle.chat, self.works, shown=shown)

    def conclude(self, run: Writer) -> Results:
        results = Results([], [])
        for registered, counts in self._beds:
            name = self._name(registered)
            stored = stored_bed_result(run, name)
            replace_json(run.path / "verdicts" / f"{name}.json", stored)
            same = counts == run.manifest.beds[name].items
            results.beds.append(stored if same else bed_result(run, registered, self.sampling.replies, counts))
        for name, record in self._sweeps.items():
            swept = sweep_result(run, name, run.manifest.sweeps[name])
            replace_json(run.path / "sweeps" / f"{name}.json", swept)
            results.sweeps.append(swept if record == run.manifest.sweeps[name] else sweep_result(run, name, record))
        return results

    def _draw(self, source: ItemSource, default_count: int) -> list[Item]:
        drawn = source.draw(self.handle.chat, self.sampling, default_count)
        self._uses_pool |= source.uses_pool
        self._dropped |= drawn.dropped
        return drawn.items

    def _add(self, work: Work) -> None:
        """Planning one item of each sort finds a missing answer token, or keys that cannot move, at once."""
        chat, items, design = self.handle.chat, work.items, work.design
        samples = {(item.unequal_lengths, bool(item.around.system)): item for item in reversed(items)}
        for sample in samples.values():
            item = sample if sample.reply_ids else replace(sample, reply="x", reply_ids=chat.encode_reply("x"))
            posed = (
                probe.pose(chat, item, cell, key.order) for cell, probe in design for key in probe.keys(item, cell)
            )
            Plan(self.handle.checkpoint.architecture, (entry.query for entry in posed)).job(Limits("float32", GIB))
        self.works.append(work)

    def _name(self, registered: Registered) -> str:
        return result_name(registered.bed.name, self.sampling.replies)
