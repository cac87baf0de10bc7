"""The steering vector that a run has fitted, which is kept so that a resumed run tests the same one."""

from __future__ import annotations

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from kvsplice.beds.core.direction import Direction
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.entry import describe_mistakes

_DIRECTION = TypeAdapter(Direction)


def direction_file(name: str) -> str:
    return f"directions/{name}.json"


def read_direction(folder: Path, name: str) -> Direction:
    path = folder / direction_file(name)
    try:
        return _DIRECTION.validate_json(path.read_bytes())
    except OSError as error:
        raise KvspliceError(f"Cannot read {path}, the vector that this run is testing: {error.strerror}.") from None
    except ValidationError as error:
        raise KvspliceError(f"{path} is damaged: {describe_mistakes(error)}.") from None


def as_text(direction: Direction) -> bytes:
    return _DIRECTION.dump_json(direction) + b"\n"
