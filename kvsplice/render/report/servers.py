"""Live servers' results, as the sentences and tables of a section of the page."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvsplice.audit.live import ServerAudit, is_server_audit, read_server_audit
from kvsplice.render import server_audit_tables as replays
from kvsplice.render.formats import number
from kvsplice.render.report.verdict_lines import Tone
from kvsplice.render.tables import TextTable, text_table
from kvsplice.render.terminal.server_check import meaning, notes
from kvsplice.servers import ServerCheck, is_server_check, read_server_check
from kvsplice.servers.result import ScenarioResult, Verdict
from kvsplice.store.run import MANIFEST

_CHECK_METHOD = (
    "A server check shows the server a word, takes the word out of the transcript, and asks again. A sound server's "
    "answers cannot depend on it. Each scenario removes the word in another way, and is tested twice: by whether "
    "answers name the word, and by whether their log-probabilities shift with it. Brackets hold 95% intervals."
)
_AUDIT_METHOD = (
    "A server audit sends each case's history, and then its edited transcript three times: once warm, with the "
    "history's cache, and twice cold, with the cache off. The second cold answer shows the server's own noise."
)


@dataclass(frozen=True)
class ServerSection:
    """Any result of a live server. To show another kind, add it in `server_sections`."""

    name: str
    """Tells it from the other sections, in its address."""
    title: str
    tone: Tone
    answer: list[str]
    notes: list[str]
    tables: list[TextTable]


def holds_a_run(folder: Path) -> bool:
    """Also true of a folder that holds nothing known, so that it is refused as any other command refuses it."""
    return (folder / MANIFEST).exists() or not (is_server_check(folder) or is_server_audit(folder))


def server_sections(folders: Iterable[Path]) -> list[ServerSection]:
    distinct = list(dict.fromkeys(folder.resolve() for folder in folders))
    names = [folder.name for folder in distinct]
    sections = []
    for index, folder in enumerate(distinct, 1):
        name = folder.name if names.count(folder.name) == 1 else f"{folder.name}-{index}"
        if is_server_check(folder):
            sections.append(_check_section(f"check-{name}", read_server_check(folder)))
        if is_server_audit(folder):
            sections.append(_audit_section(f"audit-{name}", read_server_audit(folder)))
    return sections


def _audit_section(name: str, audit: ServerAudit) -> ServerSection:
    cases, found = replays.worst_first(audit.cases), audit.explanation
    fits = [replays.fit_table(found)] if found else []
    tables = [replays.comparison_table(audit), *fits, replays.flips_table(cases), replays.cases_table(cases)]
    return ServerSection(
        name=name,
        title=f"Server audit of {audit.settings.served_model} at {audit.settings.url}",
        tone="finding" if audit.tested else "no-finding",
        answer=[*replays.findings(audit), *replays.cautions(audit)],
        notes=[
            _AUDIT_METHOD,
            replays.LEGEND,
            *([f"The simulated model is {found.model}. {replays.FIT_LEGEND}"] if found else []),
            replays.CAVEAT,
            f"The audit began at {audit.started}.",
        ],
        tables=[table for table in tables if table.rows],
    )


def _check_section(name: str, check: ServerCheck) -> ServerSection:
    header = ("scenario", "verdict", "names the hidden word", "p", "clearest shift, nats", "p", "cached tokens")
    examples = ((s.name, s.example.word, s.example.control, s.example.answer) for s in check.scenarios)
    return ServerSection(
        name=name,
        title=f"Server check of {check.settings.served_model} at {check.settings.url}",
        tone="finding" if check.verdict in (Verdict.STALE, Verdict.NONE_FOUND) else "no-finding",
        answer=[f"{check.verdict}. {meaning(check)}"],
        notes=[*notes(check), _CHECK_METHOD, f"The check began at {check.started}, and has {check.trials} trials."],
        tables=[
            text_table(header, map(_scenario_row, check.scenarios)),
            text_table(("example", "hidden word", "answer while visible", "answer once gone"), examples),
        ],
    )


def _scenario_row(scenario: ScenarioResult) -> tuple[str, ...]:
    leaks, log_probs = scenario.leaks, scenario.log_probs
    shift = log_probs.shift if log_probs else None
    return (
        scenario.name,
        scenario.verdict,
        f"{leaks.count} of {leaks.n} [{number(leaks.lo)}, {number(leaks.hi)}]",
        f"{leaks.p:.2g}",
        f"{number(shift.nats)} [{number(shift.lo)}, {number(shift.hi)}]" if shift else "",
        f"{log_probs.p:.2g}" if log_probs else "",
        "not reported" if scenario.cached_tokens is None else f"{scenario.cached_tokens} of {scenario.prompt_tokens}",
    )
