"""A conversation with its cache: what can be asked of it, read from it and done to it."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kvsplice.api.arguments import Indices, checked, in_given_order, indices
from kvsplice.api.effect_maps import map_frame, map_request
from kvsplice.api.frames import attention_frame, next_token_frame, token_frame
from kvsplice.api.messages import Messages, Tools, last_text, read_messages, read_setting, warn_of_hidden_tools
from kvsplice.api.questions import (
    Answer,
    Asking,
    T,
    Writing,
    WrittenAnswer,
    answer_all,
    followed_by,
    forced_choice,
    prefill_ids,
    scored,
    written,
)
from kvsplice.api.recipes import Change, Recipe, computed_now, outdated_conversation
from kvsplice.api.tensors import KeysAndValues, as_vectors, keys_and_values
from kvsplice.beds.core.probes import THINKING_TOKENS
from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.messages import awaits_answer
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Distribution, Sampler
from kvsplice.interventions.staleness import Holder
from kvsplice.interventions.states import Part
from kvsplice.policies.names import Named, policy_for
from kvsplice.policies.serving import reader_on, served_from
from kvsplice.runner.handle import ModelHandle

if TYPE_CHECKING:
    import pandas as pd

Selection = Callable[[Conversation], Sequence[int]]
"""Gives the positions of some of a conversation's tokens."""


class StaleState:
    """A conversation with a K/V cache that need not agree with it. No method changes it: some return a new one.

    Turns count from 0 over the messages given, and negative ones from the end. Where a `turn` may be left out, it is
    the last reply. `positions` number all the tokens, the template's included, as the index of `tokens()` does.

    Attributes:
        reply: the last reply's text.
        reply_cut: whether the model reached its limit of tokens before it had ended that reply.
    """

    def __init__(self, handle: ModelHandle, conversation: Conversation, recipe: Recipe, model_stamp: object) -> None:
        handle.checkpoint.architecture.admit(conversation.state)
        self._handle, self._conversation, self._recipe = handle, conversation, recipe
        self._model_stamp = model_stamp
        self._layout = layout = conversation.layout
        self.reply: str = layout.messages[layout.reply]["content"]
        self.reply_cut = layout.reply == conversation.cut_turn
        # Both follow from those of the state before, so finding them now keeps a long chain from recursing.
        self._digest, self._holders = conversation.state.digest, conversation.state.holders

    def __repr__(self) -> str:
        reply = self._layout.places[self._layout.reply] or ()
        holders = sorted({Holder(self._holders[position]).name.lower() for position in reply})
        cut = ", cut at its limit" if self.reply_cut else ""
        return f"<kvsplice.StaleState, {' and '.join(holders) or 'empty'} reply {self.reply!r}{cut}>"

    @checked
    def edit(self, turn: int, text: str) -> StaleState:
        """Rewrite a whole turn, and keep the K/V of all that follows it.

        The turn is computed again, up to where the next turn's text starts. Later keys are rotated to their new
        positions.

        Args:
            turn: the turn to rewrite.
            text: what it is to show.

        Returns:
            The new state.

        Example:
            >>> talk = model.conversation(["My dog is Rex.", "A good name."])
            >>> talk.edit(0, "My cat is Tom.")
            <kvsplice.StaleState, stale reply 'A good name.'>
        """
        index = self._layout.turn_index(turn)
        return self._changed(lambda conversation: conversation.edited(index, text))

    @checked
    def replace(self, turn: int, old: str, new: str) -> StaleState:
        """Change some text inside a turn. Only the tokens that change are computed, and all others keep their K/V.

        Later keys are rotated to their new positions. Fewer than four tokens between two changes count as changed.

        Args:
            turn: the turn to change. Its text, its reasoning and the values in its tool calls are searched.
            old: the text to find. As with `str.replace`, every occurrence is changed, and it is an error if none is.
            new: what takes its place. It may have any length, or be empty.

        Returns:
            The new state.

        Example:
            >>> talk = model.conversation(["The capital is the largest word.", "Yes."])
            >>> tokens = talk.replace(0, "largest", "first").tokens().query("turn == 0")
            >>> "".join(tokens.query("kv == 'stale'").text)
            ' word.'
        """
        if not old:
            raise KvspliceError("The text to replace cannot be empty.")
        index = self._layout.turn_index(turn)
        return self._changed(lambda conversation: conversation.replaced(index, old, new))

    def then(self, messages: Messages) -> StaleState:
        """Add more turns, which are computed on top of this cache.

        Args:
            messages: as for `Model.conversation`. A plain text takes the role that is due.

        Returns:
            The new state.
        """
        new = read_messages(messages, [*self._layout.messages, *self._layout.pending])
        last = last_text(messages)
        state = self._changed(lambda conversation: followed_by(conversation, new, last))
        if any(message.get("tool_calls") or message["role"] == "tool" for message in new):
            warn_of_hidden_tools(self._handle.chat, state._layout.prompt)
        return state

    @checked
    def serve(
        self,
        messages: Messages,
        policy: Named,
        *,
        tools: Tools = None,
        new_from: int | None = None,
        rotate: bool = True,
    ) -> StaleState:
        """The state from which a server with this cache and this policy would answer a request.

        The request may edit, delete, insert or roll back any turns. Under `keep-all` and `note`, the model is given
        other tokens than the request's, and the state holds those.

        Args:
            messages: the whole request, as for `Model.conversation`. It ends in a user's turn or a tool's result.
            policy: one of the audit's policies, such as `keep-downstream` or `window:8`, or a `Policy` of your own.
            tools: the request's tools. By default they are this state's.
            new_from: the index of the first message that is new, and no edit of a cached one. It is usually inferred.
            rotate: whether keys that land at another position are rotated for it.

        Returns:
            The new state. `ask()` answers it, and `then` adds the reply for the next request to meet.

        Example:
            >>> talk = model.conversation(["The word is first.", "Yes.", "The capital is Lima.", "No."])
            >>> served = talk.serve(["The capital is Lima.", "No.", "Which word?"], "keep-downstream")
            >>> served.tokens().query("turn == 1").kv.unique().tolist()
            ['stale']
        """
        self._handle.chat.require_template(thinking_allowed=True)
        applied, request = policy_for(self._handle.checkpoint.architecture, policy), read_messages(messages)
        if not awaits_answer(request[-1]["role"]):
            raise KvspliceError("A request ends in a user's turn or a tool's result, which the model is to answer.")
        if new_from is not None and not 0 <= new_from <= len(request):
            raise KvspliceError(f"new_from must be from 0 to {len(request)}, the number of messages.")
        offered = self._layout.prompt.tools if tools is None else read_setting(tools, None).tools

        def served(conversation: Conversation) -> Conversation:
            prompt = replace(conversation.layout.prompt, messages=request, tools=offered)
            return served_from(
                conversation, prompt, applied, new_from, rotate=rotate, read=reader_on(self._handle.engine)
            )

        warn_of_hidden_tools(self._handle.chat, replace(self._layout.prompt, messages=request, tools=offered))
        return self._changed(served)

    @checked
    def patch(self, turn: int, source: StaleState, *, layers: Indices = None, heads: Indices = None) -> StaleState:
        """Give a turn's tokens the K/V that another state holds for its own. The text and all other K/V stay.

        Args:
            turn: the turn, in both states. It must have as many tokens in each.
            source: the state to take the K/V from.
            layers: the layers to patch. By default, all.
            heads: the K/V heads to patch. By default, all.

        Returns:
            The new state.
        """
        index, part = self._layout.turn_index(turn), self._part(layers, heads)
        require_own(self._handle, [source])

        def patched(conversation: Conversation) -> Conversation:
            return conversation.patched(index, source._laid_out(thinking=conversation.layout.thinking), part)

        return self._changed(patched)

    @checked
    def refresh(
        self, turn: int | None = None, tokens: Indices | slice = None, *, positions: Indices | slice = None
    ) -> StaleState:
        """Compute some tokens again, on top of what precedes them. All others keep their K/V.

        Args:
            turn: the turn whose text is refreshed.
            tokens: which of that turn's tokens: numbers, a slice or a mask. By default, all of them.
            positions: any tokens of the state, in place of `turn` and `tokens`.

        Returns:
            The new state. With every position refreshed, it is `recomputed()`.

        Example:
            >>> stale = model.splice("Who is A?", "Who is B?", reply="The first word.")
            >>> tokens = stale.tokens()
            >>> stale.refresh(positions=tokens.kv != "fresh")
            <kvsplice.StaleState, fresh reply 'The first word.'>
        """
        select = self._selection(turn, positions, tokens)
        return self._changed(lambda conversation: conversation.refreshed(set(select(conversation))))

    def recomputed(self) -> StaleState:
        """The same tokens, with a cache that agrees with them.

        Returns:
            The new state. It remembers this one as the stale end of `mix`.
        """
        return self._changed(Conversation.recomputed)

    @checked
    def mix(
        self,
        share: float,
        *,
        layers: Indices = None,
        heads: Indices = None,
        keys: bool = True,
        values: bool = True,
        recurrent: bool = True,
        turn: int | None = None,
        positions: Indices | slice = None,
    ) -> StaleState:
        """Set K/V to a share of the way from fresh to stale. Whatever is not named stays as it is in this state.

        The stale end is the state as it was last edited, patched, refreshed or served.

        Args:
            share: from 0, which is fresh, to 1, which is stale.
            layers: the layers to set. By default, all.
            heads: the K/V heads to set. By default, all.
            keys: whether the keys are set.
            values: whether the values are set.
            recurrent: whether a hybrid's tokens' writes to its recurrent layers are set. Those are no part of any head,
                or of keys or values alone.
            turn: the turn whose text is set. By default, every token from the first that is not fresh is.
            positions: any tokens of the state, in place of `turn`.

        Returns:
            The new state. `mix(0)` is `recomputed()`.

        Example:
            >>> stale = model.splice("Who is A?", "Who is B?", reply="The first.")
            >>> doses = model.log_probs_all([stale.mix(share) for share in (0, 0.5, 1)], "Who?", ["A", "B"])
            >>> len(doses)
            3
        """
        if not 0 <= share <= 1:
            raise KvspliceError(f"The share must be from 0 to 1, not {share}. To go further, use steer.")
        part = replace(self._part(layers, heads), keys=keys, values=values, share=float(share), recurrent=recurrent)
        if turn is None and positions is None:
            return self._changed(lambda conversation: conversation.mixed(part, None))
        select = self._selection(turn, positions)
        return self._changed(lambda conversation: conversation.mixed(part, select(conversation)))

    @checked
    def steer(
        self,
        vectors: Mapping[int, Any],
        scale: float = 1.0,
        *,
        turn: int | None = None,
        positions: Indices | slice = None,
    ) -> StaleState:
        """Add vectors to some tokens' K/V. No other token or layer responds, and only a probe reads the change.

        Args:
            vectors: by layer, a tensor to add to the values, or a (keys, values) tuple in which either may be None.
                A tensor is [kv_heads, head_dim] for every token alike, or [kv_heads, tokens, head_dim].
            scale: what the vectors are multiplied by.
            turn: the turn whose text is steered.
            positions: any tokens of the state, in place of `turn`. A tensor's tokens are in this order.

        Returns:
            The new state.
        """
        select, added = self._selection(turn, positions), as_vectors(vectors, scale)
        if len(set(chosen := select(self._conversation))) < len(chosen):
            raise KvspliceError("A position can be steered only once in one call.")
        return self._changed(lambda conversation: conversation.steered(added, select(conversation)))

    @checked
    def ask(
        self,
        text: str | None = None,
        *,
        max_tokens: int = 32,
        temperature: float = 0.0,
        seed: int | None = None,
        think: bool | int = False,
        prefill: str = "",
    ) -> WrittenAnswer:
        """Have the model answer one more user turn, from this cache.

        Args:
            text: the user's turn. Leave it out if the conversation already ends in a turn to answer.
            max_tokens: the most tokens of the answer.
            temperature: at 0 the answer is greedy, and otherwise it is sampled.
            seed: of the sample. Under one seed, different states and probes draw independently.
            think: whether the model reasons first, for at most 256 tokens, or for at most this number.
            prefill: the start of the model's answer, which it goes on from.

        Returns:
            What the model wrote after any `prefill`. It is a string, whose `trace` has the reasoning, and whose `cut`
            and `trace_cut` say what reached its limit.

        Example:
            >>> talk = model.conversation(["My dog is Rex.", "A good name."]).edit(0, "My dog is Tom.")
            >>> answer = talk.ask("What is my dog called?", prefill="Your dog is", max_tokens=4)
            >>> isinstance(answer, str), answer.trace
            (True, '')
        """
        draw = None if seed is None else Draw(int(seed), 0)
        return ask_each(self._handle, [(self, text, prefill, draw)], max_tokens, temperature, think)[0]

    @checked
    def choose(self, text: str, options: Sequence[str] = ("yes", "no"), *, readout: str = "letters") -> Answer:
        """Put a forced choice to the model, and read it from the next token's probabilities.

        Args:
            text: the question. The options and an instruction are added to it.
            options: from 2 to 26 options.
            readout: with "letters" the options are A, B and so on, and each is shown once under each letter. With
                "words" the model answers Yes or No.

        Returns:
            An `Answer`, with each option's probability, and the log-odds of the first against the others.

        Example:
            >>> talk = model.conversation(["My dog is Rex.", "A good name."])
            >>> answer = talk.choose("Which pet have I?", ["a dog", "a cat", "a fish"])
            >>> list(answer.probabilities), round(sum(answer.probabilities.values()), 6)
            (['a dog', 'a cat', 'a fish'], 1.0)
        """
        return self._answer(forced_choice(self._conversation, text, options, readout))

    @checked
    def log_probs(self, text: str | None, answers: Sequence[str]) -> dict[str, float]:
        """Score some answers that the model might give.

        Args:
            text: the user's turn, or None if the conversation already ends in a turn to answer.
            answers: texts with which the model's turn might start. So the score of `1` includes that of `12`.

        Returns:
            Each answer's log-probability, in nats.
        """
        return self._answer(scored(self._conversation, text, answers))

    @checked
    def next_token(self, text: str | None = None, *, prefill: str = "") -> pd.DataFrame:
        """The distribution of the first token of the model's answer.

        Args:
            text: the user's turn. Leave it out if the conversation already ends in a turn to answer.
            prefill: the start of the model's answer. The distribution is then of the token after it.

        Returns:
            A row for each token of the vocabulary, by `id`, with its `text`, `log_prob` and `probability`. The
            likeliest comes first.

        Example:
            >>> tokens = model.conversation(["What is the capital of Peru?"]).next_token()
            >>> list(tokens), float(tokens.probability.sum().round(3))
            (['text', 'log_prob', 'probability'], 1.0)
        """
        state = self._conversation.probed(text).then(prefill_ids(self._conversation, prefill))
        chat = self._handle.chat
        return self._answer(Asking([Distribution(state)], lambda found: next_token_frame(chat, found[0])))

    @checked
    def tokens(self, text: str | None = None) -> pd.DataFrame:
        """List the tokens, and whose K/V each holds.

        Args:
            text: a user's turn whose tokens are to be listed too, to the end of the generation prompt. Without it, the
                list has the tokens that are in the cache: up to the end of the last turn's text, or for a served
                request all but the last of its prompt.

        Returns:
            By `position`, each token's `id`, `text`, `part`, `turn` and `kv`. A token's `kv` is `fresh` only if it
            holds what `recomputed()` would give it. It is `stale` if it was computed after other text, and `inherited`
            if it was computed on top of such K/V. Otherwise it is `patched`, `mixed`, `steered` or `hooked`.
        """
        return token_frame(self._as_of(self._handle.model_stamp()), text)

    @checked
    def kv(
        self, layers: Indices = None, *, turn: int | None = None, positions: Indices | slice = None
    ) -> KeysAndValues:
        """Read some tokens' keys and values. Keys are as cached, so RoPE has already rotated them.

        Args:
            layers: the layers to read. By default, all that have K/V.
            turn: the turn whose text is read.
            positions: any tokens of the state, in place of `turn`. The tensors follow this order.

        Returns:
            By layer, the keys and the values, each [kv_heads, tokens, head_dim] in float32.

        Example:
            >>> keys, values = model.conversation(["Who?", "The first."]).kv(layers=1, positions=[0, 1, -1])[1]
            >>> keys.shape[1]
            3
        """
        return self._answer(self._reading(layers, turn, positions))

    @checked
    def attention(self, text: str | None = None, *, by_token: bool = False, turn: Indices = None) -> pd.DataFrame:
        """Measure how much a probe attends to each part of the conversation.

        Args:
            text: the user's turn. Its tokens, to the end of the generation prompt, are those that attend.
            by_token: whether to give a row for each of those tokens' positions, and not their mean.
            turn: the turns to attend to. By default they are the last reply and the question before it.

        Returns:
            By `layer` and query `head`, the share of attention that goes to the `question`, the `reply` and the
            `probe`, or to `turn 0` and so on. The rest goes to the template and to other turns.
        """
        turns = indices(turn, "turns", len(self._layout.messages))
        frame = attention_frame(self._handle.engine, self._conversation, text, turns)
        return frame if by_token else frame.groupby(["layer", "head"]).mean()

    @checked
    def effect_map(
        self,
        text: str | None,
        answers: Sequence[str],
        *,
        by: str | Sequence[str] = ("layer", "position"),
        method: str = "exact",
        layers: Indices = None,
        positions: Indices | slice = None,
    ) -> pd.DataFrame:
        """Measure how far each part of this cache moves an answer, when it alone is put into the fresh one.

        Args:
            text: the user's turn, or None if the conversation already ends in a turn to answer.
            answers: two texts with which the model's turn might start. The log-odds are of the first.
            by: what tells the parts apart: any of "layer", "head" (of K/V), "position" and "kv" (keys or values).
            method: "exact" splices each part. "gradient" estimates them all from one backward pass, on a local model.
            layers: the layers to map. By default, all.
            positions: the tokens to map. By default, all that are not fresh.

        Returns:
            A row for each part, with a column for each of `by`, and its `effect` in nats. An estimate is held against
            16 exact splices: `attrs["exact"]` has their effects by row, and `attrs["relative_error"]` the outcome.

        Example:
            >>> stale = model.splice("Who is A?", "Who is B?", reply="The first.")
            >>> list(stale.effect_map("Who?", ["A", "B"], by=["layer", "kv"]))
            ['layer', 'kv', 'effect']
        """
        stale = self._as_of(self._handle.model_stamp())
        chosen = None if positions is None else self._selection(None, positions)(stale)
        fresh, axes = self.recomputed()._conversation.state, [by] if isinstance(by, str) else list(by)
        request = map_request(stale, fresh, text, answers, axes, self._part(layers, None).layers, chosen)
        return map_frame(self._handle, request, method)

    @checked
    def model_inputs(self, text: str | None = None) -> dict[str, Any]:
        """Get the arguments for a forward pass or an nnsight trace of your own, on top of this cache.

        Args:
            text: the user's turn. Leave it out if the conversation already ends in a turn to answer.

        Returns:
            A new transformers cache, with the probe's `input_ids` and `position_ids` as [1, tokens], and an
            `attention_mask`. A pass adds to the cache, so they serve once.
        """
        from kvsplice.api.probe_cache import batched_inputs

        return batched_inputs(self._handle.engine, [(self._conversation, text)])

    def _changed(self, change: Change) -> StaleState:
        stamp = self._handle.model_stamp()
        return make_states(self._handle, [(change(self._as_of(stamp)), self._recipe.then(change))], stamp)[0]

    def _as_of(self, model_stamp: object) -> Conversation:
        """Its conversation. If the model has changed since that was computed, none of its tokens is fresh."""
        return self._conversation if model_stamp == self._model_stamp else outdated_conversation(self._conversation)

    def _laid_out(self, *, thinking: bool) -> Conversation:
        """Where thinking is switched on in the system prompt, every token's K/V differ, so the state is made again."""
        chat = self._handle.chat
        if thinking and not (chat.template and chat.thinking_mode):
            raise KvspliceError(f"{chat.checkpoint.name} has no thinking mode.")
        if not (thinking and chat.switches_in_opening) or self._layout.thinks_unasked:
            return self._conversation
        if self._handle.may_change:
            raise KvspliceError(
                "This model thinks under another system prompt, so the state would have to be computed again, on a "
                "model that you may have changed since. Load the model by its name."
            )
        return self._recipe.followed(chat, thinking=True)

    def _answer(self, question: Asking[T]) -> T:
        return answer_all(self._handle.engine, [question])[0]

    def _reading(self, layers: Indices, turn: int | None, positions: Indices | slice) -> Asking[KeysAndValues]:
        chosen = self._selection(turn, positions)(self._conversation)
        return keys_and_values(self._handle.checkpoint.architecture, self._conversation.state, chosen, layers)

    def _part(self, layers: Indices, heads: Indices) -> Part:
        model = self._handle.checkpoint.architecture
        return Part(indices(layers, "layers", model.layers), indices(heads, "heads", model.kv_heads))

    def _selection(self, turn: int | None, positions: Indices | slice, tokens: Indices | slice = None) -> Selection:
        """The tokens that a call names: by their `positions`, or else as some `tokens` of a `turn`."""
        if positions is None:
            index = self._layout.turn_index(turn)
            count = len(self._layout.text_of(index))
            offsets = in_given_order(slice(None) if tokens is None else tokens, "token", count, f"Turn {index}")
            return lambda conversation: [conversation.layout.text_of(index).start + offset for offset in offsets]
        if turn is not None or tokens is not None:
            raise KvspliceError("Name either a turn or positions, and not both.")
        ids = self._layout.ids
        chosen = in_given_order(positions, "position", len(ids), "This state")

        def select(conversation: Conversation) -> Sequence[int]:
            if conversation.layout.ids != ids:
                raise KvspliceError(
                    "This model thinks under another system prompt, where positions mean other tokens. Name a turn."
                )
            return chosen

        return select


class Draw(NamedTuple):
    """A seed, and which of its samples is meant."""

    seed: int
    sample: int


def make_states(
    handle: ModelHandle, made: Sequence[tuple[Conversation, Recipe]], model_stamp: object
) -> list[StaleState]:
    """A state for each conversation. Where the user can change the model, their K/V are computed now, and held."""
    conversations = [conversation for conversation, _ in made]
    if handle.may_change:
        conversations = computed_now(handle, conversations)
    pairs = zip(conversations, made, strict=True)
    return [StaleState(handle, conversation, recipe, model_stamp) for conversation, (_, recipe) in pairs]


def ask_each(
    handle: ModelHandle,
    asked: Sequence[tuple[StaleState, str | None, str, Draw | None]],
    max_tokens: int,
    temperature: float,
    think: bool | int,
) -> list[WrittenAnswer]:
    """Each state's answer to its probe, after its prefill. A draw's noise follows from those and its seed."""
    if not 0 <= temperature < math.inf:
        raise KvspliceError(f"The temperature must be 0 or more, not {temperature}.")
    writings = []
    for state, text, prefill, draw in asked:
        if not isinstance(prefill, str):
            raise KvspliceError(f"A prefill is a text, and this is a {type(prefill).__name__}.")
        noise = secrets.randbits(64) if draw is None else (tuple(draw), state._digest, text)
        sampler = Sampler(float(temperature), repr(noise) + prefill) if temperature else None
        writings.append(Writing(state._laid_out(thinking=bool(think)), text, prefill, sampler))
    return written(handle.engine, writings, max_tokens, THINKING_TOKENS if think is True else int(think))


def require_own(handle: ModelHandle, states: Iterable[StaleState]) -> None:
    if not all(isinstance(state, StaleState) and state._handle is handle for state in states):
        raise KvspliceError("Every state must come from this model's conversation, splice or splice_all.")
