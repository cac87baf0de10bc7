"""Runs a series' missing trials on the server, and stores each as it ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from kvsplice.client.connection import with_retries
from kvsplice.client.filler import new_nonce
from kvsplice.client.server import Server
from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.progress import ProgressStep
from kvsplice.runner.task import Progress
from kvsplice.servers.changed_model import around_the_command
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.drawing import OF_ONE_TRIAL
from kvsplice.servers.effects import all_text
from kvsplice.servers.exchange import Exchange, as_trial
from kvsplice.servers.judging import is_counted_whole
from kvsplice.servers.rows import (
    FAILURES,
    LEADS,
    OUTAGES,
    TRIALS,
    CheckFolder,
    CheckSettings,
    Failure,
    Outage,
    Series,
    Trial,
)
from kvsplice.servers.scenarios import CHANGED_MODEL, REWRITTEN_REPLY, Draw
from kvsplice.servers.words import KIND_NAMES, draw_word, named

_BLANK_TRIALS_TO_STOP, _DEAF_TRIALS_TO_STOP = 5, 12
# Reuse in any of a series' last trials shows that the cache was still in use.
_LAST_TRIALS = 8


class _Refused(KvspliceError):
    """The server still answers, but not this series' requests."""


@dataclass
class Sender:
    server: Server
    folder: CheckFolder
    settings: CheckSettings
    progress: Progress
    has_stored: bool = False
    _after_a_break: bool = True

    def run(self, several: Sequence[Series], label: str) -> None:
        """A series that the server refuses is given up, and the others go on."""
        folder = self.folder
        plans = {series: self._plan(series) for series in several if not folder.is_over(series)}
        with self.progress(label, sum(len(plan) - len(folder.of(series)) for series, plan in plans.items())) as bar:
            for series, plan in plans.items():
                try:
                    for _ in plan[len(folder.of(series)) :]:
                        self._store(self._trial(series, plan, bar))
                        bar.advance(1)
                except _Refused as refusal:
                    folder.begin(self.settings)
                    folder.add(FAILURES, [Failure(scenario=series.scenario, lead=series.lead, reason=str(refusal))])
                    bar.advance(len(plan) - len(folder.of(series)))

    def around(self, command: str, series: Series, count: int, bar: ProgressStep) -> list[Trial]:
        """The series' next `count` trials, which share one run of the user's command. They are not yet stored."""
        plan, used = self._plan(series), [trial.word for trial in self.folder.of(series)]

        def attempt() -> list[Trial]:
            draws: list[Draw] = []
            for _ in range(count):
                draws.append(self._draw(series, plan, [*used, *(draw.word for draw in draws)]))
            return around_the_command(self.server, self.settings, command, series, draws, len(used))

        trials = with_retries(attempt, bar.status)
        bar.advance(count)
        return trials

    def _plan(self, series: Series) -> list[Conditions]:
        if not series.lead:
            # A trial that brings the server down would do so each time that the check is resumed.
            return [
                conditions.without(*OF_ONE_TRIAL) if (series.scenario, index) in self.folder[OUTAGES] else conditions
                for index, conditions in enumerate(self.settings.first_stage(series.scenario))
            ]
        lead = self.folder[LEADS][series]
        return [lead.conditions] * lead.trials

    def _draw(self, series: Series, plan: Sequence[Conditions], used: Sequence[str]) -> Draw:
        word, kind = draw_word(used, len(plan), paired=self.settings.is_paired(series))
        return self.settings.draw(word, kind, new_nonce(), plan[len(used)])

    def _trial(self, series: Series, plan: Sequence[Conditions], bar: ProgressStep) -> Trial:
        try:
            return with_retries(partial(self._attempt, series, plan), bar.status)
        except KvspliceError as failure:
            # If even the plainest request fails, the fault is not this series', and the check can be resumed.
            try:
                self.server.fingerprint()
            except KvspliceError:
                self._store_outage(series, plan)
                raise failure from None
            raise _Refused(str(failure)) from None

    def _store_outage(self, series: Series, plan: Sequence[Conditions]) -> None:
        folder, index = self.folder, len(self.folder.of(series))
        if folder.header and not series.lead and (series.scenario, index) not in folder[OUTAGES]:
            folder.add(OUTAGES, [Outage(scenario=series.scenario, index=index, conditions=plan[index])])

    def _attempt(self, series: Series, plan: Sequence[Conditions]) -> Trial:
        """After an outage nobody knows what the cache holds, so each attempt draws anew."""
        after_a_break, self._after_a_break = self._after_a_break, True
        earlier = self.folder.of(series)
        draw = self._draw(series, plan, [trial.word for trial in earlier])
        trial = as_trial(series, len(earlier), draw, Exchange(self.server, self.settings, series.scenario, draw).send())
        if not series.lead and len(earlier) == len(plan) - 1:
            trial = trial.model_copy(update={"cache_in_use": self._cache_in_use([*earlier, trial])})
        self._after_a_break = after_a_break
        return trial

    def _cache_in_use(self, trials: Sequence[Trial]) -> bool | None:
        """A sound cache may have nothing to offer in a scenario, so a lack of reuse there is tested directly."""
        fit = self.settings.fit
        if not (fit and fit.reuses) or any(trial.cached_tokens for trial in trials[-_LAST_TRIALS:]):
            return None
        return fit.still_reuses(self.server)

    def _store(self, trial: Trial) -> None:
        folder = self.folder
        # A service may spread its requests over several builds, so only a change across a break counts.
        if self._after_a_break and trial.fingerprint:
            known = {earlier.fingerprint for earlier in folder[TRIALS].values() if earlier.fingerprint}
            if known and trial.fingerprint not in known:
                raise KvspliceError(
                    f"The server's fingerprint has changed since {folder.path} was begun. Choose another --out."
                )
            self._after_a_break = False
        # Only now, so that a mistyped model or a refused option does not tie the folder.
        folder.begin(self.settings)
        folder.add(TRIALS, [trial])
        self.has_stored = True
        if len(folder[TRIALS]) <= _DEAF_TRIALS_TO_STOP:
            self.stop_if_hopeless()

    def stop_if_hopeless(self) -> None:
        """Only the first trials are looked at, and only for whether they could show anything."""
        first = list(islice(self.folder[TRIALS].values(), _DEAF_TRIALS_TO_STOP))
        if len(first) >= _BLANK_TRIALS_TO_STOP and not any(all_text(t).strip() or any(t.log_probs) for t in first):
            raise KvspliceError(
                f"The server's first {len(first)} answers are empty, so nothing can be tested. "
                "A model that thinks first needs a larger --max-tokens."
            )
        if len(first) < _DEAF_TRIALS_TO_STOP or first[0].scenario in (REWRITTEN_REPLY, CHANGED_MODEL):
            return
        is_heard = any(named(f"{t.control} {all_text(t)}", [t.word, KIND_NAMES[t.kind]]) for t in first)
        if not is_heard and not (any(any(t.log_probs) for t in first) and is_counted_whole(first, self.settings)):
            raise KvspliceError(
                f"Nothing shows that the secret reaches the model: none of the first {len(first)} answers names it "
                "while it is visible. Try a larger context or --max-tokens, or another model."
            )
