"""The hidden-word test, as a task on a live server."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path
from threading import Event
from time import sleep
from typing import Any

from kvsplice.client.connection import with_retries
from kvsplice.client.filler import new_nonce
from kvsplice.client.replies import Reply
from kvsplice.client.server import Server
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.renderer import user
from kvsplice.runner.progress import tell
from kvsplice.runner.server_task import ServerTask
from kvsplice.runner.task import Progress
from kvsplice.servers.fitting import DEFAULT_PASSAGE, FITTING_REQUESTS, fit_to
from kvsplice.servers.result import ServerCheck, is_counted_whole, read_server_check
from kvsplice.servers.rows import DEFAULT_TRIALS, TRIALS, CheckFolder, CheckSettings, Trial
from kvsplice.servers.scenarios import OVERFLOW, REWRITTEN_REPLY, SCENARIOS, Draw, Requests
from kvsplice.servers.words import KIND_NAMES, draw_word, named, preamble

DEFAULT_MAX_TOKENS = 12
_COMPARED_POSITIONS = 8
_BLANK_TRIALS_TO_STOP, _DEAF_TRIALS_TO_STOP = 5, 12
# Long enough for requests to arrive in order, and short enough for them to join one batch.
_STAGGER_SECONDS = 0.01
# Long enough for a server to have begun the batch that was waiting.
_BATCH_SECONDS = 0.2
_REQUESTS = {"in turn": 2, "abandoned": 3, "together": 4}
TrialKey = tuple[str, int]


@dataclass(frozen=True)
class CheckCost:
    requests: int
    """The most that are still to be sent, not counting retries."""
    trials: int
    """Still to be run."""
    stored_trials: int


@dataclass(frozen=True)
class CheckDesign:
    """The fields of `CheckSettings` that a user may give. One that is left out is the folder's, or else its default."""

    scenarios: Sequence[str] = ()
    trials: int | None = None
    passage_tokens: int | None = None
    context_tokens: int | None = None
    max_tokens: int | None = None
    text_only: bool = False

    @property
    def given(self) -> dict[str, Any]:
        in_order = [name for name in SCENARIOS if name in self.scenarios]
        return {name: value for name, value in (asdict(self) | {"scenarios": in_order}).items() if value}


@dataclass
class Check(ServerTask[CheckFolder, TrialKey, ServerCheck]):
    """The hidden-word test. A unit is one trial of one scenario."""

    server: Server
    path: Path
    design: CheckDesign
    label = "Trials"

    def cost(self) -> CheckCost:
        """Sends nothing and writes nothing."""
        stored = self.open(writable=False)
        left = Counter(name for name, _ in self.pending(stored))
        requests = sum(count * _REQUESTS[SCENARIOS[name](Draw("", 0, "0", 0)).manner] for name, count in left.items())
        if left and not self.server.served_model:
            requests += 1
        if left and not stored.header:
            requests += FITTING_REQUESTS
        return CheckCost(requests, left.total(), len(stored[TRIALS]))

    def open(self, *, writable: bool) -> CheckFolder:
        stored = CheckFolder(self.path, writable=writable)
        stored.require(**self.design.given, url=self.server.url, served_model=self.server.served_model)
        defaults = {"trials": DEFAULT_TRIALS, "passage_tokens": DEFAULT_PASSAGE, "max_tokens": DEFAULT_MAX_TOKENS}
        design = {**defaults, "text_only": False, "scenarios": list(SCENARIOS), **self.design.given}
        self._settings = (
            stored.header.settings if stored.header else CheckSettings(url=self.server.url, served_model="", **design)
        )
        self._after_a_break = True
        return stored

    def units(self) -> Iterable[tuple[int, TrialKey]]:
        return enumerate(product(self._settings.planned, range(self._settings.trials)))

    def lacks(self, folder: CheckFolder, unit: TrialKey) -> bool:
        return unit not in folder[TRIALS]

    def measure(self, folder: CheckFolder, units: list[TrialKey], progress: Progress) -> None:
        if not folder.header:
            sizes = (self.design.passage_tokens, self._settings.context_tokens)
            fit = with_retries(partial(fit_to, self.server, self._settings.scenarios, *sizes), tell)
            self._settings = self._settings.model_copy(update={"served_model": self.server.model, "fit": fit})
            if not self._settings.planned:
                raise KvspliceError(
                    f"The scenario {OVERFLOW} cannot be put to this server, since {fit.left_out[OVERFLOW]}."
                )
        self._stop_if_hopeless(folder)
        super().measure(folder, self.pending(folder), progress)

    def perform(self, folder: CheckFolder, unit: TrialKey) -> None:
        after_a_break, self._after_a_break = self._after_a_break, True
        trial = self._trial(unit[0], folder.of(unit[0]))
        # A service may spread its requests over several builds, so only a change across a break counts.
        if (
            after_a_break
            and folder[TRIALS]
            and trial.fingerprint not in {t.fingerprint for t in folder[TRIALS].values()}
        ):
            raise KvspliceError(
                f"The server's fingerprint has changed since {self.path} was begun. Choose another --out."
            )
        # Only now, so that a mistyped model or a refused option does not tie the folder.
        folder.begin(self._settings)
        folder.add(TRIALS, [trial])
        self._after_a_break = False
        self._stop_if_hopeless(folder)

    def conclude(self, folder: CheckFolder) -> ServerCheck:
        return read_server_check(self.path)

    def _trial(self, scenario: str, earlier: Sequence[Trial]) -> Trial:
        word, kind = draw_word([trial.word for trial in earlier], self._settings.trials)
        nonce = new_nonce()
        control, reply = self._exchange(self._settings.requests(scenario, word, kind, nonce))
        positions = () if self._settings.text_only else reply.top_log_probs[:_COMPARED_POSITIONS]
        return Trial(
            scenario=scenario,
            index=len(earlier),
            nonce=nonce,
            word=word,
            kind=kind,
            control=_all_text(control),
            answer=_all_text(reply),
            # Reversed, so that of two tokens that are spelled alike the likelier stays.
            log_probs=[{top.token: top.log_prob for top in reversed(position)} for position in positions],
            history_tokens=control.prompt_tokens,
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            fingerprint=reply.fingerprint,
        )

    def _exchange(self, requests: Requests) -> tuple[Reply, Reply]:
        """The answers to the history and to the follow-up."""
        server, cap = self.server, self._settings.max_tokens
        history = partial(server.ask, requests.history, max_tokens=requests.history_tokens or cap, log_probs=False)
        follow_up = partial(server.ask, requests.follow_up, max_tokens=cap, log_probs=not self._settings.text_only)
        if requests.manner == "in turn":
            return history(), follow_up()
        if requests.manner == "abandoned":
            server.abandon(requests.history, max_tokens=cap)
            reply = follow_up()
            return history(), reply
        # While a first request keeps the server busy, two users' prompts queue up, and are prefilled in one batch.
        # One of them is sent again as soon as that batch has begun. Its first token can be too late a sign, since a
        # fast server may finish the answer before it next reads its queue.
        begun, busy = Event(), [user(f"Job {new_nonce()}. {preamble(32)}")]
        streamed = partial(server.ask, requests.follow_up, max_tokens=2 * cap, log_probs=False, on_start=begun.set)
        with ThreadPoolExecutor() as pool:
            sent = []
            for request in (partial(server.ask, busy, max_tokens=1, log_probs=False), streamed, history):
                sent.append(pool.submit(request))
                sleep(_STAGGER_SECONDS)
            sent[1].add_done_callback(lambda _: begun.set())
            sent[0].result()
            begun.wait(_BATCH_SECONDS)
            reply = follow_up()
            *_, control = (future.result() for future in sent)
            return control, reply

    def _stop_if_hopeless(self, folder: CheckFolder) -> None:
        """Only the first trials are looked at, and only for whether they could show anything."""
        first = list(islice(folder[TRIALS].values(), _DEAF_TRIALS_TO_STOP))
        if len(first) >= _BLANK_TRIALS_TO_STOP and not any(t.answer.strip() or any(t.log_probs) for t in first):
            raise KvspliceError(
                f"The server's first {len(first)} answers are empty, so nothing can be tested. "
                "A model that thinks first needs a larger --max-tokens."
            )
        if len(first) < _DEAF_TRIALS_TO_STOP or first[0].scenario == REWRITTEN_REPLY:
            return
        is_heard = any(named(trial.control, [trial.word, KIND_NAMES[trial.kind]]) for trial in first)
        if not is_heard and not (any(any(t.log_probs) for t in first) and is_counted_whole(first, self._settings)):
            raise KvspliceError(
                f"Nothing shows that the secret reaches the model: none of the first {len(first)} answers names it "
                "while it is visible. Try a larger context or --max-tokens, or another model."
            )


def _all_text(reply: Reply) -> str:
    return "\n".join(part for part in (reply.reasoning, reply.text) if part)
