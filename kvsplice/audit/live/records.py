"""A server audit's folder: its settings, its replays, and a run folder inside it for `--model`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from kvsplice.audit.cases import Case
from kvsplice.audit.live.rows import AuditRecord, Prediction, Replay, Settings
from kvsplice.interventions.errors import KvspliceError
from kvsplice.provenance import VERSION
from kvsplice.servers.records import differing_settings, read_record
from kvsplice.store.files import append_lines, as_lines, replace_file, replace_json
from kvsplice.store.run import read_lines

RECORD, REPLAYS = "server_audit.json", "server_replays.jsonl"
MODEL_FOLDER, PREDICTIONS = "server_predictions", "predictions.jsonl"
FORMAT_VERSION = 1


class ReplayFolder:
    """`record` is None before the first replay. `replays` are by the case's id as text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = read_record(path / RECORD, AuditRecord, FORMAT_VERSION)
        if self.record is None and (path / REPLAYS).exists():
            raise KvspliceError(f"{path} holds {REPLAYS} but no {RECORD}. Choose another --out.")
        self.replays: dict[str, Replay] = {}
        for replay in read_lines(path / REPLAYS, Replay.model_validate):
            if self.replays.setdefault(str(replay.case), replay) != replay:
                raise KvspliceError(f"{path / REPLAYS} holds two different replays of the case {replay.case!r}.")

    def require(self, **settings: object) -> None:
        """Refuse a folder whose replays have other settings."""
        if self.record and (differences := differing_settings(self.record.settings, settings)):
            raise KvspliceError(f"{self.path} holds an audit with {differences}. Match it, or choose another --out.")

    def note_request(self, settings: Settings, asked: Sequence[str]) -> None:
        started = datetime.now(UTC).isoformat(timespec="seconds")
        record = self.record or AuditRecord(
            format_version=FORMAT_VERSION, kvsplice=VERSION, started=started, settings=settings, asked=[]
        )
        self.record = record.model_copy(update={"asked": list(dict.fromkeys([*record.asked, *asked]))})
        replace_json(self.path / RECORD, self.record)

    def add(self, replay: Replay) -> None:
        append_lines(self.path / REPLAYS, [replay])
        self.replays[str(replay.case)] = replay

    def take_expected(self, cases: Sequence[Case]) -> None:
        changed = {
            str(case.id): replay.model_copy(update={"expected": case.expected, "digest": case.digest})
            for case in cases
            if (replay := self.replays.get(str(case.id))) and replay.expected != case.expected
        }
        if changed:
            self.replays |= changed
            replace_file(self.path / REPLAYS, as_lines(self.replays.values()))

    def predictions(self) -> dict[str, Prediction]:
        """By case, with all the policies that were run on its stored replay."""
        merged: dict[str, Prediction] = {}
        for row in read_lines(self.path / MODEL_FOLDER / PREDICTIONS, Prediction.model_validate):
            name = str(row.case)
            if name in self.replays and self.replays[name].sent == row.sent:
                first = merged.get(name, row)
                merged[name] = first.model_copy(update={"policies": first.policies | row.policies})
        return merged


def is_server_audit(path: Path) -> bool:
    return (path / RECORD).is_file()
