"""A model whose splice is checked: getting one, splicing conversations on it, and asking many of them at once."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from kvsplice.api.arguments import checked
from kvsplice.api.conversation import Conversation
from kvsplice.api.layout import Layout, Messages
from kvsplice.api.questions import Answer, WrittenAnswer, answer_all, forced_choice, scored
from kvsplice.api.state import Change, Draw, StaleState, applied, ask_each, make_states, require_own
from kvsplice.beds.items.item import REPLY_TOKENS
from kvsplice.beds.items.pool_reader import read_turns
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Surroundings, Turn
from kvsplice.interventions.queries import Generation
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.runner.handle import BorrowedHandle, ModelHandle, ModelOptions
from kvsplice.study.task import reply_query

Probes = str | Sequence[str] | None
Turns = Sequence[str] | Sequence[dict[str, str]]


class Model:
    """A loaded model whose splice checks have passed. Get one from `load`.

    The methods that end in `_all` do for many states what one state's do, in packed passes.
    """

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<kvsplice.Model {self._handle.checkpoint.name}, {self._handle.dtype}>"

    def conversation(self, messages: Messages) -> StaleState:
        """A state whose cache agrees with `messages`: texts that alternate from the user's, or role and content.

        For a base model they are pieces of one text, which are joined as they are.
        """
        if self._handle.chat.template:
            self._handle.chat.require_template()
        turns = Layout(self._handle.chat).read(messages)
        return self._states([(lambda own: own.then(turns),)])[0]

    @checked
    def splice(
        self,
        question: str,
        visible: str,
        *,
        reply: str | None = None,
        system: str | None = None,
        before: Turns = (),
        after: Turns = (),
        max_tokens: int = REPLY_TOKENS,
    ) -> StaleState:
        """A conversation that shows `visible`, while the reply keeps the K/V that it had after `question`.

        By default the reply is the model's own greedy one, of at most `max_tokens`. The state's `reply_cut` says
        whether it reached them. If the two questions differ in token length, the reply's keys are rotated to their
        new positions. `before` are turns before the question, and `after` turns between the reply and the probe:
        whole exchanges, user first, as texts or as messages.
        """
        pair = (question, visible) if reply is None else (question, visible, reply)
        return self.splice_all([pair], system=system, before=before, after=after, max_tokens=max_tokens)[0]

    @checked
    def splice_all(
        self,
        pairs: Iterable[Sequence[str]],
        *,
        system: str | None = None,
        before: Turns = (),
        after: Turns = (),
        max_tokens: int = REPLY_TOKENS,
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
        queries = ((question, [reply_query(chat, question, around, max_tokens)]) for question in unanswered)
        written = {question: reply for job in self._handle.engine.stream(queries) for question, (reply,) in job}
        earlier = (*[Turn("system", around.system)] * bool(around.system), *around.before)

        def spliced(question: str, visible: str, reply: str | None = None) -> tuple[Change, ...]:
            answer = written[question] if reply is None else Generation(chat.encode_reply(reply), truncated=False)
            turns = (*earlier, Turn("user", question), Turn("assistant", chat.decode(answer.ids)))

            def make(empty: Conversation) -> Conversation:
                answered = empty.then(turns, answer.ids, cut=answer.truncated)
                return answered.edited(len(earlier), visible).before(around.after)

            return (make,)

        return self._states([spliced(*pair) for pair in pairs])

    @checked
    def ask_all(
        self,
        states: Iterable[StaleState],
        text: Probes = None,
        *,
        max_tokens: int = 32,
        temperature: float = 0.0,
        seed: int | Sequence[int] | None = None,
        think: bool | int = False,
    ) -> list[WrittenAnswer]:
        """Each state's answer, as its `ask` gives it. `text` is one probe, or one for each state, and so is `seed`.

        Under one seed, states draw independently, and each draws the same in any batch. A state that is listed again
        with the same probe and that one seed draws a further sample.
        """
        states = self._own(states)
        texts = _one_each(text, states, "probes")
        asked = zip(states, texts, _draws(states, texts, seed), strict=True)
        return ask_each(self._handle, list(asked), max_tokens, temperature, think)

    @checked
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
        self, states: Iterable[StaleState], text: Probes, answers: Sequence[str] | Sequence[Sequence[str]]
    ) -> list[dict[str, float]]:
        """`text` is one probe, or one for each state, and `answers` one list, or a list for each state."""
        probed = self._probed(states, text)
        shared = all(isinstance(answer, str) for answer in answers)
        lists: Sequence[Any] = [answers] * len(probed) if shared else _one_each(answers, probed, "lists of answers")
        return answer_all(self._handle.engine, (scored(*pair, own) for pair, own in zip(probed, lists, strict=True)))

    def model_inputs_all(self, states: Iterable[StaleState], text: Probes = None) -> dict[str, Any]:
        """One batch with a row for each state, padded on the left. `text` is one probe, or one for each state."""
        from kvsplice.api.probe_cache import batched_inputs

        return batched_inputs(self._handle.engine, self._probed(states, text))

    def _states(self, recipes: Sequence[tuple[Change, ...]]) -> list[StaleState]:
        empty = Conversation.empty(self._handle.chat)
        return make_states(self._handle, [(applied(changes, empty), changes) for changes in recipes])

    def _own(self, states: Iterable[StaleState]) -> list[StaleState]:
        require_own(self._handle, states := list(states))
        return states

    def _probed(self, states: Iterable[StaleState], text: Probes) -> list[tuple[Conversation, Any]]:
        states = self._own(states)
        return [
            (state._conversation, own) for state, own in zip(states, _one_each(text, states, "probes"), strict=True)
        ]


def _draws(states: Sequence[StaleState], texts: Sequence[Any], seed: int | Sequence[int] | None) -> list[Draw | None]:
    draws: list[Draw | None] = []
    taken: Counter[tuple[str, str]] = Counter()
    for state, text, own_seed in zip(states, texts, _one_each(seed, states, "seeds"), strict=True):
        if own_seed is not None and not hasattr(own_seed, "__index__"):
            raise KvspliceError(f"A seed is a whole number, and {own_seed!r} is not one.")
        asked = (state._digest, str(text))
        draws.append(None if own_seed is None else (int(own_seed), taken[asked]))
        if not isinstance(seed, Iterable):
            taken[asked] += 1
    return draws


def _one_each(given: Any, states: Sized, what: str) -> list[Any]:
    """`given` is one value for all the states, or a value for each."""
    values = [given] * len(states) if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if len(values) != len(states):
        raise KvspliceError(f"There are {len(states)} states, but {len(values)} {what}.")
    return values


@checked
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
