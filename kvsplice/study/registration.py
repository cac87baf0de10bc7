"""Ties a run to the registry: which entries it recorded before measuring, and how it departs from them."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from kvsplice.beds.catalogue import BEDS, Registered, find_bed, withdrawal
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.core.stored_names import given_name, meaning
from kvsplice.beds.custom import CustomEntry
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import text_hash
from kvsplice.prereg.entry import BY_CLUSTER, Entry
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.store.coverage import Coverage
from kvsplice.store.manifest import BedRecord, Manifest, bed_file
from kvsplice.store.old_formats import todays_hash
from kvsplice.study.cell_states import CELL_STATES
from kvsplice.study.rows import Run

CHECKS = "checks"


@dataclass(frozen=True)
class AmendmentOutcome:
    date: datetime.date
    reason: str
    after_data: bool
    """Whether the run had measured before the amendment was made."""


def record_entries(run: Run, custom: Iterable[Registered] = ()) -> None:
    """Record the hash of every entry whose primary measurements do not exist yet."""
    manifest = run.manifest
    measured = {(meaning(cell), meaning(probe)) for cell, probe in {(key.cell, key.probe) for key in run.rows}}
    custom = list(custom)
    for record in manifest.beds.values():
        # Only the folder's copy ties a hash of the whole file to its rules, and this run may replace that copy.
        with suppress(KvspliceError):
            if record.custom and (plan := recorded_plan(run, registered_bed(run, record).entry)):
                manifest.registry[record.bed] = plan.hash
    taken = {registered.bed.name for registered in custom} | {r.bed for r in manifest.beds.values() if r.custom}
    for registered in [*(find_bed(name) for name in BEDS if name not in taken), *custom]:
        name = registered.bed.name
        judged = any(
            (run.path / "verdicts" / f"{key}.json").exists() for key, r in manifest.beds.items() if r.bed == name
        )
        has_data = any(_is_measured(registered, readout, measured) for readout in registered.bed.readouts())
        # A verdict counts as data too, or rewording a custom probe would wipe the slate clean.
        if not has_data and not (judged and measured):
            manifest.registry[name] = registered.entry.hash
        elif name not in manifest.registry:
            manifest.registry[name] = registered.entry.hash
            manifest.registered_late.append(name)
    if not measured:
        manifest.registry[CHECKS] = read_tolerances().hash


def _is_measured(registered: Registered, readout: str, measured: set[tuple[str, str]]) -> bool:
    """Whether each decisive probe has been put to some cell. `measured` holds cells and probes by their meaning."""
    seen = {
        probe
        for cell, probe in registered.decisive
        if (meaning(cell.name), meaning(probe.read_as(readout).name)) in measured
    }
    return seen == {probe for _, probe in registered.decisive}


def registered_bed(run: Run, record: BedRecord) -> Registered:
    plan = run.path / bed_file(record.bed) if record.custom else record.bed
    return find_bed(plan, record.question_span, record.python_cells)


def declared_design(run: Run, without: Collection[str] = ()) -> list[ProbedCell]:
    """Each probed cell of the folder's sweeps and beds, `without` some of those. A withdrawn bed's rows have none."""
    of_beds = [
        probed
        for record in run.manifest.judged_beds.values()
        if record.bed not in without
        for readout in record.items
        for probed in registered_bed(run, record).bed.design_for(readout)
    ]
    return of_beds + [probed for record in run.manifest.sweeps.values() for probed in record.design]


def recorded_plan(run: Run, entry: Entry) -> Entry | None:
    """The version of `entry` that the run recorded before it measured, if it recorded any of them."""
    recorded = recorded_hash(run.manifest, entry.bed)
    if recorded == text_hash(entry.text):
        return entry.versions[0]
    return next((plan for plan in entry.versions if plan.hash == recorded), None)


def amendments(run: Run, entry: Entry) -> list[AmendmentOutcome]:
    """Where the run recorded no version of the entry, each amendment counts as later than its data."""
    plan = recorded_plan(run, entry)
    before = len(plan.amended_by) if plan else 0
    # It is no amendment of a custom bed's author, and concerns only a plan that was recorded without it.
    foreign = isinstance(entry, CustomEntry) and (plan is None or plan.by_cluster)
    return [
        AmendmentOutcome(amendment.date, amendment.reason, index >= before)
        for index, amendment in enumerate(entry.amended_by)
        if not (foreign and amendment is BY_CLUSTER)
    ]


def recorded_hash(manifest: Manifest, name: str) -> str | None:
    """The hash that a folder recorded for an entry, as it is computed today."""
    recorded = manifest.registry.get(name)
    return recorded and todays_hash(recorded)


def withdrawals(run: Run) -> dict[str, str]:
    """By name, why each of the folder's withdrawn beds has no result."""
    return {name: withdrawal(record.bed) for name, record in run.manifest.beds.items() if record.is_withdrawn}


def departures(run: Run, registered: Registered, replies: str, coverage: Coverage) -> list[str]:
    """Why a result is exploratory. Empty if it is the registered one."""
    manifest, entry, settings = run.manifest, registered.entry, registered.entry.settings
    recorded = manifest.registry.get(entry.bed)
    found = {
        "the entry was added after its primary measurements were made": (
            recorded is None or entry.bed in manifest.registered_late
        ),
        "the entry has changed since this run recorded it": recorded is not None and not recorded_plan(run, entry),
        "the splice checks' tolerances have changed since this run recorded them": (
            recorded_hash(run.manifest, CHECKS) != read_tolerances().hash
        ),
        f"it is only a part, with {coverage.counted}": coverage.is_part,
        f"{coverage.asked} items, where {settings.items} are registered": coverage.asked != settings.items,
        f"seed {manifest.seed}, where {settings.seed} is registered": manifest.seed != settings.seed,
        f"item set {manifest.item_set} is not registered": manifest.item_set not in settings.item_sets,
        f"{replies} replies are not registered": replies not in settings.replies,
    }
    if recorded is not None and not recorded_plan(run, entry):
        stored = {state.cell for state in run[CELL_STATES].values()}
        for name, cell in registered.python_cells.items():
            is_new = any(given_name(other) == name for other in stored - {cell.declare(name).name})
            found[f"the cell {name} was measured before with other code, or other values that it names"] = is_new
    if registered.bed.source.uses_pool:
        found[f"layout {manifest.layout}, where {settings.layout} is registered"] = manifest.layout != settings.layout
        found["the pool is not the built-in one"] = settings.pool == "built-in" and not manifest.built_in_pool
        found["a system prompt is not registered"] = settings.pool == "built-in" and bool(manifest.system)
    return [reason for reason, holds in found.items() if holds]
