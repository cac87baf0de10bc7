"""The hidden-word test, as a task on a live server: a wide first stage, its leads, and the user's own command."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from kvsplice.client.connection import with_retries
from kvsplice.client.server import Server
from kvsplice.client.verdict import ServerVerdict
from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.progress import tell
from kvsplice.runner.server_task import ServerTask
from kvsplice.runner.task import Progress
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.cost import CheckCost, cost_of, second_stage, second_stage_left
from kvsplice.servers.design import CheckDesign
from kvsplice.servers.exchange import requests_of
from kvsplice.servers.fitting import DEFAULT_LONGEST, Wanted, fit_to
from kvsplice.servers.judging import ScenarioResult, judge_series
from kvsplice.servers.leads import (
    SECOND_LOOK_SHARE,
    SECOND_LOOK_TRIALS,
    Suspect,
    after_a_second_look,
    ranked,
    suspects_of,
)
from kvsplice.servers.narrowing import KEPT_BACK, narrowed, shows_again, step_trials
from kvsplice.servers.result import ServerCheck, clearest, read_server_check
from kvsplice.servers.rows import TRIALS, CheckFolder, Plan, Purpose, Series, Trial
from kvsplice.servers.scenarios import ABANDONED, CHANGED_MODEL
from kvsplice.servers.sender import Sender


@dataclass
class Check(ServerTask[CheckFolder, str, ServerCheck]):
    """The hidden-word test. A unit is a scenario."""

    server: Server
    path: Path
    design: CheckDesign
    _sender: Sender | None = None

    @property
    def has_stored(self) -> bool:
        """Whether this call has added a trial, so that the folder is about the server that is there now."""
        return bool(self._sender and self._sender.has_stored)

    def cost(self) -> CheckCost:
        """Sends nothing and writes nothing."""
        stored = self.open(writable=False)
        return cost_of(stored, self._settings, knows_the_model=bool(self.server.served_model))

    def open(self, *, writable: bool) -> CheckFolder:
        stored, command = CheckFolder(self.path, writable=writable), self.design.between_command
        stored.require(**self.design.given, url=self.server.url, served_model=self.server.served_model)
        self._settings = stored.begun.settings if stored.header else self.design.settings(self.server.url)
        if command and CHANGED_MODEL not in self._settings.scenarios:
            raise KvspliceError(f"{self.path} was begun without --between-command. Choose another --out.")
        if not command and CHANGED_MODEL in self.pending(stored):
            raise KvspliceError(f"The scenario {CHANGED_MODEL} needs --between-command.")
        return stored

    def units(self) -> Iterable[tuple[int, str]]:
        return enumerate(self._settings.planned)

    def lacks(self, folder: CheckFolder, unit: str) -> bool:
        return not folder.is_settled(unit)

    def measure(self, folder: CheckFolder, units: list[str], progress: Progress) -> None:
        if not folder.header:
            self._fit()
        self._sender = sender = Sender(self.server, folder, self._settings, progress)
        sender.stop_if_hopeless()
        first_stage = [Series(name) for name in self._settings.planned if name != CHANGED_MODEL]
        sender.run(first_stage, "First stage")
        if first_stage and self._settings.most_leads and not folder.begun.leads_followed:
            _follow_leads(sender, [folder.of(series) for series in first_stage if folder.is_whole(series)])
            folder.end_second_stage()
        # Last, since it changes the server.
        if CHANGED_MODEL in units and self.design.between_command:
            _change_the_model(sender, self.design.between_command)

    def conclude(self, folder: CheckFolder) -> ServerCheck:
        return read_server_check(self.path)

    def _fit(self) -> None:
        settings, design = self._settings, self.design
        wanted = Wanted(
            scenarios=settings.scenarios,
            passage_tokens=design.passage_tokens,
            longest_tokens=settings.longest_tokens or DEFAULT_LONGEST,
            context_tokens=settings.context_tokens,
            hang_ups=design.risky or ABANDONED in design.scenarios,
        )
        fit = with_retries(partial(fit_to, self.server, wanted), tell)
        self._settings = settings.model_copy(update={"served_model": self.server.model, "fit": fit})
        if not self._settings.planned:
            name, obstacle = next(iter(fit.left_out.items()))
            raise KvspliceError(f"The scenario {name} cannot be put to this server, since {obstacle}.")


def _follow_leads(sender: Sender, first_stage: list[list[Trial]]) -> None:
    """The suspects are ranked from stored rows alone, so a check that is resumed comes to the same leads."""
    folder, settings = sender.folder, sender.settings
    stale: list[ScenarioResult] = []
    for _, scenario, conditions, reason in ranked(_looked_at_again(sender, suspects_of(first_stage, settings))):
        kept_back = KEPT_BACK * settings.trials if stale else 0
        if series := _lead(folder, Plan(scenario, "suspect", conditions, settings.trials, reason), kept_back):
            sender.run([series], f"A lead in {scenario}")
            if folder.is_whole(series):
                result = judge_series(folder.of(series), settings)
                if result.verdict is ServerVerdict.STALE:
                    stale.append(result)
    if stale:
        _narrow(sender, clearest(stale))


def _looked_at_again(sender: Sender, suspects: list[Suspect]) -> list[Suspect]:
    """A few new trials for each of the first suspects, as far as their share of the second stage goes."""
    folder, looks = sender.folder, {}
    kept_back = round((1 - SECOND_LOOK_SHARE) * second_stage(folder))
    for suspect in suspects:
        plan = Plan(suspect.scenario, "second look", suspect.conditions, SECOND_LOOK_TRIALS, suspect.reason)
        if not (series := _lead(folder, plan, kept_back)):
            break
        looks[series] = suspect
    sender.run(list(looks), "Second looks")
    return [
        after_a_second_look(suspect, folder.of(series)) for series, suspect in looks.items() if folder.is_whole(series)
    ]


def _lead(folder: CheckFolder, plan: Plan, kept_back: int) -> Series | None:
    """The stored lead with this plan, or a new one. None if that would not leave `kept_back` requests."""
    for lead in folder.leads(plan.purpose):
        if (lead.scenario, lead.conditions) == (plan.scenario, plan.conditions):
            return lead.series
    if plan.trials * requests_of(plan.scenario, plan.conditions) + kept_back > second_stage_left(folder):
        return None
    if plan.purpose == "suspect" and len(folder.leads("suspect")) >= folder.begun.settings.most_leads:
        return None
    return folder.add_lead(plan)


def _narrow(sender: Sender, found: ScenarioResult) -> None:
    folder, settings, scenario = sender.folder, sender.settings, found.name
    start = simplest = found.conditions or Conditions()

    def tried(purpose: Purpose, conditions: Conditions, trials: int, kept_back: int) -> list[Trial]:
        """No trials if they would not leave `kept_back` requests, or if the server refuses them."""
        if not (series := _lead(folder, Plan(scenario, purpose, conditions, trials), kept_back)):
            return []
        sender.run([series], "Narrowing" if purpose == "narrowing" else "Confirming")
        return folder.of(series) if folder.is_whole(series) else []

    @cache
    def shows(conditions: Conditions) -> bool:
        nonlocal simplest
        # What it started from is confirmed already.
        candidates = (own for own in (conditions, simplest) if own != start)
        to_confirm = settings.trials * max((requests_of(scenario, own) for own in candidates), default=0)
        trials = tried("narrowing", conditions, step_trials(found), to_confirm)
        if is_seen := bool(trials) and shows_again(trials, found):
            simplest = conditions
        return is_seen

    if (smallest := narrowed(scenario, start, shows)) != start:
        tried("smallest", smallest, settings.trials, 0)


def _change_the_model(sender: Sender, command: str) -> None:
    """The command runs once for all trials. Unless that decides the matter, it then runs in each of as many more."""
    folder, settings, once = sender.folder, sender.settings, Series(CHANGED_MODEL)
    if not folder.is_whole(once):
        if folder.of(once):
            raise KvspliceError(f"{folder.path} holds only a part of {CHANGED_MODEL}. Choose another --out.")
        with sender.progress("Around the command", settings.trials) as bar:
            trials = sender.around(command, once, settings.trials, bar)
        folder.begin(settings)
        is_decided = trials[-1].cache_in_use or judge_series(trials, settings).verdict is ServerVerdict.STALE
        if not (is_decided or folder.leads("command in each trial")):
            folder.add_lead(Plan(CHANGED_MODEL, "command in each trial", Conditions(), settings.trials))
        folder.add(TRIALS, trials)
    for lead in folder.leads("command in each trial"):
        with sender.progress("With the command in each trial", lead.trials - len(folder.of(lead.series))) as bar:
            while not folder.is_whole(lead.series):
                folder.add(TRIALS, sender.around(command, lead.series, 1, bar))
