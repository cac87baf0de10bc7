"""A model whose splice is checked: making states on it, and asking many of them at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from kvsplice.api.arguments import Indices, checked
from kvsplice.api.messages import Messages, Tools, last_text, read_messages, read_setting, warn_of_hidden_tools
from kvsplice.api.questions import Answer, WrittenAnswer, WrittenReply, answer_all, followed_by, forced_choice, scored
from kvsplice.api.recipes import Recipe
from kvsplice.api.state import Draw, StaleState, ask_each, make_states, require_own
from kvsplice.api.tensors import KeysAndValues
from kvsplice.audit.reopening import reopened
from kvsplice.beds.items.item import REPLY_TOKENS
from kvsplice.beds.items.pool_reader import read_turns
from kvsplice.conversation.conversation import Conversation
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Surroundings
from kvsplice.interventions.models.renderer import assistant, user
from kvsplice.interventions.queries import Generation
from kvsplice.policies.names import Named, policy_for
from kvsplice.policies.serving import reader_on
from kvsplice.runner.handle import ModelHandle
from kvsplice.store.model import ModelFolder
from kvsplice.study.measuring import reply_query

Probes = str | Sequence[str] | None
Turns = Sequence[str] | Sequence[dict[str, str]]


class Model:
    """A loaded model whose splice checks have passed. Get one from `load`.

    The methods that end in `_all` do for many states what one state's do. Whatever the states share is computed once,
    and a server gets few jobs.
    """

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<kvsplice.Model {self._handle.checkpoint.name}, {self._handle.dtype}>"

    def conversation(
        self, messages: Messages, *, tools: Tools = None, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> StaleState:
        """Make a state whose cache agrees with its text.

        Args:
            messages: texts that alternate from the user's, or messages in any format that an audit reads, with tool
                calls and their results. For a base model they are pieces of one text, which are joined as they are.
            tools: the tools that the model is offered, as JSON schemas.
            chat_template_kwargs: variables for the chat template.

        Returns:
            A state in which every token is fresh.

        Example:
            >>> model.conversation([{"role": "system", "content": "Be brief."}, "Who is A?", "The first."])
            <kvsplice.StaleState, fresh reply 'The first.'>
        """
        turns, last = read_messages(messages), last_text(messages)
        (state,) = self._states(
            [Recipe((lambda empty: followed_by(empty, turns, last),), read_setting(tools, chat_template_kwargs))]
        )
        warn_of_hidden_tools(self._handle.chat, state._layout.prompt)
        return state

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
        """Make the study's state: one question is shown, while the reply keeps the K/V that it had after another.

        If the two questions differ in token length, the reply's keys are rotated to their new positions.

        Args:
            question: the question after which the reply's K/V are computed.
            visible: the question that is shown in its place.
            reply: the reply. By default it is the model's own greedy answer to `question`.
            system: a system prompt.
            before: turns before the question. They are whole exchanges, user first, as texts or as messages.
            after: turns of that kind between the reply and the probe.
            max_tokens: the most tokens of the model's own reply. The state's `reply_cut` says whether it reached them.

        Returns:
            The state.

        Example:
            >>> model.splice("What is the capital of Peru?", "Who wrote it?", reply="Lima.")
            <kvsplice.StaleState, stale reply 'Lima.'>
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
        """Make many states as `splice` does. The model writes all its replies in one batch.

        Args:
            pairs: for each state, (question, visible) or (question, visible, reply).
            system: as for `splice`, and the same for every state.
            before: likewise.
            after: likewise.
            max_tokens: likewise.

        Returns:
            A state for each pair.
        """
        chat, pairs = self._handle.chat, list(pairs)
        chat.require_template()
        if not all(map(_is_pair, pairs)):
            raise KvspliceError("A pair is two texts, the question and the visible question, and optionally a reply.")
        try:
            around = Surroundings(system or "", read_turns(before, "before"), read_turns(after, "after"))
        except ValueError as error:
            raise KvspliceError(f"{error}.") from None
        unanswered = dict.fromkeys(pair[0] for pair in pairs if len(pair) == 2)
        queries = ((question, [reply_query(chat, question, around, max_tokens)]) for question in unanswered)
        replies: dict[str, Generation] = {
            question: reply for job in self._handle.engine.stream(queries, keep=True) for question, (reply,) in job
        }

        def recipe(question: str, visible: str, reply: str | None = None) -> Recipe:
            asked = [*around.messages_before, user(question)]

            if reply is None:
                reply = WrittenReply.of(chat, replies[question].ids, cut=replies[question].truncated)

            def spliced(empty: Conversation) -> Conversation:
                answered = followed_by(empty, [*asked, assistant(str(reply))], reply)
                return answered.edited(len(asked) - 1, visible).before(around.messages_after)

            return Recipe((spliced,))

        return self._states([recipe(*pair) for pair in pairs])

    @checked
    def open_case(self, run: str | Path, case: str | int, policy: Named) -> StaleState:
        """Open a case of a stored audit, as the state from which a policy answered it.

        Args:
            run: the audit's folder.
            case: the case's id. In a log, it meets the cache that the earlier requests have left.
            policy: any policy, whether or not the audit ran it.

        Returns:
            The state, which `ask()` answers.
        """
        chat, applied = self._handle.chat, policy_for(self._handle.checkpoint.architecture, policy)
        chat.require_template(thinking_allowed=True)
        folder = ModelFolder.read(Path(run).expanduser())
        stored = reopened(chat, folder, str(case), applied, reader_on(self._handle.engine))

        def opened(empty: Conversation) -> Conversation:
            if empty.layout.thinking:
                raise KvspliceError("This model thinks under another system prompt than the stored case has.")
            return stored

        return self._states([Recipe((opened,))])[0]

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
        prefill: str | Sequence[str] = "",
    ) -> list[WrittenAnswer]:
        """Have the model answer from many states, in one batch.

        Args:
            states: the states. One may be listed several times.
            text: the user's turn, or one for each state. Leave it out if they already end in a turn to answer.
            max_tokens: the most tokens of each answer.
            temperature: at 0 the answers are greedy, and otherwise they are sampled.
            seed: one seed, or one for each state. Each state draws the same in any batch. One that is listed again
                with the same probe, under the one seed, draws a further sample.
            think: whether the model reasons first, for at most 256 tokens, or for at most this number.
            prefill: the start of the model's answer, or one for each state.

        Returns:
            Each state's answer, as its `ask` gives it.

        Example:
            >>> stale = model.splice("Who is A?", "Who is B?", reply="The first.")
            >>> samples = model.ask_all([stale] * 5, "What did I ask?", temperature=1, seed=0, max_tokens=4)
            >>> len(samples)
            5
        """
        states = self._own(states)
        texts, prefills = _one_each(text, states, "probes"), _one_each(prefill, states, "prefills")
        asked = zip(states, texts, prefills, _draws(states, texts, seed), strict=True)
        return ask_each(self._handle, list(asked), max_tokens, temperature, think)

    @checked
    def choose_all(
        self,
        states: Iterable[StaleState],
        text: str | Sequence[str],
        options: Sequence[str] = ("yes", "no"),
        *,
        readout: str = "letters",
    ) -> list[Answer]:
        """Put a forced choice to many states.

        Args:
            states: the states.
            text: the question, or one for each state.
            options: as for `StaleState.choose`, and the same for every state.
            readout: likewise.

        Returns:
            Each state's `Answer`.
        """
        probed = self._probed(states, text)
        return answer_all(self._handle.engine, (forced_choice(*pair, options, readout) for pair in probed))

    def log_probs_all(
        self, states: Iterable[StaleState], text: Probes, answers: Sequence[str] | Sequence[Sequence[str]]
    ) -> list[dict[str, float]]:
        """Score some answers from many states.

        Args:
            states: the states.
            text: the user's turn, or one for each state. It is None if they already end in a turn to answer.
            answers: one list of texts with which the model's turn might start, or a list for each state.

        Returns:
            For each state, each answer's log-probability in nats.
        """
        probed = self._probed(states, text)
        is_one_list = all(isinstance(answer, str) for answer in answers)
        lists: list[Any] = [answers] * len(probed) if is_one_list else _one_each(answers, probed, "lists of answers")
        return answer_all(
            self._handle.engine, (scored(*pair, texts) for pair, texts in zip(probed, lists, strict=True))
        )

    @checked
    def kv_all(
        self,
        states: Iterable[StaleState],
        layers: Indices = None,
        *,
        turn: int | None = None,
        positions: Indices | slice = None,
    ) -> list[KeysAndValues]:
        """Read the keys and values of many states.

        Args:
            states: the states.
            layers: as for `StaleState.kv`, and the same for every state.
            turn: likewise.
            positions: likewise. A negative one counts from each state's own end.

        Returns:
            For each state and by layer, the keys and the values, each [kv_heads, tokens, head_dim] in float32.
        """
        # Each state reads them, and an iterator serves once.
        layers = list(layers) if isinstance(layers, Iterator) else layers
        positions = list(positions) if isinstance(positions, Iterator) else positions
        return answer_all(self._handle.engine, (state._reading(layers, turn, positions) for state in self._own(states)))

    def model_inputs_all(self, states: Iterable[StaleState], text: Probes = None) -> dict[str, Any]:
        """Get the arguments for one batched forward pass of your own, with a row for each state.

        Args:
            states: the states.
            text: the user's turn, or one for each state.

        Returns:
            What `StaleState.model_inputs` gives, as [states, tokens] and padded on the left. Where the probes differ in
            length, the cache holds the start of the longer ones.
        """
        from kvsplice.api.probe_cache import batched_inputs

        return batched_inputs(self._handle.engine, self._probed(states, text))

    def _states(self, recipes: Sequence[Recipe]) -> list[StaleState]:
        made = [(recipe.followed(self._handle.chat), recipe) for recipe in recipes]
        return make_states(self._handle, made, self._handle.model_stamp())

    def _own(self, states: Iterable[StaleState]) -> list[StaleState]:
        listed = list(states)
        require_own(self._handle, listed)
        return listed

    def _probed(self, states: Iterable[StaleState], text: Probes) -> list[tuple[Conversation, Any]]:
        states = self._own(states)
        probes = _one_each(text, states, "probes")
        return [(state._conversation, probe) for state, probe in zip(states, probes, strict=True)]


def _is_pair(pair: Sequence[str]) -> bool:
    return not isinstance(pair, str) and len(pair) in (2, 3) and all(isinstance(text, str) for text in pair)


def _draws(states: Sequence[StaleState], texts: Sequence[Any], seed: int | Sequence[int] | None) -> list[Draw | None]:
    draws: list[Draw | None] = []
    samples_taken: Counter[tuple[str, str]] = Counter()
    for state, text, state_seed in zip(states, texts, _one_each(seed, states, "seeds"), strict=True):
        if state_seed is not None and not hasattr(state_seed, "__index__"):
            raise KvspliceError(f"A seed is a whole number, and {state_seed!r} is not one.")
        asked = (state._digest, str(text))
        draws.append(None if state_seed is None else Draw(int(state_seed), samples_taken[asked]))
        if not isinstance(seed, Iterable):
            samples_taken[asked] += 1
    return draws


def _one_each(given: Any, states: Sized, what: str) -> list[Any]:
    """`given` is one value for all the states, or a value for each."""
    is_one_value = isinstance(given, str) or not isinstance(given, Iterable)
    values = [given] * len(states) if is_one_value else list(given)
    if len(values) != len(states):
        raise KvspliceError(f"There are {len(states)} states, but {len(values)} {what}.")
    return values
