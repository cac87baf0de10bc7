"""A conversation with a spliced cache, and what can be asked of it."""

from __future__ import annotations

from dataclasses import dataclass

from kvsplice.beds.core.probes import Choice
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Generate, Score, choice
from kvsplice.interventions.states import State, with_stale_reply
from kvsplice.runner.model_handle import ModelHandle
from kvsplice.stats.orders import mean_probability


@dataclass(frozen=True)
class Answer:
    """For the first option, averaged over the orders. A low `mass` means that the model would say something else."""

    log_odds: float
    probability: float
    mass: float


class StaleState:
    """A conversation with a spliced cache. Asking it something never changes it."""

    def __init__(self, handle: ModelHandle, state: State, reply: str) -> None:
        self._handle = handle
        self._state = state
        self.reply = reply

    def __repr__(self) -> str:
        return f"<kvsplice.StaleState, reply {self.reply!r}>"

    def recomputed(self) -> StaleState:
        """The same visible tokens, with a cache that agrees with them."""
        start = self._state.spans[0].start
        opening, reply = self._state.ids[:start], self._state.ids[start:]
        return StaleState(self._handle, with_stale_reply(opening, opening, reply), self.reply)

    def ask(self, text: str, *, max_tokens: int = 32) -> str:
        """The greedy answer to one more user turn."""
        chat = self._handle.chat
        query = Generate(self._state.then(chat.probe_turn(text)), max_tokens, chat.stops)
        return chat.decode(self._handle.engine.run([query])[0].ids)

    def choose(self, text: str, options: tuple[str, str] = ("yes", "no"), *, readout: str = "letters") -> Answer:
        """A forced choice: as A or B in both orders, or with `readout="words"` as Yes or No."""
        if isinstance(options, str) or len(options) != 2 or options[0] == options[1]:
            raise KvspliceError("A choice takes two different options.")
        if readout != "letters" and (readout != "words" or [o.casefold() for o in options] != ["yes", "no"]):
            raise KvspliceError('The readout is "letters", or "words" with the options yes and no.')
        chat, probe = self._handle.chat, Choice("", text, options, readout=readout)
        queries = [
            Score(self._state.then(chat.probe_turn(probe.prompt(text, order))), probe.continuations(chat, order))
            for order in probe.orders
        ]
        log_odds, masses = zip(*map(choice, self._handle.engine.run(queries)), strict=True)
        return Answer(sum(log_odds) / len(queries), float(mean_probability(log_odds)), sum(masses) / len(queries))
