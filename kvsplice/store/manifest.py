"""What `manifest.json` holds."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict

from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.beds.sweep import Site, sweep_design

FORMAT_VERSION = 1


class Record(BaseModel):
    # Fields that a later release adds survive a rewrite by this one.
    model_config = ConfigDict(extra="allow")


class BedRecord(Record):
    """`items` is the largest count asked for, by readout."""

    bed: str
    replies: str = "natural"
    custom: bool = False
    items: dict[str, int] = {}


class SweepRecord(Record):
    probe: str
    readout: str
    replies: str = "natural"
    items: int
    sites: list[Site]

    @property
    def read_probe(self) -> Probe:
        return next(probe for probe in CHOICE_PROBES if probe.name == self.probe).read_as(self.readout)

    @property
    def design(self) -> tuple[ProbedCell, ...]:
        return sweep_design(self.read_probe, self.sites)


class AuditSettings(Record):
    """What every row of a folder's audit has in common."""

    layout: str
    moved_keys: str
    max_tokens: int


class CheckRecord(Record):
    """`setup` is the backend, device, versions and splice code that the checks vouch for."""

    setup: dict[str, Any]
    measured: dict[str, float]
    passed: bool
    seconds: float


class Manifest(Record):
    """An identity field is None until something that depends on it is run."""

    format_version: int = FORMAT_VERSION
    model: str
    revision: str
    dtype: str
    template_hash: str
    layout: str | None = None
    pool_hash: str | None = None
    seed: int | None = None
    item_set: int | None = None

    backend: str = ""
    versions: dict[str, str | None] = {}
    commit: str | None = None
    built_in_pool: bool | None = None
    dropped: dict[str, int] = {}
    registry: dict[str, str] = {}
    registered_late: list[str] = []
    beds: dict[str, BedRecord] = {}
    sweeps: dict[str, SweepRecord] = {}
    audit: AuditSettings | None = None
    checks: list[CheckRecord] = []
    invocations: list[dict[str, Any]] = []


def result_name(name: str, replies: str) -> str:
    return name if replies == "natural" else f"{name}-{replies}"
