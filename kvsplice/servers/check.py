"""Runs the hidden-word test against a server, into a folder that can be resumed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvsplice.interventions.errors import KvspliceError
from kvsplice.servers.client import Server
from kvsplice.servers.loop import completed, with_retries
from kvsplice.servers.records import MIN_TRIALS, CheckFolder, Settings, Trial, open_for_writing
from kvsplice.servers.replies import Reply
from kvsplice.servers.scenarios import SCENARIOS
from kvsplice.servers.words import draw_word, new_nonce

_COMPARED_POSITIONS = 8
_BLANK_TRIALS_TO_STOP = 5


@dataclass(frozen=True)
class Cost:
    requests: int
    """Still to be sent, not counting retries."""
    trials: int
    """Still to be run."""
    stored_trials: int


@dataclass(frozen=True)
class Check:
    """The last four fields are those of `Settings`."""

    server: Server
    folder: Path
    trials: int = MIN_TRIALS
    passage_tokens: int = 256
    max_tokens: int = 12
    text_only: bool = False

    def cost(self) -> Cost:
        """Sends nothing and writes nothing."""
        stored = self._matching(CheckFolder(self.folder))
        left = len(stored.pending(self.trials))
        model_requests = 1 if left and not self.server.served_model else 0
        return Cost(2 * left + model_requests, left, len(stored.trials))

    def run(self, tell: Callable[[str], None]) -> None:
        """Run the trials that the folder lacks."""
        with open_for_writing(self.folder) as stored:
            pending = self._matching(stored).pending(self.trials)
            if not pending:
                return
            model = with_retries(lambda: self.server.model, tell)
            stored.require(served_model=model)
            settings = Settings.model_validate({"served_model": model, **self._settings()})
            for trial in completed(pending, lambda name: self._trial(name, stored.of(name)), "Trials"):
                stored.add(trial, settings)
                _stop_if_blank(stored.trials)

    def _settings(self) -> dict[str, object]:
        names = ("trials", "passage_tokens", "max_tokens", "text_only")
        return {"url": self.server.url, **{name: getattr(self, name) for name in names}}

    def _matching(self, stored: CheckFolder) -> CheckFolder:
        stored.require(**self._settings())
        if self.server.served_model:
            stored.require(served_model=self.server.served_model)
        return stored

    def _trial(self, scenario: str, earlier: Sequence[Trial]) -> Trial:
        word, kind = draw_word([trial.word for trial in earlier], self.trials)
        nonce = new_nonce()
        requests = SCENARIOS[scenario].requests(word, kind, nonce, self.passage_tokens)
        control, reply = (
            self.server.ask(messages, max_tokens=self.max_tokens, log_probs=not self.text_only) for messages in requests
        )
        positions = () if self.text_only else reply.top_log_probs[:_COMPARED_POSITIONS]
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


def _all_text(reply: Reply) -> str:
    return "\n".join(part for part in (reply.reasoning, reply.text) if part)


def _stop_if_blank(trials: Sequence[Trial]) -> None:
    if len(trials) >= _BLANK_TRIALS_TO_STOP and not any(t.answer.strip() or any(t.log_probs) for t in trials):
        raise KvspliceError(
            f"The server's first {len(trials)} answers are empty, so nothing can be tested. "
            "A model that thinks first needs a larger --max-tokens."
        )
