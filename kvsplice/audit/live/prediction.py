"""Predicts a server's stored answers with a local model, under each policy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kvsplice.audit.cases import Case
from kvsplice.audit.live.requests import history_of
from kvsplice.audit.live.rows import (
    MODEL_FOLDER,
    PREDICTIONS,
    REPLAYS,
    PolicyGap,
    Prediction,
    Replay,
    ReplayFolder,
    ServedAnswer,
)
from kvsplice.audit.logs.case_file import CaseFile
from kvsplice.audit.preparation import PreparedCase, obstacles
from kvsplice.audit.settings import record_policies, require_same_settings
from kvsplice.conversation.rendering import require_conversations
from kvsplice.conversation.transcript import Transcript
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Query, Score
from kvsplice.interventions.states import State
from kvsplice.policies.built_in import LlamaCpp, LlamaCppSwaFull
from kvsplice.policies.cache import Served
from kvsplice.policies.names import PREFIX, RECOMPUTE, Named, policies_for
from kvsplice.policies.policy import Policy
from kvsplice.policies.serving import reader_on, serve
from kvsplice.runner.handle import ModelHandle
from kvsplice.runner.model_task import ModelTask
from kvsplice.runner.recheck import StoredAnswer, StoredNumber, spread
from kvsplice.runner.task import Progress
from kvsplice.store.manifest import AuditSettings
from kvsplice.store.model import ModelFolder

SERVER_POLICIES = (
    "prefix",
    *(f"llama.cpp:{least}" for least in (256, 128, 64, 32, 16, 8)),
    "chunks:0",
    "chunks:16",
    "keep-downstream",
    "keep-all",
    "keep-recurrent",
)
_SAMPLED_CASES = 12
NO_LOG_PROBS = "the server gave no log-probabilities of this model's tokens"
OTHER_PROMPT = "the server's prompt has another length than this model's template gives"


@dataclass
class Predictor(ModelTask[ModelFolder, Case, None]):
    """A model's predictions of the replays in `folder`. Without `named`, it tries the policies that servers have."""

    FOLDER = ModelFolder

    handle: ModelHandle
    file: CaseFile
    named: Sequence[Named] | None
    settings: AuditSettings
    folder: Path

    def __post_init__(self) -> None:
        self.path, architecture = self.folder / MODEL_FOLDER, self.handle.checkpoint.architecture
        # A sound cache is always a candidate. `recompute` is the same state, under a count that no warm answer has.
        named = [PREFIX, *self.named] if self.named else None
        self.policies = [p for p in policies_for(architecture, named, SERVER_POLICIES) if p.name != RECOMPUTE]
        if not self.named:
            off = [p for p in self.policies if isinstance(p, LlamaCpp) and p.is_switched_off(architecture)]
            self.policies += [LlamaCppSwaFull(tokens=policy.tokens) for policy in off]

    def vet(self) -> None:
        """Before any request: set aside each case that this model cannot run, and refuse another model's folder."""
        chat = self.handle.chat
        if not chat.template:
            chat.require_template()
        require_conversations(chat)

        def vet_case(case: Case) -> None:
            PreparedCase(chat, case, self.settings).vet(self.policies)
            _transcript(chat, case, thinking=False)

        self.file.set_aside(obstacles(self.file.cases, vet_case))
        self.open(writable=False)

    @property
    def name(self) -> str:
        return "audit --server"

    def enter(self, run: ModelFolder) -> None:
        require_same_settings(run, self.settings)
        run.manifest.audit = self.settings
        stored = ReplayFolder(self.folder)
        self._replays, self._predictions = stored[REPLAYS], stored.predictions(run)
        record_policies(run, self.policies, {label for row in self._predictions.values() for label in row.policies})

    def stored_sample(self, run: ModelFolder) -> list[StoredAnswer]:
        chat, sample = self.handle.chat, list[StoredAnswer]()
        compared = {name: row for name, row in self._predictions.items() if not row.obstacle}
        for case in spread([case for case in self.file.cases if str(case.id) in compared], _SAMPLED_CASES):
            replay = self._replays[str(case.id)]
            cold = _by_token_id(chat, replay.cold)
            if cold and (transcript := _as_served(chat, case, replay)):
                query = _score(State(transcript.visible), cold)
                sample.append(StoredNumber(compared[str(case.id)].cold_gap, query, partial(_gap, observed=cold)))
        return sample

    def units(self) -> Iterable[tuple[int, Case]]:
        return enumerate(self.file.cases)

    def lacks(self, folder: ModelFolder, unit: Case) -> bool:
        return bool(self._lacking(unit))

    def measure(self, folder: ModelFolder, units: list[Case], progress: Progress) -> None:
        def work_on(case: Case) -> _Predicting:
            applied = partial(serve, rotate=self.settings.moved_keys == "rotate", read=reader_on(self.engine))
            return _Predicting(self.handle.chat, case, self._replays[str(case.id)], self._lacking(case), applied)

        works = map(work_on, units)
        with progress("Predictions", len(units)) as bar:
            for job in self.engine.stream(((work, work.queries) for work in works), bar.listener):
                folder.add(PREDICTIONS, [work.row(answers) for work, answers in job])
                bar.advance(len(job))

    def conclude(self, folder: ModelFolder) -> None:
        """The summary is of the server's whole folder."""

    def _lacking(self, case: Case) -> list[Policy]:
        """The policies that have yet to predict the case's replay, if that read its history."""
        replay, earlier = self._replays.get(str(case.id)), self._predictions.get(str(case.id))
        if not (replay and replay.read_the_history) or (earlier and earlier.obstacle):
            return []
        return [policy for policy in self.policies if not earlier or policy.label not in earlier.policies]


class _Predicting:
    """The queries that predict one replay, and the row that their answers make."""

    def __init__(
        self,
        chat: Chat,
        case: Case,
        replay: Replay,
        policies: list[Policy],
        applied: Callable[[Policy, Transcript], Served],
    ) -> None:
        self._replay = replay
        self._warm, self._cold = _by_token_id(chat, replay.warm), _by_token_id(chat, replay.cold)
        transcript = _as_served(chat, case, replay)
        self._obstacle = NO_LOG_PROBS if not (self._warm and self._cold) else None if transcript else OTHER_PROMPT
        self._served: dict[str, Served] = {}
        self.queries: list[Query] = []
        if transcript and not self._obstacle:
            self._served = {policy.label: applied(policy, transcript) for policy in policies}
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


def _by_token_id(chat: Chat, answer: ServedAnswer) -> dict[int, float]:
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
