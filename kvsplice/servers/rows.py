"""A server check's folder: its settings, and its trials, leads, failures and outages as JSON Lines."""

from __future__ import annotations

from collections import Counter
from itertools import count, takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from kvsplice.interventions.errors import KvspliceError
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.drawing import Scope, first_stage
from kvsplice.servers.fitting import Fit
from kvsplice.servers.scenarios import CHANGED_MODEL, SCENARIOS, Draw, Requests
from kvsplice.store.folder import Table
from kvsplice.store.server import Frozen, ServerFolder, ServerHeader

# With fewer, even a perfect split of the log-probabilities would not reliably reach the level.
MIN_TRIALS, DEFAULT_TRIALS, MAX_TRIALS = 20, 24, 2000
LogProbs = list[dict[str, FiniteFloat]]
"""An answer's likeliest tokens, at each of its first positions."""
Purpose = Literal["second look", "suspect", "narrowing", "smallest", "command in each trial"]
"""Of a lead. A `second look` ranks a suspect, and `narrowing` seeks the `smallest` conditions that show a fault.

Those two have a few trials, and are never judged.
"""
UNJUDGED: tuple[Purpose, ...] = ("second look", "narrowing")


class Series(NamedTuple):
    """Trials that are judged together: a scenario's first stage, or those that follow one lead."""

    scenario: str
    lead: int = 0


class CheckSettings(Frozen):
    """A server check's design.

    It is fixed before the first trial. Adding trials after seeing a result would raise the chance of a false STALE.
    """

    url: str
    served_model: str
    trials: int = Field(ge=MIN_TRIALS, le=MAX_TRIALS)
    """For each scenario, and for each lead."""
    passage_tokens: int
    max_tokens: int
    text_only: bool
    scenarios: list[str]
    """Those that were asked for."""
    context_tokens: int | None = None
    longest_tokens: int | None = None
    """None where no conditions are drawn, and every trial is plain."""
    most_leads: NonNegativeInt = 0
    seed: int = 0
    """Of the conditions. The words are never seeded."""
    risky: bool = False
    fit: Fit | None = None
    """How the prompts were fitted to the server, if they have been."""

    @property
    def planned(self) -> list[str]:
        """The scenarios that are run."""
        return [name for name in self.scenarios if not (self.fit and name in self.fit.left_out)]

    @property
    def takes_risks(self) -> bool:
        """Whether the server is sent what has brought down servers with hybrids."""
        return self.risky or not (self.fit and self.fit.may_be_hybrid)

    @property
    def scope(self) -> Scope:
        if not (fit := self.fit):
            return Scope(self.passage_tokens, self.longest_tokens or 0)
        return Scope(
            fit.passage_tokens,
            fit.longest_tokens,
            bool(fit.tool_choice),
            fit.streams,
            self.takes_risks,
            fit.has_replicas,
        )

    @property
    def tool_choice(self) -> str:
        return (self.fit and self.fit.tool_choice) or "auto"

    def is_paired(self, series: Series) -> bool:
        """Whether its conditions are drawn, for two trials at a time."""
        return self.longest_tokens is not None and not series.lead and series.scenario != CHANGED_MODEL

    def first_stage(self, scenario: str) -> list[Conditions]:
        if self.is_paired(Series(scenario)):
            return first_stage(scenario, self.trials, self.scope, self.seed)
        return [Conditions()] * self.trials

    def draw(self, word: str, kind: int, nonce: str, conditions: Conditions) -> Draw:
        passage_tokens, fillers = conditions.passage_tokens or self.scope.passage_tokens, self.fit and self.fit.fillers
        return Draw(word, kind, nonce, passage_tokens, fillers or 0, conditions, self.takes_risks)

    def requests(self, trial: Trial) -> Requests:
        return SCENARIOS[trial.scenario].requests(self.draw(trial.word, trial.kind, trial.nonce, trial.conditions))


class Answer(Frozen):
    text: str
    """After any reasoning."""
    log_probs: LogProbs


class Trial(Frozen):
    """One history that held a word, and the follow-up from which the word was gone."""

    scenario: str
    lead: NonNegativeInt = 0
    """The number of the lead that it follows, or 0 in the first stage."""
    index: NonNegativeInt
    nonce: str = Field(pattern="^[0-9]{1,18}$")
    word: str
    kind: Literal[0, 1]
    """The word's group: 0 for an animal, 1 for a city."""
    conditions: Conditions = Conditions()
    control: str
    """The answer to the history, in which the word was still visible."""
    answer: str
    """The answer to the follow-up, after any reasoning."""
    log_probs: LogProbs
    """The follow-up's."""
    other_answers: list[Answer] = Field(default_factory=list)
    """To the trial's other requests that lack the word, such as a repeated follow-up."""
    old_answers: list[Answer] = Field(default_factory=list)
    """In `changed-model`, the old model's answers to another job's prompt and to the history."""
    history_tokens: int | None
    generated_tokens: int | None = None
    """Of the history's answer, or at least as many where the server gives no count."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """This and `prompt_tokens` are the follow-up's, as the server reports them."""
    cache_in_use: bool | None = None
    """In a series' last trial, what a direct test of the cache showed, if one was needed."""
    fingerprint: str | None

    @property
    def series(self) -> Series:
        return Series(self.scenario, self.lead)

    @property
    def answers(self) -> list[Answer]:
        """All whose prompts lack the word, the follow-up's first."""
        return [Answer.model_construct(text=self.answer, log_probs=self.log_probs), *self.other_answers]


class Plan(NamedTuple):
    """A lead that has no number yet."""

    scenario: str
    purpose: Purpose
    conditions: Conditions
    trials: int
    reason: str = ""


class Lead(Frozen):
    """New trials of one scenario under fixed conditions. It is stored before the first of them."""

    number: PositiveInt
    scenario: str
    purpose: Purpose
    conditions: Conditions
    trials: PositiveInt
    reason: str = ""

    @property
    def series(self) -> Series:
        return Series(self.scenario, self.number)


class Failure(Frozen):
    """Why a series was given up, while the server still answered other requests."""

    scenario: str
    lead: NonNegativeInt
    reason: str


class Outage(Frozen):
    """A trial of the first stage after which the server answered nothing. It is sent again in a plainer form."""

    scenario: str
    index: NonNegativeInt
    conditions: Conditions


TRIALS = Table("server_trials.jsonl", Trial.model_validate, lambda trial: (*trial.series, trial.index))
LEADS = Table("server_leads.jsonl", Lead.model_validate, lambda lead: lead.series)
FAILURES = Table("server_failures.jsonl", Failure.model_validate, lambda row: Series(row.scenario, row.lead))
OUTAGES = Table("server_outages.jsonl", Outage.model_validate, lambda row: (row.scenario, row.index))


class CheckFolder(ServerFolder[CheckSettings]):
    HEADER, ROWS, SHAPE, HOLDS = "server_check.json", TRIALS, ServerHeader[CheckSettings], "server check"
    FORMAT = 2

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        super().__init__(path, writable=writable)
        if not self.header:
            self.require_absent([LEADS.file, FAILURES.file, OUTAGES.file])
        elif unknown := set(self.header.settings.scenarios) - {*SCENARIOS}:
            raise KvspliceError(f"{path} has the scenario {min(unknown)!r}, which needs a newer kvsplice.")
        counts: Counter[Series] = Counter()
        for trial in self[TRIALS].values():
            if not trial.index == counts[trial.series] < self.planned_trials(trial.series):
                raise KvspliceError(
                    f"{path / TRIALS.file} is damaged: trial {trial.index} of {trial.scenario} is astray."
                )
            counts[trial.series] += 1

    def of(self, series: Series) -> list[Trial]:
        held = self[TRIALS]
        return [held[key] for key in takewhile(held.__contains__, ((*series, index) for index in count()))]

    def planned_trials(self, series: Series) -> int:
        if series.lead:
            return self[LEADS][series].trials if series in self[LEADS] else 0
        return self.begun.settings.trials if series.scenario in self.begun.settings.planned else 0

    def is_whole(self, series: Series) -> bool:
        return bool(self.header) and (*series, self.planned_trials(series) - 1) in self[TRIALS]

    def is_over(self, series: Series) -> bool:
        return self.is_whole(series) or series in self[FAILURES]

    def is_settled(self, scenario: str) -> bool:
        """Whether no trial of the scenario is still to come."""
        own = [Series(scenario), *(series for series in self[LEADS] if series.scenario == scenario)]
        if not all(map(self.is_over, own)):
            return False
        return self.begun.leads_followed or not self.begun.settings.most_leads or scenario == CHANGED_MODEL

    def add_lead(self, plan: Plan) -> Series:
        lead = Lead(number=len(self[LEADS]) + 1, **plan._asdict())
        self.add(LEADS, [lead])
        return lead.series

    def leads(self, purpose: Purpose) -> list[Lead]:
        return [lead for lead in self[LEADS].values() if lead.purpose == purpose]

    def end_second_stage(self) -> None:
        self.header = self.begun.model_copy(update={"leads_followed": True})
        self.save(self.HEADER, self.header)
