"""Predicts a server's stored answers with a local model, under each policy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsplice.audit.cases import Case
from kvsplice.audit.live.records import MODEL_FOLDER, PREDICTIONS, ReplayFolder
from kvsplice.audit.live.requests import history_of
from kvsplice.audit.live.rows import Answer, PolicyGap, Prediction, Replay
from kvsplice.audit.policies import Served, serve
from kvsplice.audit.preparation import PreparedCase
from kvsplice.audit.reading.case_file import CaseFile
from kvsplice.audit.rendering import require_conversations
from kvsplice.audit.runner import require_same_settings
from kvsplice.audit.transcript import Transcript
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Query, Score
from kvsplice.interventions.states import State
from kvsplice.runner.lifecycle import estimate_task, run_task
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.runner.progress import answered_jobs
from kvsplice.store.files import append_lines, mend_tail
from kvsplice.store.manifest import AuditSettings
from kvsplice.store.run import Run
from kvsplice.store.writer import Writer

SERVER_POLICIES = (
    "prefix",
    *(f"llama.cpp:{least}" for least in (256, 128, 64, 32, 16, 8)),
    "chunks:0",
    "chunks:16",
    "keep-downstream",
    "keep-all",
)
NO_LOG_PROBS = "the server gave no log-probabilities of this model's tokens"
OTHER_PROMPT = "the server's prompt has another length than this model's template gives"


@dataclass(frozen=True)
class Predictor:
    """A task whose run folder lies inside `folder`, which holds the replays."""

    handle: ModelHandle
    file: CaseFile
    policies: Sequence[str]
    settings: AuditSettings
    folder: Path

    def vet(self) -> None:
        """Before any request: set aside each case that this model cannot run, and refuse another model's folder."""
        chat, causes = self.handle.chat, {}
        if not chat.template:
            chat.require_template()
        require_conversations(chat)
        for case in self.file.cases:
            try:
                PreparedCase(chat, case, self.settings).vet(self.policies)
                _transcript(chat, case, thinking=False)
            except KvspliceError as error:
                causes[str(case.id)] = str(error)
        self.file.set_aside(causes)
        estimate_task(replace(self, file=CaseFile(self.file.path)), self.handle, self.folder / MODEL_FOLDER)

    def run(self) -> None:
        run_task(self, self.handle, self.folder / MODEL_FOLDER)

    @property
    def name(self) -> str:
        return "audit --server"

    @property
    def identity(self) -> dict[str, Any]:
        return {}

    def enter(self, run: Run) -> bool:
        require_same_settings(run, self.settings)
        run.manifest.audit = self.settings
        return bool(self._pending())

    def store_inputs(self, run: Writer) -> None:
        if (run.path / PREDICTIONS).exists():
            mend_tail(run.path / PREDICTIONS)

    def measure(self, run: Run, engine: Engine, *, shown: bool) -> None:
        pending, rotate = self._pending(), self.settings.moved_keys == "rotate"
        comparisons = (_Comparison(self.handle.chat, *lacking, rotate=rotate) for lacking in pending)
        groups = ((comparison, comparison.queries) for comparison in comparisons)
        for job in answered_jobs(engine, groups, "Predictions", len(pending), shown=shown):
            append_lines(run.path / PREDICTIONS, [comparison.row(answers) for comparison, answers in job])

    def conclude(self, run: Writer) -> None:
        """The summary is of the whole folder, replays included."""

    def _pending(self) -> list[tuple[Case, Replay, list[str]]]:
        """Each replay that read its history, with the policies that have yet to predict it."""
        stored = ReplayFolder(self.folder)
        predictions, pending = stored.predictions(), []
        for case in self.file.cases:
            replay, earlier = stored.replays.get(str(case.id)), predictions.get(str(case.id))
            lacking = [policy for policy in self.policies if not earlier or policy not in earlier.policies]
            if replay and replay.read_the_history and lacking and not (earlier and earlier.obstacle):
                pending.append((case, replay, lacking))
        return pending


class _Comparison:
    """The queries that predict one replay, and the row that their answers make."""

    def __init__(self, chat: Chat, case: Case, replay: Replay, policies: list[str], *, rotate: bool) -> None:
        self._replay = replay
        self._warm, self._cold = _by_token_id(chat, replay.warm), _by_token_id(chat, replay.cold)
        transcript = _as_served(chat, case, replay)
        self._obstacle = NO_LOG_PROBS if not (self._warm and self._cold) else None if transcript else OTHER_PROMPT
        self._served: dict[str, Served] = {}
        self.queries: list[Query] = []
        if transcript and not self._obstacle:
            self._served = {policy: serve(policy, transcript, rotate=rotate) for policy in policies}
            warm = (_score(served.state, self._warm) for served in self._served.values())
            # Policies that come to the same state share a query, so that their gaps are equal.
            self.queries = list(dict.fromkeys([_score(State(transcript.visible), self._cold), *warm]))

    def row(self, answers: Sequence[Sequence[float]]) -> Prediction:
        """`answers` are in the order of `queries`."""
        answered = dict(zip(self.queries, answers, strict=True))
        gaps = {
            policy: PolicyGap(
                gap=_gap(answered[_score(served.state, self._warm)], self._warm),
                reused_tokens=served.reused,
                stale=bool(served.stale),
            )
            for policy, served in self._served.items()
        }
        return Prediction(
            case=self._replay.case,
            sent=self._replay.sent,
            cold_gap=_gap(answers[0], self._cold) if answers else 0,
            policies=gaps,
            obstacle=self._obstacle,
        )


def _as_served(chat: Chat, case: Case, replay: Replay) -> Transcript | None:
    """The two requests in tokens, if they are as long as the server said. Servers differ in thinking by default."""
    reported = (replay.history_tokens, replay.warm.prompt_tokens)
    for thinking in (False, True) if chat.thinking_switches else (False,):
        transcript = _transcript(chat, case, thinking=thinking)
        lengths = (len(transcript.cached), len(transcript.visible))
        if all(theirs in (None, ours) for theirs, ours in zip(reported, lengths, strict=True)):
            return transcript
    return None


def _transcript(chat: Chat, case: Case, *, thinking: bool) -> Transcript:
    """`thinking` holds where the case does not set it."""
    default = dict.fromkeys(chat.thinking_switches, thinking)
    history, visible = (
        replace(prompt, variables=default | prompt.variables) for prompt in (history_of(case), case.prompt("visible"))
    )
    return Transcript(chat, history, visible, case.first_new, cache_end="request")


def _by_token_id(chat: Chat, answer: Answer) -> dict[int, float]:
    """The answer's first log-probabilities. Without ids, a token counts only if its text names just one."""
    spellings, log_probs = Counter(top.token for top in answer.first_tokens), {}
    for top in answer.first_tokens:
        if top.token_id is not None:
            if 0 <= top.token_id < chat.checkpoint.architecture.vocabulary:
                log_probs[top.token_id] = top.log_prob
        elif spellings[top.token] == 1 and "\ufffd" not in top.token:
            ids = chat.continuation("\n", top.token)
            if len(ids) == 1:
                log_probs[ids[0]] = top.log_prob
    return log_probs


def _score(state: State, log_probs: dict[int, float]) -> Score:
    return Score(state, tuple((token,) for token in log_probs))


def _gap(predicted: Sequence[float], observed: dict[int, float]) -> float:
    return max(abs(ours - theirs) for ours, theirs in zip(predicted, observed.values(), strict=True))
