"""Beds and sweeps: from the items of a pool to stored rows and results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.bed import Bed, ProbedCell
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.python_cells import PythonCell, StateMaker
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import Item, number_of
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import ItemSource, Sampling
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB, Limits
from kvsplice.interventions.models.chat import Chat
from kvsplice.prereg.document import text_hash
from kvsplice.runner.handle import ModelHandle
from kvsplice.runner.model_task import ModelTask, default_folder
from kvsplice.runner.recheck import StoredAnswer
from kvsplice.runner.task import Progress, Shard
from kvsplice.store.manifest import BedRecord, SweepRecord, bed_file, result_name
from kvsplice.study.maps import is_mappable, map_request
from kvsplice.study.measuring import ItemWork, ProbedMap, lacks_rows, measure_items
from kvsplice.study.registration import declared_design, record_entries
from kvsplice.study.results import BedResult, SweepResult
from kvsplice.study.rows import Run
from kvsplice.study.stored_sample import repeatable_rows, sampled_replies, sampled_rows
from kvsplice.study.sweeps import sweep_result
from kvsplice.study.verdicts import bed_result, stored_bed_result

_HELD_ITEMS = 8


class Work(NamedTuple):
    """A design to put to items as they were drawn, before the model has written their replies."""

    items: Sequence[Item]
    design: Sequence[ProbedCell]
    maps: Sequence[ProbedMap] = ()


@dataclass(frozen=True)
class Results:
    """The results of what was asked this time. The folder's own files cover all that it was ever asked."""

    beds: list[BedResult]
    sweeps: list[SweepResult]


class Experiment(ModelTask[Run, ItemWork, Results]):
    """Beds and sweeps that share their passes. Adding one checks all that can be checked, and loads no weights."""

    FOLDER = Run

    def __init__(
        self, handle: ModelHandle, sampling: Sampling, path: Path | None = None, shard: Shard | None = None
    ) -> None:
        self.handle, self.sampling, self.shard = handle, sampling, shard
        self.path = path or default_folder(handle, shard)
        self.works: list[Work] = []
        self._beds: list[tuple[Registered, dict[str, int]]] = []
        self._sweeps: dict[str, SweepRecord] = {}
        self._uses_pool = False
        self._dropped: dict[str, int] = {}

    def add_bed(
        self, registered: Registered, readout: str | None = None, makers: Mapping[str, StateMaker] | None = None
    ) -> None:
        """`makers` give the states of the bed's cells in Python, by name."""
        bed = registered.bed
        if any(bed.name == other.bed.name for other, _ in self._beds):
            raise KvspliceError(f"Two beds are named {bed.name!r}. Give each file its own `bed` name.")
        if reason := obstacle(bed, self.sampling):
            raise KvspliceError(reason)
        items, readouts = self._draw(bed.source, registered.entry.settings.items), registered.readouts(readout)
        for name in readouts:
            self._add(
                Work(items, [ProbedCell(_bound(cell, makers or {}), probe) for cell, probe in bed.design_for(name)])
            )
        self._beds.append((registered, dict.fromkeys(readouts, len(items))))

    def add_sweep(self, record: SweepRecord) -> None:
        """`record.items` is the count to take if the sampling names none."""
        items = self._draw(QUESTIONS, record.items)
        maps = [mapped.model_copy(update={"items": len(items)}) for mapped in record.maps]
        for mapped, item in product(maps, [item for item in items if is_mappable(item, record.read_probe)]):
            request = map_request(self.handle.chat, self._with_any_reply(item), record.read_probe, mapped)
            request.vet(self.handle.checkpoint.architecture, mapped.method, is_remote=self.handle.options.remote)
        self._add(Work(items, record.design, [ProbedMap(record.read_probe, mapped) for mapped in maps]))
        name = result_name(record.read_probe.name, record.replies)
        self._sweeps[name] = record.model_copy(update={"items": len(items), "maps": maps})

    def units(self) -> Iterable[tuple[int, ItemWork]]:
        units: dict[str, ItemWork] = {}
        for items, design, maps in self.works:
            for item in items:
                earlier = units.get(item.item, ItemWork(item, ()))
                units[item.item] = ItemWork(earlier.item, [*earlier.design, *design], [*earlier.maps, *maps])
        return ((number_of(name), unit) for name, unit in units.items())

    def lacks(self, folder: Run, unit: ItemWork) -> bool:
        return lacks_rows(folder, unit)

    def measure(self, folder: Run, units: list[ItemWork], progress: Progress) -> None:
        # On the user's own model each state holds its K/V, which no job's budget counts.
        most_items = _HELD_ITEMS if self.handle.may_change and self._python_design else None
        measure_items(folder, self.engine, self.handle.chat, units, progress, most_items)

    def conclude(self, folder: Run) -> Results:
        results, manifest = Results([], []), folder.manifest
        for registered, counts in self._beds:
            name = self._name(registered)
            stored = stored_bed_result(folder, name)
            folder.save(f"verdicts/{name}.json", stored)
            same = counts == manifest.beds[name].items
            results.beds.append(stored if same else bed_result(folder, registered, self.sampling.replies, counts))
        for name, record in self._sweeps.items():
            swept = sweep_result(folder, name, manifest.sweeps[name])
            folder.save(f"sweeps/{name}.json", swept)
            results.sweeps.append(swept if record == manifest.sweeps[name] else sweep_result(folder, name, record))
        return results

    @property
    def name(self) -> str:
        return ", ".join([*(self._name(bed) for bed, _ in self._beds), *(f"sweep {name}" for name in self._sweeps)])

    @property
    def identity(self) -> dict[str, Any]:
        sampling = self.sampling
        of_pool = {"layout": self.handle.chat.layout, "system": sampling.pool.system, "pool_hash": sampling.pool.hash}
        return {"seed": sampling.seed, "item_set": sampling.item_set, **(of_pool if self._uses_pool else {})}

    @property
    def request(self) -> object:
        return {self._name(bed): counts for bed, counts in self._beds}, self._sweeps

    def enter(self, run: Run) -> None:
        _adopt_items(run, self.handle.chat, self.works)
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
                sharing_the_copy.question_span = "question"
                sharing_the_copy.python_cells = {name: cell.code for name, cell in registered.python_cells.items()}
        for name, sweep in self._sweeps.items():
            manifest.sweeps[name] = manifest.sweeps.get(name, sweep).merged(sweep)
        if self._uses_pool:
            manifest.dropped |= self._dropped
            manifest.built_in_pool = (
                manifest.built_in_pool or pool.hash == built_in_pool().with_system(pool.system).hash
            )

    def stored_sample(self, run: Run) -> list[StoredAnswer]:
        chat = self.handle.chat
        drawn = (item for work in self.works for item in work.items)
        sample = sampled_replies(run, chat, drawn)
        # The folder's copies of these custom beds are not yet the plans that are being run.
        design = declared_design(run, without=[bed.bed.name for bed, _ in self._beds if bed.is_custom])
        design += (probed for work in self.works for probed in work.design)
        declared = [probed for probed in design if not isinstance(probed.cell, PythonCell)]
        return sample + sampled_rows(run, chat, declared) + sampled_rows(run, chat, self._python_design)

    def is_unproved(self, run: Run) -> bool:
        """A function may also depend on what its hash cannot cover, such as a file that it reads."""
        return bool(repeatable_rows(run, self._python_design))

    @property
    def _python_design(self) -> list[ProbedCell]:
        return [probed for work in self.works for probed in work.design if isinstance(probed.cell, PythonCell)]

    def store_inputs(self, run: Run) -> None:
        if self._uses_pool:
            run.keep_pool(self.sampling.pool)
        for registered, _ in self._beds:
            if registered.is_custom:
                run.save(bed_file(registered.bed.name), registered.entry.text)

    def _draw(self, source: ItemSource, default_count: int) -> list[Item]:
        drawn = source.draw(self.handle.chat, self.sampling, default_count)
        self._uses_pool |= source.uses_pool
        self._dropped |= drawn.dropped
        return drawn.items

    def _add(self, work: Work) -> None:
        """Planning one item of each sort finds a missing answer token, or keys that cannot move, at once."""
        chat, items = self.handle.chat, work.items
        samples = {(item.unequal_lengths, bool(item.around.system)): item for item in reversed(items)}
        for item in map(self._with_any_reply, samples.values()):
            posed = (
                probe.pose(chat, item, cell.stand_in(), key.order)
                for cell, probe in work.design
                for key in probe.keys(item, cell)
            )
            Plan(self.handle.checkpoint.architecture, (entry.query for entry in posed)).job(Limits("float32", GIB))
        self.works.append(work)

    def _with_any_reply(self, item: Item) -> Item:
        return item if item.reply_ids else replace(item, reply="x", reply_ids=self.handle.chat.encode_reply("x"))

    def _name(self, registered: Registered) -> str:
        return result_name(registered.bed.name, self.sampling.replies)


def obstacle(bed: Bed, sampling: Sampling) -> str | None:
    """Why `bed` cannot run on these items, if it cannot."""
    reason = bed.source.obstacle(sampling)
    return reason and f"`bed {bed.name}` {reason}."


def _bound(cell: Cell, makers: Mapping[str, StateMaker]) -> Cell:
    return replace(cell, make=makers[given_name(cell.name)]) if isinstance(cell, PythonCell) else cell


def _adopt_items(run: Run, chat: Chat, works: Sequence[Work]) -> None:
    """Join drawn items to their stored replies, and refuse a folder that holds other items or wordings."""
    for items, design, _ in works:
        for drawn in (item for item in items if item.item in run.items):
            stored = run.items[drawn.item]
            joined = replace(drawn, reply=stored.reply, reply_ids=stored.reply_ids, truncated=stored.truncated)
            # Answers are not stored by every release, and the pool's hash vouches for them.
            if _without_answers(joined) != _without_answers(stored):
                raise KvspliceError(f"{run.path} holds other questions for {drawn.item}. Choose another --out.")
            run.items[drawn.item] = joined
        for cell, probe in design:
            key = next((key for key in probe.keys(items[0], cell) if key in run.rows and key.item in run.items), None)
            if key and probe.pose(chat, run.items[key.item], cell.stand_in(), key.order).prompt != run.rows[key].prompt:
                raise KvspliceError(f"{run.path} holds {probe.name} in another wording. Choose another --out.")


def _without_answers(item: Item) -> Item:
    return replace(item, answer="", edited_answer="", donor_answer="")
