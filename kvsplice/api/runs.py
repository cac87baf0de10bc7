"""Running beds and audits, and reading run folders, from Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from kvsplice.api.arguments import checked
from kvsplice.api.cells import CellFunction, cell_codes, state_maker
from kvsplice.api.model import Model
from kvsplice.api.plans import Plan, read_plan
from kvsplice.audit.gate import MIN_TESTED, GateRule
from kvsplice.audit.judge import Judge
from kvsplice.audit.logs.case_file import DEFAULT_TURNS, cases_from
from kvsplice.audit.logs.edits import EDITS
from kvsplice.audit.logs.entries import LogEntry
from kvsplice.audit.rows import AuditRows
from kvsplice.audit.suite.cases import SUITE, suite_cases
from kvsplice.audit.suite.defaults import SUITE_TOKENS, suite_policies
from kvsplice.audit.task import ANSWER_TOKENS, Audit
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.pool_reader import ONLY_EXPORTED, choose_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.conversation.messages import MAX_TOKENS
from kvsplice.interventions.errors import KvspliceError
from kvsplice.policies.names import Named, policies_for
from kvsplice.policies.policy import Policy
from kvsplice.report.export import maps_frame, measurements_frame
from kvsplice.report.parts import parts_of
from kvsplice.runner.task import Shard
from kvsplice.store.folder import Folder
from kvsplice.store.manifest import AuditSettings
from kvsplice.study.own_frames import frame_result
from kvsplice.study.rows import Run
from kvsplice.study.task import Experiment
from kvsplice.study.verdicts import stored_bed_result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@checked
def run_bed(
    bed: Plan,
    model: Model,
    *,
    cells: Mapping[str, CellFunction] | None = None,
    items: int | None = None,
    readout: str | None = None,
    replies: str = "natural",
    seed: int = 0,
    item_set: int = 1,
    pool: str | Path | None = None,
    encoding: str = "utf-8",
    question_column: str | int | None = None,
    system: str | None = None,
    out: str | Path | None = None,
    shard: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run or resume a bed, as the command `bed` does.

    Args:
        bed: a built-in bed's name, or your own plan: a TOML file's path, or a dictionary with its keys.
        model: a model from `load`.
        cells: for your own plan, by a cell's name, a `function(model, item)` that gives its state on each item.
        items: how many items. By default it is the bed's registered number.
        readout: letters, words or both. By default it is the bed's registered one.
        replies: natural, or terse for replies of a few words.
        seed: of the draw of items.
        item_set: 1, or 2 to replicate on new questions.
        pool: a file of your own questions.
        encoding: that file's text encoding.
        question_column: its column of questions, by name, or by number if it has no header.
        system: a system prompt, for the items that have none of their own.
        out: the run folder. By default it is named for the model, under `runs/`.
        shard: such as "0/3", to measure only that part, in a folder of its own that `merge` joins to the others.
        progress: whether progress is shown.

    Returns:
        What `bed --json` prints: the `verdict`, and each readout's contrasts with their intervals. A shard
        has no result, and gives its `shard` and its `folder`.
    """
    if not isinstance(model, Model):
        raise KvspliceError("run_bed takes a model from kvsplice.load(), not a name.")
    if readout not in (None, "letters", "words", "both"):
        raise KvspliceError(f"Unknown readout {readout!r}: use letters, words or both.")
    column = None if question_column is None else str(question_column)
    questions = choose_pool(Path(pool).expanduser() if pool else None, encoding, system, column)
    for remark in questions.remarks:
        if not (cells and ONLY_EXPORTED in remark):
            warnings.warn(remark, stacklevel=3)
    sampling = Sampling(questions, items, seed, item_set, replies)
    functions = {} if cells is None else cells
    registered = find_bed(read_plan(bed), python_cells=cell_codes(functions, model, questions))
    makers = {
        name: state_maker(name, functions[name], model, questions, cell.visible)
        for name, cell in registered.python_cells.items()
    }
    part = None if shard is None else Shard.read(shard)
    experiment = Experiment(model._handle, sampling, Path(out).expanduser() if out else None, part)
    experiment.add_bed(registered, readout, makers)
    if part:
        if experiment.run_shard(shown=progress).failed:
            raise KvspliceError("A splice check fails on this model as it now is, so nothing was measured.")
        return {"shard": str(part), "folder": str(experiment.path)}
    return experiment.run(shown=progress).beds[0].model_dump(mode="json")


@checked
def analyse(frame: pd.DataFrame, plan: Plan, *, readout: str | None = None) -> dict[str, Any]:
    """Compute a plan's contrasts, intervals and verdict from measurements of your own.

    Args:
        frame: a row for each `item`, `cell` and `probe`, with its `log_odds` or its `text`. Optional columns are
            `order` (a choice's order, or a sample's number), `mass`, and `cluster` for items that are not independent.
        plan: a TOML file's path, or a dictionary with its keys. It need not declare its cells and probes.
        readout: letters or words, where the frame has both. By default it is the plan's.

    Returns:
        The `verdict`, its `meaning` and the `contrasts`. All that `run_bed` gives for a readout is there, and also
        under `readouts`. It counts as exploratory, since no run recorded the plan before the data.

    Example:
        >>> import kvsplice, pandas as pd
        >>> rows = [(item, cell, "fit", item % 3 + shift) for item in range(30) for cell, shift in (("a", 2), ("b", 0))]
        >>> frame = pd.DataFrame(rows, columns=["item", "cell", "probe", "log_odds"])
        >>> plan = {"bed": "mine", "hypothesis": "A is above B.", "primary_contrast": "D"}
        >>> plan["contrasts"] = {"D": {"probe": "fit", "cell": "a", "minus": "b"}}
        >>> plan["rules"] = [{"verdict": "ABOVE", "when": "lo(D) > 0", "meaning": "It is."}]
        >>> result = kvsplice.analyse(frame, plan)
        >>> result["verdict"], result["contrasts"]["D"]["value"]
        ('ABOVE', 2.0)
    """
    if readout not in (None, "letters", "words"):
        raise KvspliceError(f"Unknown readout {readout!r}: use letters or words.")
    registered, read_as, result = frame_result(frame, read_plan(plan), readout)
    figures = result.model_dump(mode="json")
    named = {"bed": registered.entry.bed, "primary_readout": read_as, "entry_hash": registered.entry.hash}
    return {**named, **figures, "readouts": {read_as: figures}}


@checked
def run_audit(
    cases: Iterable[Any],
    model: Model,
    *,
    policies: Named | Sequence[Named] | None = None,
    edit: str | None = None,
    turns: int = DEFAULT_TURNS,
    max_tokens: int | None = None,
    moved_keys: str = "rotate",
    fail_over: float | None = None,
    min_tested: int = MIN_TESTED,
    judge: Callable[..., Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Simulate cache policies on your own transcripts, as the command `audit` does.

    Args:
        cases: cases, requests or conversations, each as a line of an audit's file would give it. Or "suite", for the
            built-in cases.
        model: a model from `load`.
        policies: their names, or `Policy` objects of your own. By default they are those that servers run.
        edit: drop-oldest or mask-tool-results, to make cases from whole conversations.
        turns: with `edit`, how many of each conversation's last turns become cases.
        max_tokens: the most tokens of each answer. By default it is 1,024, or 6 for the suite.
        moved_keys: rotate, or keep to leave moved keys at their old positions.
        fail_over: the gate fails if a policy's share of harmful, unknown or undecided cases is over this.
        min_tested: with `fail_over`, how many edits must test each policy that could be stale.
        judge: `judge(case, answer, reference)` says whether a changed answer is safe: True, False or None.
        out: a folder to store the audit in. By default nothing is stored.
        progress: whether progress is shown.

    Returns:
        What `audit --json` prints, and under `answers` each case's row for each policy.
    """
    if not isinstance(model, Model):
        raise KvspliceError("run_audit takes a model from kvsplice.load(), not a name.")
    is_suite = isinstance(cases, str) and cases == SUITE
    if max_tokens is None:
        max_tokens = SUITE_TOKENS if is_suite else ANSWER_TOKENS
    limits = {
        "edit, fail_over and judge are for your own cases": not is_suite or (edit, fail_over, judge) == (None,) * 3,
        "cases must be a list of cases, requests or conversations": (
            is_suite or (isinstance(cases, Iterable) and not isinstance(cases, str | Path | Mapping))
        ),
        f"edit must be {' or '.join(EDITS)}": edit in (None, *EDITS),
        "turns must be 1 or more": turns >= 1,
        f"max_tokens must be from 1 to {MAX_TOKENS:,}": 1 <= max_tokens <= MAX_TOKENS,
        "moved_keys must be rotate or keep": moved_keys in ("rotate", "keep"),
        "fail_over must be from 0 to 1": fail_over is None or 0 <= fail_over <= 1,
        "min_tested must be 1 or more": min_tested >= 1,
    }
    for requirement, holds in limits.items():
        if not holds:
            raise KvspliceError(f"{requirement}.")
    file = suite_cases() if is_suite else cases_from(starmap(LogEntry, enumerate(cases, 1)), Path("cases"), edit, turns)
    settings = AuditSettings(layout=model._handle.chat.layout, moved_keys=moved_keys, max_tokens=max_tokens)
    listed = [policies] if isinstance(policies, str | Policy | type) else policies
    named = (suite_policies if is_suite else policies_for)(model._handle.checkpoint.architecture, listed)
    gate = None if fail_over is None else GateRule(fail_over, min_tested)
    own_judge = Judge(judge, getattr(judge, "__name__", type(judge).__name__)) if judge else None
    with TemporaryDirectory() as scratch:
        folder = Path(out or scratch).expanduser()
        task = Audit(model._handle, file, named, settings, folder, gate=gate, judge=own_judge)
        task.vet()
        if file.bad:
            raise KvspliceError(" ".join(f"Entry {bad.line}: {bad.cause}." for bad in file.bad[:10]))
        summary, rows = task.run(shown=progress), AuditRows(Folder(task.path))
    answers = [row for case in file.cases for row in rows.answers_of(case.id, task.labels).values()]
    return {**to_jsonable_python(summary), "answers": to_jsonable_python(answers)}


@checked
def plot_bed(
    run: str | Path, bed: str, *, readout: str | None = None, contrasts: Sequence[str] = (), ax: Axes | None = None
) -> Axes:
    """Draw a stored bed's contrasts with their intervals.

    Args:
        run: the run folder.
        bed: the bed's name.
        readout: letters or words. By default it is the bed's primary one.
        contrasts: their names. By default they are those in the primary contrast's unit.
        ax: the Matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    from kvsplice.report.bed_plots import draw_contrasts

    stored = Run.read(Path(run).expanduser())
    _require_among("bed", [bed], stored.manifest.judged_beds)
    result = stored_bed_result(stored, bed)
    _require_among("readout", [readout := readout or result.primary_readout], result.readouts)
    figures = result.readouts[readout]
    unit = figures.contrasts[figures.primary_contrast].unit
    names = list(contrasts) or [name for name, contrast in figures.contrasts.items() if contrast.unit == unit]
    _require_among("contrast", names, figures.contrasts)
    if len(units := {figures.contrasts[name].unit for name in names}) > 1:
        raise KvspliceError(f"One axis cannot show {' and '.join(sorted(units))}. Draw them apart.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    draw_contrasts(ax, f"{bed}, {readout}", figures, names)
    return ax


@checked
def load_run(run: str | Path) -> pd.DataFrame:
    """Read a run folder's measurements.

    Args:
        run: the run folder.

    Returns:
        A row for each item, cell, probe and order, with the columns that the command `export` writes.
    """
    stored = Run.read(Path(run).expanduser())
    frame = measurements_frame(stored)
    for part in parts_of(stored):
        warnings.warn(str(part.warning), stacklevel=3)
    if apart := [name for column in ("cell", "probe") for name in frame[column].unique() if name != given_name(name)]:
        warnings.warn(
            f"A name has several meanings in this run, so these keep a suffix: {', '.join(apart)}.", stacklevel=3
        )
    return frame


@checked
def load_maps(run: str | Path) -> pd.DataFrame:
    """Read the effect maps that `sweep --map` has stored.

    Args:
        run: the run folder.

    Returns:
        A row for each item, map and part, with the columns that `export --maps` writes.
    """
    return maps_frame(Run.read(Path(run).expanduser()))


@checked
def write_report(
    runs: str | Path | Sequence[str | Path], out: str | Path = "report.html", *, figures: bool = False
) -> Path:
    """Write one self-contained HTML page, as the command `report` does.

    Args:
        runs: a run folder, or several to compare.
        out: an .html file, or a folder.
        figures: whether every figure is also written as PNG and PDF, in a folder beside the page.

    Returns:
        The page's path.
    """
    from kvsplice.report import page

    folders = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    if not folders:
        raise KvspliceError("A report needs at least one run folder.")
    path = page.page_path(Path(out).expanduser())
    page.write_report(folders, path, figure_files=figures)
    return path


def _require_among(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise KvspliceError(f"This run has no {what} {name!r}. It has: {', '.join(known) or 'none'}.")
