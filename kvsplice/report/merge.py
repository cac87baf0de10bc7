"""Joins run folders, such as the shards of one run, into a new one. It only reads its inputs."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvsplice.audit.judge import JUDGE_VERDICTS
from kvsplice.audit.rows import ANSWERS, CASES, PROBE_ROWS
from kvsplice.beds.items.item import kind_of, number_of
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.comparison import COMPARISON
from kvsplice.report.parts import parts_of
from kvsplice.store.files import explained, replace_file
from kvsplice.store.folder import Table
from kvsplice.store.manifest import Manifest
from kvsplice.store.model import IDENTITY, ITEM_FILES, MANIFEST, identity_differences, with_identity
from kvsplice.study.cell_states import CELL_STATES
from kvsplice.study.maps import MAPS
from kvsplice.study.registration import CHECKS, recorded_hash
from kvsplice.study.rows import MEASUREMENTS, Run
from kvsplice.study.sweeps import sweep_results
from kvsplice.study.verdicts import bed_results

_TABLES: tuple[Table[Any], ...] = (MEASUREMENTS, ANSWERS, PROBE_ROWS, JUDGE_VERDICTS, CELL_STATES, MAPS)


def merge_runs(paths: Sequence[Path], out: Path) -> Run:
    """`out` appears whole, or not at all."""
    runs = _in_shard_order([Run.read(path) for path in {path.resolve(): path for path in paths}.values()])
    if any(out.resolve().is_relative_to(run.path.resolve()) for run in runs):
        raise KvspliceError(f"{out} is one of the folders to merge, or lies in one. Choose another --out.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise KvspliceError(f"{out} is not empty. Merge into a new folder.")
    manifest = runs[0].manifest.model_copy(deep=True, update={"shard": None, "shard_request": None})
    for run in runs[1:]:
        manifest = _joined(manifest, run)
    with explained(out):
        out.resolve().parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".merging-", dir=out.resolve().parent) as scratch:
            _write(runs, manifest, Path(scratch, "run"))
            Path(scratch, "run").replace(out.resolve())
    return Run.read(out)


def _in_shard_order(runs: list[Run]) -> list[Run]:
    """Refuse shards that are not all the parts of one finished request."""
    names = [run.manifest.shard for run in runs]
    if not any(names):
        return runs
    counts = {name and int(name.partition("/")[2]) for name in names}
    if len(counts) > 1 or len(set(names)) < len(names):
        held = "; ".join(f"{run.path} is {run.manifest.shard or 'a whole run'}" for run in runs)
        raise KvspliceError(f"These are not the shards of one run, each once: {held}.")
    count = int(counts.pop() or 0)
    wanted = [f"{number}/{count}" for number in range(count)]
    if missing := [name for name in wanted if name not in names]:
        raise KvspliceError(f"Missing shards: {', '.join(missing)}. Run them, and name their folders too.")
    if unfinished := [f"{run.manifest.shard} in {run.path}" for run in runs if not run.manifest.shard_request]:
        raise KvspliceError(f"Unfinished shards: {', '.join(unfinished)}. Rerun their commands to resume them.")
    return sorted(runs, key=lambda run: wanted.index(str(run.manifest.shard)))


def _joined(ours: Manifest, run: Run) -> Manifest:
    theirs = run.manifest
    identity = {key: value for key in IDENTITY if (value := getattr(ours, key)) is not None}
    if difference := identity_differences(theirs, identity) or _other_difference(ours, theirs):
        raise KvspliceError(f"{run.path} holds another run than the first folder: {difference}.")
    ours = with_identity(ours, {key: getattr(theirs, key) for key in (*IDENTITY, "audit", "built_in_pool", "proof")})
    # An entry counts as recorded in advance only by a folder that has its data.
    ours.registry = (
        theirs.registry
        | ours.registry
        | {r.bed: theirs.registry[r.bed] for r in theirs.beds.values() if r.bed in theirs.registry}
    )
    for name, bed in theirs.beds.items():
        record = ours.beds.setdefault(name, bed)
        record.items |= {readout: max(count, record.items.get(readout, 0)) for readout, count in bed.items.items()}
    for name, sweep in theirs.sweeps.items():
        ours.sweeps[name] = ours.sweeps.get(name, sweep).merged(sweep)
    ours.audit_requests += [request for request in theirs.audit_requests if request not in ours.audit_requests]
    ours.registered_late = sorted({*ours.registered_late, *theirs.registered_late})
    ours.switched_off = sorted({*ours.switched_off, *theirs.switched_off})
    ours.policy_rules |= theirs.policy_rules
    ours.dropped = ours.dropped or theirs.dropped
    ours.checks += [record for record in theirs.checks if record not in ours.checks]
    ours.invocations = sorted([*ours.invocations, *theirs.invocations], key=lambda invocation: invocation.started)
    return ours


def _other_difference(ours: Manifest, theirs: Manifest) -> str:
    if ours.audit and theirs.audit and ours.audit != theirs.audit:
        return f"its audit has {theirs.audit}, not {ours.audit}"
    for name in sorted(ours.beds.keys() & theirs.beds.keys()):
        if ours.beds[name].python_cells != theirs.beds[name].python_cells:
            return f"the cells of its bed {name} have other code"
    labels = [
        {label for request in manifest.audit_requests for label in request.policies} for manifest in (ours, theirs)
    ]
    for label in sorted(labels[0] & labels[1]):
        if ours.policy_rules.get(label) != theirs.policy_rules.get(label):
            return f"its policy {label} has other code"
    if len({record.spelling for record in (*ours.checks, *theirs.checks)}) > 1:
        return "it was read with another spelling of the answers"
    shared = {r.bed for r in ours.beds.values()} & {r.bed for r in theirs.beds.values()}
    for name in [*sorted(shared), CHECKS, COMPARISON]:
        if len({recorded_hash(manifest, name) for manifest in (ours, theirs) if name in manifest.registry}) > 1:
            return f"it recorded another registry entry for {name}"
    return ""


def _write(runs: list[Run], manifest: Manifest, path: Path) -> None:
    for run in runs[1:]:
        if run.manifest.shard_request != runs[0].manifest.shard_request:
            raise KvspliceError(
                f"{run.path} was last asked for other work than {runs[0].path}. Give every shard the same command."
            )
    tables = shutil.ignore_patterns(".*", MANIFEST, ITEM_FILES, CASES.file, *(table.file for table in _TABLES))
    for run in reversed(runs):
        for file in (file for file in run.path.rglob("*") if file.is_file() and not tables(run.path, [file.name])):
            replace_file(path / file.relative_to(run.path), file.read_bytes())
    path.mkdir(exist_ok=True)
    merged = Run(path, manifest, writable=True)
    items = _union(runs, [run.items for run in runs])
    merged.add_items(sorted(items.values(), key=lambda item: (kind_of(item.item), number_of(item.item))))
    cases = _union(runs, [run[CASES] for run in runs])
    merged.add(CASES, (cases[name] for name in _case_order(runs)))
    for table in _TABLES:
        merged.add(table, _union(runs, [run[table] for run in runs]).values())
    for part in parts_of(merged):
        raise KvspliceError(
            f"Together these folders have only {part.counted} of {part.result}. One of them is unfinished, or was cut "
            "short in copying. Copy it again, or rerun each folder's command, which measures only what it lacks."
        )
    merged.save_manifest()
    for name, result in bed_results(merged).items():
        merged.save(f"verdicts/{name}.json", result)
    for name, sweep in sweep_results(merged).items():
        merged.save(f"sweeps/{name}.json", sweep)


def _union(runs: list[Run], tables: list[dict[Any, Any]]) -> dict[Any, Any]:
    rows: dict[Any, Any] = {}
    for run, table in zip(runs, tables, strict=True):
        for key, row in table.items():
            if rows.setdefault(key, row) != row:
                raise KvspliceError(
                    f"{run.path} and another folder hold different rows of {key!r}, so neither can be chosen."
                )
    return rows


def _case_order(runs: list[Run]) -> list[str]:
    """As in the audited file, whose logs were dealt to the shards in turn. A bootstrap depends on the order."""
    places: dict[str, tuple[int, int]] = {}
    for shard, run in enumerate(runs):
        logs = accumulate(case.lineage is None for case in run[CASES].values())
        places |= {name: (log, shard) for name, log in zip(run[CASES], logs, strict=True)}
    return sorted(places, key=places.__getitem__)
