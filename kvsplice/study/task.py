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
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.core.probes import PHASES, FreeText, Posed, Probe
from kvsplice.beds.core.python_cells import PythonCell, StateMaker
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.item import REPLY_TOKENS, Item, number_of
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import ItemSource, Sampling
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB, Limits
from kvsplice.interventions.models.chat import ALONE, Chat, Surroundings
from kvsplice.interventions.queries import Generate, Generation, Query
from kvsplice.interventions.states import State
from kvsplice.prereg.document import text_hash
from kvsplice.runner.handle import ModelHandle
from kvsplice.runner.model_task import ModelTask, default_folder
from kvsplice.runner.recheck import StoredAnswer, StoredNumber, StoredText, spread
from kvsplice.runner.task import Progress, Shard
from kvsplice.store.manifest import BedRecord, MapRecord, SweepRecord, bed_file, result_name
from kvsplice.study.cell_states import CELL_STATES, CellState
from kvsplice.study.maps import MAPS, is_mappable, map_request, measured_map
from kvsplice.study.registration import declared_design, record_entries
from kvsplice.study.results import BedResult, SweepResult
from kvsplice.study.rows import MEASUREMENTS, Run
from kvsplice.study.sweeps import sweep_result
from kvsplice.study.verdicts import bed_result, stored_bed_result

_SAMPLED_SCORES, _SAMPLED_TEXTS = 24, 6
_HELD_ITEMS = 8


class ProbedMap(NamedTuple):
    probe: Probe
    record: MapRecord


class Work(NamedTuple):
    """A design to put to items as they were drawn, before the model has written their replies."""

    items: Sequence[Item]
    design: Sequence[ProbedCell]
    maps: Sequence[ProbedMap] = ()


class ItemWork(NamedTuple):
    """One such item, with all that is to be put to it."""

    item: Item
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
        return unit.item.item not in folder.items or bool(_missing(folder, unit) or _missing_maps(folder, unit))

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
        answered = {item.item: run.items[item.item] for item in drawn if item.item in run.items and not item.reply_ids}
        sample: list[StoredAnswer] = []
        for item in spread(list(answered.values()), _SAMPLED_TEXTS):
            asked = reply_query(chat, item.question + item.instruction, item.around)
            sample.append(StoredText(asked.state, item.reply_ids, asked.stops, ended=not item.truncated))
        # The folder's copies of these custom beds are not yet the plans that are being run.
        design = declared_design(run, without=[bed.bed.name for bed, _ in self._beds if bed.is_custom])
        design += (probed for work in self.works for probed in work.design)
        declared = [probed for probed in design if not isinstance(probed.cell, PythonCell)]
        return sample + _sampled_rows(run, chat, declared) + _sampled_rows(run, chat, self._python_design)

    def is_unproved(self, run: Run) -> bool:
        """A function may also depend on what its hash cannot cover, such as a file that it reads."""
        return bool(_repeatable_rows(run, self._python_design))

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


def measure_items(
    run: Run, engine: Engine, chat: Chat, units: Sequence[ItemWork], progress: Progress, most_items: int | None = None
) -> None:
    """Have the model write the replies that are missing, then put each probe to each cell, and store the rows.

    At most `most_items` items' states are made at a time.
    """
    new = {item.item: item for item, *_ in units if item.item not in run.items}
    run.add_items(item for item in new.values() if item.reply_ids)
    unanswered = [item for item in new.values() if not item.reply_ids]

    def store_replies(replies: dict[str, Generation]) -> None:
        run.add_items(new[name].with_reply(reply.ids, chat, reply.truncated) for name, reply in replies.items())

    with progress("replies", len(unanswered)) as bar:
        asked = ({i.item: reply_query(chat, i.question + i.instruction, i.around)} for i in unanswered)
        engine.deliver(asked, store_replies, bar.listener)

    def pose(missing: dict[Key, ProbedCell]) -> dict[tuple[Key, Posed], Query]:
        item = run.items[next(iter(missing)).item]
        made = {cell: cell.made_for(item) for cell in dict.fromkeys(cell for cell, _ in missing.values())}
        for cell in made.values():
            if isinstance(cell, PythonCell) and cell.made and (item.item, cell.name) not in run[CELL_STATES]:
                run.add(CELL_STATES, [CellState.of(item.item, cell.name, cell.made)])
        posed = {key: probe.pose(chat, item, made[cell], key.order) for key, (cell, probe) in missing.items()}
        return {(key, entry): entry.query for key, entry in posed.items()}

    def store_rows(answers: dict[tuple[Key, Posed], Any]) -> None:
        rows = (
            Measurement(**key._asdict(), prompt=entry.prompt, **entry.read(answer))
            for (key, entry), answer in answers.items()
        )
        run.add(MEASUREMENTS, rows)

    for phase in PHASES:
        by_item = [missing for unit in units if (missing := _missing(run, unit, phase))]
        with progress(phase, len(by_item)) as bar:
            size = most_items or len(units) or 1
            for start in range(0, len(by_item), size):
                engine.deliver(map(pose, by_item[start : start + size]), store_rows, bar.listener)

    unmapped = [(run.items[unit.item.item], *mapped) for unit in units for mapped in _missing_maps(run, unit)]
    with progress("maps", len(unmapped)) as bar:
        for item, probe, record in unmapped:
            run.add(MAPS, [measured_map(engine, chat, item, probe, record, bar.listener)])


def reply_query(chat: Chat, question: str, around: Surroundings = ALONE, max_tokens: int = REPLY_TOKENS) -> Generate:
    return Generate(State(chat.generation_prompt(question, around)), max_tokens, chat.stops)


def obstacle(bed: Bed, sampling: Sampling) -> str | None:
    """Why `bed` cannot run on these items, if it cannot."""
    reason = bed.source.obstacle(sampling)
    return reason and f"`bed {bed.name}` {reason}."


def _bound(cell: Cell, makers: Mapping[str, StateMaker]) -> Cell:
    return replace(cell, make=makers[given_name(cell.name)]) if isinstance(cell, PythonCell) else cell


def _repeatable_rows(run: Run, design: Sequence[ProbedCell]) -> list[tuple[Measurement, ProbedCell]]:
    """The design's stored rows, but for sampled ones."""
    greedy = (probed for probed in design if not (isinstance(probed.probe, FreeText) and probed.probe.temperature))
    by_names = {(probed.cell.name, probed.probe.name): probed for probed in greedy}
    rows = (row for row in run.rows.values() if row.item in run.items)
    return [(row, by_names[row.cell, row.probe]) for row in rows if (row.cell, row.probe) in by_names]


def _sampled_rows(run: Run, chat: Chat, design: Sequence[ProbedCell]) -> list[StoredAnswer]:
    rows, sample = _repeatable_rows(run, design), []
    scores = [(row, probed) for row, probed in rows if row.text is None]
    texts = [(row, probed) for row, probed in rows if row.token_ids is not None]
    for row, (cell, probe) in (*spread(scores, _SAMPLED_SCORES), *spread(texts, _SAMPLED_TEXTS)):
        item = run.items[row.item]
        sample.append(_as_stored_answer(row, probe.pose(chat, item, cell.made_for(item), row.order)))
    return sample


def _as_stored_answer(row: Measurement, posed: Posed) -> StoredAnswer:
    query = posed.query
    if isinstance(query, Generate):
        ended = not row.truncated and query.closing is None
        return StoredText(query.state, tuple(row.token_ids or ()), query.stops, ended)
    assert row.log_odds is not None
    return StoredNumber(row.log_odds, query, lambda answer: posed.read(answer)["log_odds"])


def _missing(run: Run, unit: ItemWork, phase: str | None = None) -> dict[Key, ProbedCell]:
    in_phase = (probed for probed in unit.design if phase in (None, probed.probe.phase))
    return {key: probed for probed in in_phase for key in probed.keys(run.items[unit.item.item]) if key not in run.rows}


def _missing_maps(run: Run, unit: ItemWork) -> list[ProbedMap]:
    item = run.items[unit.item.item]
    mappable = (mapped for mapped in unit.maps if is_mappable(item, mapped.probe))
    return [mapped for mapped in mappable if (item.item, mapped.probe.name, mapped.record.name) not in run[MAPS]]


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
