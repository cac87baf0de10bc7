"""A conversation with its cache: what can be asked of it, read from it and done to it."""

from __future__ import annotations

import math
import operator
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING, Any

from kvsplice.api.arguments import Indices, checked, indices
from kvsplice.api.conversation import FRESH, Conversation
from kvsplice.api.layout import Messages
from kvsplice.api.questions import Answer, Asking, T, WrittenAnswer, answer_all, forced_choice, scored, written
from kvsplice.beds.core.probes import THINKING_TOKENS
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Attention, CacheRead, Sampler
from kvsplice.interventions.states import Held, Part, Vector
from kvsplice.runner.handle import ModelHandle

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

Change = Callable[[Conversation], Conversation]
Draw = tuple[int, int]
"""A seed, and which of its samples is meant."""


class StaleState:
    """A conversation with a cache that need not agree with it. No method changes it: some return a new one.

    Turns count from 0 over the messages given. Where a `turn` may be left out, it is the last reply. `reply` is that
    reply's text, and `reply_cut` says whether the model reached its limit of tokens before it had ended it.
    """

    def __init__(self, handle: ModelHandle, conversation: Conversation, changes: tuple[Change, ...]) -> None:
        handle.checkpoint.architecture.admit(conversation.state)
        self._handle, self._conversation, self._changes = handle, conversation, changes
        self._layout = layout = conversation.layout
        self.reply = layout.turns[layout.reply].content
        self.reply_cut = layout.reply == conversation.cut_turn
        self._digest = conversation.state.digest

    def __repr__(self) -> str:
        holders = {self._conversation.holders[index] for index in self._layout.text_of(self._layout.reply)}
        cut = ", cut at its limit" if self.reply_cut else ""
        return f"<kvsplice.StaleState, {' and '.join(sorted(holders)) or 'empty'} reply {self.reply!r}{cut}>"

    @checked
    def edit(self, turn: int, text: str) -> StaleState:
        """That turn shows `text`. It is encoded fresh up to the next turn's text, and all after that keeps its K/V."""
        index = self._layout.turn_index(turn)
        return self._with(lambda own: own.edited(index, text))

    @checked
    def patch(self, turn: int, source: StaleState) -> StaleState:
        """That turn's text takes the K/V that `source` holds for its own, token for token. All else stays."""
        index = self._layout.turn_index(turn)
        require_own(self._handle, [source])
        return self._with(lambda own: own.patched(index, source._laid_out(thinking=own.layout.thinking)))

    def then(self, messages: Messages) -> StaleState:
        """With more turns, encoded on top of this cache."""
        turns = self._layout.read(messages)
        return self._with(lambda own: own.then(turns))

    @checked
    def refresh(self, turn: int | None = None, tokens: Indices | slice = None) -> StaleState:
        """Some tokens of a turn are encoded again, on top of what precedes them. All others keep their K/V.

        `tokens` count within the turn's text, and negative ones from its end. A mask has a boolean for each of
        them. By default they are all of them.
        """
        index = self._layout.turn_index(turn)
        count = len(self._layout.text_of(index))
        chosen = tokens if isinstance(tokens, slice) else indices(tokens, "tokens", count)
        return self._with(lambda own: own.refreshed(index, chosen))

    def recomputed(self) -> StaleState:
        """The same visible tokens, with a cache that agrees with them."""
        return self._with(Conversation.recomputed)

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
    ) -> StaleState:
        """The K/V at `share` of the way from fresh (0) to stale (1), from the first stale token on or in one `turn`.

        The other arguments choose a part of them to set. The rest stays as it is in this state. `recurrent` is
        what a hybrid's tokens write to its recurrent layers, which is no part of any head, or of keys or values alone.
        """
        if not 0 <= share <= 1:
            raise KvspliceError(f"The share must be from 0 to 1, not {share}. To go further, use steer.")
        architecture = self._handle.checkpoint.architecture
        in_layers = indices(layers, "layers", architecture.layers)
        in_heads = indices(heads, "heads", architecture.kv_heads)
        part = Part(in_layers, in_heads, keys, values, float(share), recurrent)
        return self._with(lambda own: own.mixed(part, turn))

    @checked
    def steer(self, vectors: Mapping[int, Any], scale: float = 1.0, *, turn: int | None = None) -> StaleState:
        """With `scale` times `vectors` added to a turn's K/V.

        By layer, a tensor is added to the values, or a (keys, values) tuple to both. A tensor is
        [kv_heads, width] for every token alike, or [kv_heads, tokens, width].
        """
        index, added = self._layout.turn_index(turn), as_vectors(vectors, scale)
        return self._with(lambda own: own.steered(added, index))

    @checked
    def ask(
        self,
        text: str | None = None,
        *,
        max_tokens: int = 32,
        temperature: float = 0.0,
        seed: int | None = None,
        think: bool | int = False,
    ) -> WrittenAnswer:
        """The answer to one more user turn, or without `text` to the last one. It is greedy unless given a temperature.

        With `think`, the model reasons first, for at most 256 tokens or that number. See the answer's `trace`.
        """
        return ask_each(
            self._handle, [(self, text, None if seed is None else (int(seed), 0))], max_tokens, temperature, think
        )[0]

    @checked
    def choose(self, text: str, options: tuple[str, str] = ("yes", "no"), *, readout: str = "letters") -> Answer:
        """A forced choice: as A or B in both orders, or with `readout="words"` as Yes or No."""
        return self._answer(forced_choice(self._conversation, text, options, readout))

    @checked
    def log_probs(self, text: str | None, answers: Sequence[str]) -> dict[str, float]:
        """For each of `answers`, the log-probability that the model's turn after `text` starts with it."""
        return self._answer(scored(self._conversation, text, answers))

    @checked
    def tokens(self, text: str | None = None) -> pd.DataFrame:
        """By position, each token's `id`, `text`, `part`, `kv` holder and `turn`. With `text`, that probe's too."""
        import pandas as pd

        layout, holders = self._layout, self._conversation.holders
        ids = layout.ids if text is None else self._conversation.probed(text).ids
        kv = [*holders, *[FRESH] * (len(ids) - len(holders))]
        frame = pd.DataFrame({"id": ids, "text": layout.chat.pieces(ids), "part": "other", "kv": kv})
        frame["turn"] = pd.Series(dtype="Int64")
        for part, positions in (
            self._regions(None) | ({} if text is None else {"probe": layout.probe_of(text)})
        ).items():
            frame.loc[list(positions), "part"] = part
        for turn in range(len(layout.turns)):
            # A template may leave a turn out.
            with suppress(KvspliceError):
                frame.loc[list(layout.text_of(turn)), "turn"] = turn
        return frame.rename_axis("position")

    @checked
    def kv(self, layers: Indices = None, *, turn: int | None = None) -> dict[int, tuple[Tensor, Tensor]]:
        """By layer, a turn's keys and values as they are cached, each [kv_heads, tokens, width], in float32."""
        architecture = self._handle.checkpoint.architecture
        chosen = indices(layers, "layers", architecture.layers)
        chosen = architecture.kv_layers if chosen is None else chosen
        for layer in chosen:
            architecture.require_kv((layer,))
        positions = self._layout.text_of(self._layout.turn_index(turn))
        (pairs,) = self._handle.engine.run([CacheRead(self._conversation.state, positions, chosen)])
        # Cloned, since a tensor from inference mode could not be changed or trained with.
        return {
            layer: (keys.cpu().float().clone(), values.cpu().float().clone())
            for layer, (keys, values, *_) in zip(chosen, pairs, strict=True)
        }

    @checked
    def attention(self, text: str | None = None, *, by_token: bool = False, turn: Indices = None) -> pd.DataFrame:
        """By layer and query head, the attention of the probe's tokens to the `question`, `reply` and `probe`.

        With `turn`, the columns are those turns, as `turn 0` and so on, and the probe. It is the mean over the probe's
        tokens, or with `by_token` a row for each one's position.
        """
        import pandas as pd

        regions = self._regions(indices(turn, "turns", len(self._layout.turns))) | {
            "probe": self._layout.probe_of(text)
        }
        query = Attention(self._conversation.probed(text), regions["probe"], tuple(regions.values()))
        (shares,) = self._handle.engine.run([query])
        (_, count, heads, _), architecture = shares.shape, self._handle.checkpoint.architecture
        layers = architecture.kv_layers if architecture.mixers else range(count)
        index = pd.MultiIndex.from_product([query.indices, layers, range(heads)], names=["position", "layer", "head"])
        frame = pd.DataFrame(shares.flatten(0, 2).numpy(), index=index, columns=list(regions))
        return frame if by_token else frame.groupby(["layer", "head"]).mean()

    @checked
    def model_inputs(self, text: str | None = None) -> dict[str, Any]:
        """Arguments for your own forward pass or nnsight trace: a new transformers cache, and the probe turn's ids.

        A pass adds to the cache, so they serve once.
        """
        from kvsplice.api.probe_cache import batched_inputs

        return batched_inputs(self._handle.engine, [(self._conversation, text)])

    def _with(self, change: Change) -> StaleState:
        return make_states(self._handle, [(change(self._conversation), (*self._changes, change))])[0]

    def _laid_out(self, *, thinking: bool) -> Conversation:
        """Where thinking is switched on in the system prompt, every token's K/V differ, so the state is made again."""
        chat = self._handle.chat
        if thinking and not (chat.template and chat.thinking_mode):
            raise KvspliceError(f"{chat.checkpoint.name} has no thinking mode.")
        if not (thinking and chat.switches_in_opening):
            return self._conversation
        if self._handle.may_change:
            raise KvspliceError(
                "This model thinks under another system prompt, so the state would have to be computed again, on a "
                "model that you may have changed since. Load the model by its name."
            )
        return applied(self._changes, Conversation.empty(chat, thinking=True))

    def _answer(self, question: Asking[T]) -> T:
        return answer_all(self._handle.engine, [question])[0]

    def _regions(self, turns: Sequence[int] | None) -> dict[str, range]:
        layout = self._layout
        if turns is not None:
            return {f"turn {index}": layout.text_of(index) for index in map(layout.turn_index, turns)}
        last = layout.reply
        if layout.chat.template and layout.turns[last].role != "assistant":
            return {"question": layout.text_of(last), "reply": range(0)}
        return {"question": layout.text_of(last - 1) if last else range(0), "reply": layout.text_of(last)}


def applied(changes: Iterable[Change], conversation: Conversation) -> Conversation:
    return reduce(lambda own, change: change(own), changes, conversation)


def make_states(handle: ModelHandle, made: Sequence[tuple[Conversation, tuple[Change, ...]]]) -> list[StaleState]:
    """A state for each conversation, and the changes that made it.

    Where the user can change the model, the K/V are computed now, and kept.
    """
    if handle.may_change:
        reads = (
            (pair, [CacheRead(pair[0].state, range(len(pair[0].state.ids)), every_layer(handle))]) for pair in made
        )
        jobs = handle.engine.stream(reads)
        made = [(_holding(handle, own, pairs), changes) for job in jobs for (own, changes), (pairs,) in job]
    return [StaleState(handle, *pair) for pair in made]


def _holding(handle: ModelHandle, conversation: Conversation, layers: Sequence[Sequence[Tensor]]) -> Conversation:
    held, origin = Held.on_cpu(layers), conversation.state.digest
    if handle.is_hooked:
        # Only the numbers tell apart two states that were made alike, under different hooks.
        origin += repr([float(tensor.double().sum()) for tensors in held.layers for tensor in tensors])
    return conversation.holding(replace(held, origin=origin))


def ask_each(
    handle: ModelHandle,
    asked: Sequence[tuple[StaleState, str | None, Draw | None]],
    max_tokens: int,
    temperature: float,
    think: bool | int,
) -> list[WrittenAnswer]:
    """The answer of each state to its probe. The noise of a draw follows from it, the state and the probe alone."""
    if not 0 <= temperature < math.inf:
        raise KvspliceError(f"The temperature must be 0 or more, not {temperature}.")

    def sampler(state: StaleState, text: str | None, draw: Draw | None) -> Sampler | None:
        source = secrets.randbits(64) if draw is None else (draw, state._digest, text)
        return Sampler(float(temperature), repr(source)) if temperature else None

    laid_out = [
        (state._laid_out(thinking=bool(think)), text, sampler(state, text, draw)) for state, text, draw in asked
    ]
    return written(handle.engine, laid_out, max_tokens, THINKING_TOKENS if think is True else int(think))


def require_own(handle: ModelHandle, states: Iterable[StaleState]) -> None:
    if not all(isinstance(state, StaleState) and state._handle is handle for state in states):
        raise KvspliceError("Every state must come from this model's conversation, splice or splice_all.")


def every_layer(handle: ModelHandle) -> tuple[int, ...]:
    return tuple(range(handle.checkpoint.architecture.layers))


def as_vectors(by_layer: Mapping[int, Any], scale: float) -> tuple[Vector, ...]:
    """Each layer has a tensor for its values, or a (keys, values) tuple in which either may be None."""
    import torch

    if not isinstance(by_layer, Mapping):
        raise KvspliceError("The vectors are a dictionary from each layer to a tensor, or to a (keys, values) tuple.")
    vectors = []
    for layer, given in by_layer.items():
        if isinstance(layer, bool) or not hasattr(layer, "__index__"):
            raise KvspliceError(f"The vectors' keys are the numbers of layers, and {layer!r} is not one.")
        pair = given if isinstance(given, tuple) and len(given) == 2 else (None, given)
        for tensor, addition in enumerate(pair):
            if addition is None:
                continue
            numbers = torch.as_tensor(addition).detach().cpu().float() * scale
            if numbers.dim() not in (2, 3) or not numbers.isfinite().all():
                raise KvspliceError(
                    f"The vector for layer {layer} must be finite, and [heads, width] or [heads, tokens, width]."
                )
            vectors.append(
                Vector.of(operator.index(layer), tensor, numbers.reshape(len(numbers), -1, numbers.shape[-1]).numpy())
            )
    return tuple(vectors)
