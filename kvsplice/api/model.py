"""A model whose splice is checked: getting one, splicing conversations on it, and asking many of them at once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

from kvsplice.api.exchange import Exchange
from kvsplice.api.questions import Answer, T, answer_all, forced_choice, greedy, scored
from kvsplice.api.state import StaleState, make_states
from kvsplice.beds.items.pool_reader import read_turns
from kvsplice.handle import BorrowedHandle, ModelHandle, ModelOptions
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Surroundings
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.tasks.beds import reply_query

Turns = Sequence[str] | Sequence[dict[str, str]]


class Model:
    """A loaded model whose splice checks have passed. Get one from `load`.

    The methods that end in `_all` do for many states what one state's do, in packed passes.
    """

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<kvsplice.Model {self._handle.checkpoint.name}, {self._handle.dtype}>"

    def splice(
        self,
        question: str,
        visible: str,
        *,
        reply: str | None = None,
        system: str | None = None,
        before: Turns = (),
        after: Turns = (),
    ) -> StaleState:
        """A conversation that shows `visible`, while the reply keeps the K/V that it had after `question`.

        By default the reply is the model's own greedy one. If the two questions differ in token length, the
        reply's keys are rotated to their new positions. `before` are turns before the question, and `after`
        turns between the reply and the probe: whole exchanges, user first, as texts or as messages.
        """
        pair = (question, visible) if reply is None else (question, visible, reply)
        return self.splice_all([pair], system=system, before=before, after=after)[0]

    def splice_all(
        self, pairs: Iterable[Sequence[str]], *, system: str | None = None, before: Turns = (), after: Turns = ()
    ) -> list[StaleState]:
        """A state for each (question, visible) or (question, visible, reply)."""
        chat, pairs = self._handle.chat, list(pairs)
        chat.require_template()
        if not all(not isinstance(p, str) and len(p) in (2, 3) and all(isinstance(t, str) for t in p) for p in pairs):
            raise KvspliceError("A pair is two texts, the question and the visible question, and optionally a reply.")
        try:
            around = Surroundings(system or "", read_turns(before, "before"), read_turns(after, "after"))
        except ValueError as error:
            raise KvspliceError(f"{error}.") from None
        unanswered = dict.fromkeys(pair[0] for pair in pairs if len(pair) == 2)
        jobs = self._handle.engine.stream((question, [reply_query(chat, question, around)]) for question in unanswered)
        written = {question: reply.ids for job in jobs for question, (reply,) in job}
        exchanges = []
        for question, visible, *given in pairs:
            reply = chat.encode_reply(given[0]) if given else written[question]
            exchanges.append(Exchange.spliced(chat, around, question, visible, reply))
        return make_states(self._handle, exchanges)

    def ask_all(self, states: Iterable[StaleState], text: str | Sequence[str], *, max_tokens: int = 32) -> list[str]:
        """`text` is one probe, or one for each state."""
        probed = self._probed(states, text)
        return answer_all(self._handle.engine, (greedy(exchange, own, max_tokens) for exchange, own in probed))

    def choose_all(
        self,
        states: Iterable[StaleState],
        text: str | Sequence[str],
        options: tuple[str, str] = ("yes", "no"),
        *,
        readout: str = "letters",
    ) -> list[Answer]:
        """`text` is one probe, or one for each state."""
        probed = self._probed(states, text)
        return answer_all(self._handle.engine, (forced_choice(*pair, options, readout) for pair in probed))

    def log_probs_all(
        self, states: Iterable[StaleState], text: str | Sequence[str], answers: Sequence[str] | Sequence[Sequence[str]]
    ) -> list[dict[str, float]]:
        """`text` is one probe, or one for each state, and `answers` one list, or a list for each state."""
        probed = self._probed(states, text)
        shared = all(isinstance(answer, str) for answer in answers)
        lists: Sequence[Any] = (
            [answers] * len(probed) if shared else _one_each(answers, len(probed), "lists of answers")
        )
        return answer_all(self._handle.engine, (scored(*pair, own) for pair, own in zip(probed, lists, strict=True)))

    def _probed(self, states: Iterable[StaleState], text: str | Sequence[str]) -> list[tuple[Exchange, str]]:
        states = list(states)
        if not all(isinstance(state, StaleState) and state._handle is self._handle for state in states):
            raise KvspliceError("Every state must come from this model's splice or splice_all.")
        texts = [text] * len(states) if isinstance(text, str) else _one_each(text, len(states), "probes")
        return [(state._exchange, own) for state, own in zip(states, texts, strict=True)]


def _one_each(values: Sequence[T], count: int, what: str) -> Sequence[T]:
    if len(values) != count:
        raise KvspliceError(f"There are {count} states, but {len(values)} {what}.")
    return values


def load(
    model: Any = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    layout: str = "as-generated",
    remote: bool = False,
    host: str | None = None,
) -> Model:
    """Get a model ready, and check the splice on it.

    `model` is a hub id or a folder, to load here or to reach on an NDIF server. It may also be a transformers or
    nnsight model that is already loaded, with its `tokenizer`: that is used where it is, and left as it was found.
    """
    if model is None or isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise KvspliceError("tokenizer= is for a model that is already loaded. A named model brings its own.")
        name = os.fspath(model) if model else None
        handle = ModelHandle(ModelOptions(name, revision, dtype, device, layout, remote, host))
    else:
        if revision or dtype or device or remote or host:
            raise KvspliceError(
                "A loaded model is used as it is: revision, dtype, device, remote and host need a name."
            )

        handle = BorrowedHandle(model, tokenizer, layout)
    for row in read_tolerances().judge(handle.checks().measured, handle.dtype):
        if not row.passed:
            raise KvspliceError(f"A splice check fails: {row.label} is {row.observed:.3g}, not {row.limit}.")
    return Model(handle)
