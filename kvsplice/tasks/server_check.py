"""Runs the hidden-word test against a server, into a folder that can be resumed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from kvsplice.interventions.errors import KvspliceError
from kvsplice.run import ServerTask
from kvsplice.servers.client import Server
from kvsplice.servers.records import MIN_TRIALS, TRIALS, CheckFolder, CheckSettings, Trial
from kvsplice.servers.replies import Reply
from kvsplice.servers.result import ServerCheck, read_server_check
from kvsplice.servers.scenarios import SCENARIOS, draw_word, new_nonce

_COMPARED_POSITIONS = 8
_BLANK_TRIALS_TO_STOP = 5


@dataclass(frozen=True)
class CheckCost:
    requests: int
    """Still to be sent, not counting retries."""
    trials: int
    """Still to be run."""
    stored_trials: int


@dataclass
class Check(ServerTask[CheckFolder, tuple[str, int], ServerCheck]):
    """The hidden-word test. A unit is one trial of one scenario, and the last four fields are `CheckSettings`."""

    server: Server
    path: Path
    trials: int = MIN_TRIALS
    passage_tokens: int = 256
    max_tokens: int = 12
    text_only: bool = False
    label = "Trials"

    def cost(self) -> CheckCost:
        """Sends nothing and writes nothing."""
        stored = self.open(writable=False)
        left = len(self.pending(stored))
        return CheckCost(2 * left + bool(left and not self.server.served_model), left, len(stored[TRIALS]))

    def open(self, *, writable: bool) -> CheckFolder:
        stored = CheckFolder(self.path, writable=writable)
        stored.require(**self._settings(), served_model=self.server.served_model)
        return stored

    def units(self) -> Iterable[tuple[int, tuple[str, int]]]:
        return enumerate(product(SCENARIOS, range(self.trials)))

    def lacks(self, folder: CheckFolder, unit: tuple[str, int]) -> bool:
        return unit not in folder[TRIALS]

    def perform(self, folder: CheckFolder, unit: tuple[str, int]) -> None:
        trial = self._trial(unit[0], folder.of(unit[0]))
        # Only now, so that a mistyped model or a refused option does not tie the folder.
        folder.begin(CheckSettings.model_validate({"served_model": self.server.model, **self._settings()}))
        folder.add(TRIALS, [trial])
        _stop_if_blank(list(folder[TRIALS].values()))

    def conclude(self, folder: CheckFolder) -> ServerCheck:
        return read_server_check(self.path)

    def _settings(self) -> dict[str, object]:
        names = ("trials", "passage_tokens", "max_tokens", "text_only")
        return {"url": self.server.url, **{name: getattr(self, name) for name in names}}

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
