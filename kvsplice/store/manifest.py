"""What `manifest.json` holds."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from kvsplice.beds.catalogue import WITHDRAWN
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.probes import Probe
from kvsplice.beds.core.specs import ProbeSpec
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.beds.sweep import Site, sweep_design
from kvsplice.interventions.models.architecture import Proof

FORMAT_VERSION = 1


class Record(BaseModel):
    # Fields that a later release adds survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)


class BedRecord(Record):
    """A bed that a folder was asked for. `items` is the largest count asked for, by readout."""

    bed: str
    replies: str = "natural"
    custom: bool = False
    items: dict[str, int] = {}
    copy_hash: str | None = None
    """Of the copy of a custom bed's file that the folder keeps."""
    question_span: Literal["question", "differing"] = "question"
    """What `span = "question"` means in that copy."""
    python_cells: dict[str, str] = {}
    """By name, a hash of the function of each cell that was given in Python."""

    @property
    def is_withdrawn(self) -> bool:
        return not self.custom and self.bed in WITHDRAWN


class MapRecord(Record):
    """An effect map that a sweep was asked for."""

    by: list[str]
    method: str
    layers: tuple[int, ...] | None = None
    items: int

    @property
    def name(self) -> str:
        within = "" if self.layers is None else f", in {Site('', self.layers).name}"
        return f"{' and '.join(self.by)} ({self.method}{within})"


class SweepRecord(Record):
    probe: str
    readout: str
    replies: str = "natural"
    items: int
    sites: list[Site]
    definition: ProbeSpec | None = None
    """Of a custom bed's probe."""
    fewer_items: dict[str, int] = {}
    """By name, the sites that were asked for on fewer than `items`."""
    maps: list[MapRecord] = []

    def items_asked(self, site: str) -> int:
        return self.fewer_items.get(site, self.items)

    def merged(self, later: SweepRecord) -> SweepRecord:
        """Both sweeps' sites, each with the most items that were asked for it."""
        asked: dict[str, int] = {}
        for record in (self, later):
            asked |= {s.name: max(asked.get(s.name, 0), record.items_asked(s.name)) for s in record.sites}
        items = max(self.items, later.items)
        sites = list(dict.fromkeys([*self.sites, *later.sites]))
        fewer = {name: count for name, count in asked.items() if count < items}
        maps = {record.name: record for record in sorted([*self.maps, *later.maps], key=lambda record: record.items)}
        in_order = [maps[name] for name in sorted(maps)]
        return later.model_copy(update={"items": items, "sites": sites, "fewer_items": fewer, "maps": in_order})

    @property
    def read_probe(self) -> Probe:
        if self.definition:
            return self.definition.declare(self.probe).read_as(self.readout)
        return next(probe for probe in CHOICE_PROBES if probe.name == self.probe).read_as(self.readout)

    @property
    def design(self) -> tuple[ProbedCell, ...]:
        return sweep_design(self.read_probe, self.sites)


class AuditSettings(Record):
    """What every row of a folder's audit has in common."""

    layout: str
    moved_keys: str
    max_tokens: int


class AuditRequest(Record):
    """What one command asked of an audit, in all its shards. Each of `cases` is to be answered under each policy."""

    cases: list[str]
    policies: list[str]
    readout: str | None = None
    probed: list[str] = []
    """The cases that are to be asked the self-report probes too."""

    def includes(self, other: AuditRequest) -> bool:
        has_probes = not other.probed or (other.readout == self.readout and {*other.probed} <= {*self.probed})
        return has_probes and {*other.cases} <= {*self.cases} and {*other.policies} <= {*self.policies}


class CheckRecord(Record):
    """The splice checks of one setup.

    `setup` is the backend, device, versions and splice code that the checks vouch for.
    """

    setup: dict[str, Any]
    measured: dict[str, float]
    passed: bool
    seconds: float
    taken: str | None = None
    """When they ran, in ISO 8601 and UTC. That is before the folder's first invocation if they were remembered."""

    @property
    def spelling(self) -> str:
        """How the model's answers were spelt."""
        return str(self.setup.get("answer_spelling", "template"))

    @field_validator("measured")
    @classmethod
    def _has_noise_floor(cls, measured: dict[str, float]) -> dict[str, float]:
        if "noise_floor" not in measured:
            raise ValueError("it has no noise_floor")
        return measured


class Invocation(Record):
    """One command that measured. It also has the fields of its setup, such as `backend` and `device`."""

    task: str
    started: str
    """In ISO 8601 and UTC."""
    commit: str | None = None
    seconds: int | None = None
    """None if it was interrupted."""


class Manifest(Record):
    """A run folder's header. An identity field is None until something that depends on it is run."""

    format_version: int = FORMAT_VERSION
    model: str
    revision: str
    dtype: str
    template_hash: str
    layout: str | None = None
    pool_hash: str | None = None
    seed: int | None = None
    item_set: int | None = None
    system: str | None = None
    """The system prompt of the items that have none of their own."""

    shard: str | None = None
    """Which part of a run the folder holds, such as `0/3`. It is None for a whole run."""
    shard_request: str | None = None
    """A digest of what the shard was last asked for, once it has finished that."""
    backend: str = ""
    versions: dict[str, str | None] = {}
    commit: str | None = None
    built_in_pool: bool | None = None
    dropped: dict[str, int] = {}
    registry: dict[str, str] = {}
    """Each entry's hash, as it was before its primary measurements."""
    registered_late: list[str] = []
    """The beds whose entries came after those measurements."""
    beds: dict[str, BedRecord] = {}
    sweeps: dict[str, SweepRecord] = {}
    audit: AuditSettings | None = None
    audit_requests: list[AuditRequest] = []
    policy_rules: dict[str, str] = {}
    """By label, a hash of the code of each user's own policy, or the version of a built-in one that has had several."""
    switched_off: list[str] = []
    """The audit's policies that llama.cpp would not apply to this model."""
    proof: Proof | None = None
    """Why the model's architecture was admitted, as of the latest invocation."""
    checks: list[CheckRecord] = []
    invocations: list[Invocation] = []

    @property
    def judged_beds(self) -> dict[str, BedRecord]:
        """`beds`, but for the withdrawn ones, which have rows and no result."""
        return {name: record for name, record in self.beds.items() if not record.is_withdrawn}


def result_name(name: str, replies: str) -> str:
    return name if replies == "natural" else f"{name}-{replies}"


def bed_file(bed: str) -> str:
    """Where a folder keeps its copy of a custom bed."""
    return f"beds/{bed}.toml"
