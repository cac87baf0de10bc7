"""Puts probes to items' cells, and stores the rows that a run lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.measurement import Key, Measurement
from kvsplice.beds.core.probes import PHASES, Posed, Probe
from kvsplice.beds.core.python_cells import PythonCell
from kvsplice.beds.items.item import REPLY_TOKENS, Item
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.models.chat import ALONE, Chat, Surroundings
from kvsplice.interventions.queries import Generate, Generation, Query
from kvsplice.interventions.states import State
from kvsplice.runner.task import Progress
from kvsplice.store.manifest import MapRecord
from kvsplice.study.cell_states import CELL_STATES, CellState
from kvsplice.study.maps import MAPS, is_mappable, measured_map
from kvsplice.study.rows import MEASUREMENTS, Run


class ProbedMap(NamedTuple):
    probe: Probe
    record: MapRecord


class ItemWork(NamedTuple):
    """One item as it was drawn, with all that is to be put to it."""

    item: Item
    design: Sequence[ProbedCell]
    maps: Sequence[ProbedMap] = ()


def lacks_rows(run: Run, unit: ItemWork) -> bool:
    return unit.item.item not in run.items or bool(_missing(run, unit) or _missing_maps(run, unit))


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


def _missing(run: Run, unit: ItemWork, phase: str | None = None) -> dict[Key, ProbedCell]:
    in_phase = (probed for probed in unit.design if phase in (None, probed.probe.phase))
    return {key: probed for probed in in_phase for key in probed.keys(run.items[unit.item.item]) if key not in run.rows}


def _missing_maps(run: Run, unit: ItemWork) -> list[ProbedMap]:
    item = run.items[unit.item.item]
    mappable = (mapped for mapped in unit.maps if is_mappable(item, mapped.probe))
    return [mapped for mapped in mappable if (item.item, mapped.probe.name, mapped.record.name) not in run[MAPS]]
