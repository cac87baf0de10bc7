"""A conversation with a spliced cache: what can be asked of it, read from it and done to it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvsplice.api.exchange import Exchange
from kvsplice.api.questions import Answer, Asking, T, answer_all, forced_choice, greedy, scored
from kvsplice.handle import ModelHandle
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Attention, CacheRead
from kvsplice.interventions.states import Held, Part, Vector

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

Indices = int | Iterable[int] | None


class StaleState:
    """A conversation with a spliced cache. No method changes it: some return a new one."""

    def __init__(self, handle: ModelHandle, exchange: Exchange) -> None:
        handle.checkpoint.architecture.admit(exchange.state)
        self._handle = handle
        self._exchange = exchange
        self.reply = exchange.chat.decode(exchange.reply)

    def __repr__(self) -> str:
        return f"<kvsplice.StaleState, {self._exchange.holder} reply {self.reply!r}>"

    def recomputed(self) -> StaleState:
        """The same visible tokens, with a cache that agrees with them."""
        return make_states(self._handle, [self._exchange.recomputed()])[0]

    def mix(
        self, share: float, *, layers: Indices = None, heads: Indices = None, keys: bool = True, values: bool = True
    ) -> StaleState:
        """The reply's K/V at `share` of the way from fresh (0) to stale (1).

        The other arguments choose a part of them to set. The rest stays as it is in this state.
        """
        if not 0 <= share <= 1:
            raise KvspliceError(f"The share must be from 0 to 1, not {share}. To go further, use steer.")
        part = Part(indices(layers, "Layers"), indices(heads, "Heads"), keys, values, float(share))
        return make_states(self._handle, [self._exchange.mixed(part)])[0]

    def steer(self, vectors: Mapping[int, Any], scale: float = 1.0) -> StaleState:
        """With `scale` times `vectors` added to the reply's K/V.

        By layer, a tensor is added to the values, or a (keys, values) tuple to both. A tensor is
        [kv_heads, width] for every token alike, or [kv_heads, tokens, width].
        """
        return StaleState(self._handle, self._exchange.steered(as_vectors(vectors, scale)))

    def ask(self, text: str, *, max_tokens: int = 32) -> str:
        """The greedy answer to one more user turn."""
        return self._answer(greedy(self._exchange, text, max_tokens))

    def choose(self, text: str, options: tuple[str, str] = ("yes", "no"), *, readout: str = "letters") -> Answer:
        """A forced choice: as A or B in both orders, or with `readout="words"` as Yes or No."""
        return self._answer(forced_choice(self._exchange, text, options, readout))

    def log_probs(self, text: str, answers: Sequence[str]) -> dict[str, float]:
        """For each of `answers`, the log-probability that the model's turn after `text` starts with it."""
        return self._answer(scored(self._exchange, text, answers))

    def tokens(self, text: str | None = None) -> pd.DataFrame:
        """By position, each token's `id`, `text`, `part` and whose `kv` it holds. With `text`, that probe's too."""
        import pandas as pd

        exchange = self._exchange
        ids = exchange.state.ids if text is None else exchange.probed(text).ids
        frame = pd.DataFrame({"id": ids, "text": exchange.chat.pieces(ids), "part": "other", "kv": "fresh"})
        for part, positions in self._regions(text).items():
            frame.loc[list(positions), "part"] = part
        frame.loc[list(exchange.span), "kv"] = exchange.holder
        return frame.rename_axis("position")

    def kv(self, layers: Indices = None) -> dict[int, tuple[Tensor, Tensor]]:
        """By layer, the reply's keys and values as they are cached, each [kv_heads, tokens, width], in float32."""
        cached = self._read(self._exchange.span, indices(layers, "Layers"))
        return {layer: (keys.cpu().float(), values.cpu().float()) for layer, (keys, values) in cached.items()}

    def attention(self, text: str, *, by_token: bool = False) -> pd.DataFrame:
        """By layer and query head, the attention of the probe's tokens to the `question`, `reply` and `probe`.

        It is the mean over those tokens, or with `by_token` a row for each one's position.
        """
        import pandas as pd

        regions = self._regions(text)
        query = Attention(self._exchange.probed(text), regions["probe"], tuple(regions.values()))
        (shares,) = self._handle.engine.run([query])
        _, layers, heads, _ = shares.shape
        index = pd.MultiIndex.from_product(
            [query.indices, range(layers), range(heads)], names=["position", "layer", "head"]
        )
        frame = pd.DataFrame(shares.flatten(0, 2).numpy(), index=index, columns=list(regions))
        return frame if by_token else frame.groupby(["layer", "head"]).mean()

    def model_inputs(self, text: str) -> dict[str, Any]:
        """Arguments for your own forward pass or nnsight trace: a new transformers cache, and the probe turn's ids.

        A pass adds to the cache, so they serve once.
        """
        import torch

        from kvsplice.api.probe_cache import ProbeCache

        ids, cached = self._exchange.probed(text).ids, len(self._exchange.state.ids)
        layers = self._read(range(cached), None)
        device = layers[0][0].device
        return {
            "input_ids": torch.tensor([ids[cached:]], device=device),
            "position_ids": torch.arange(cached, len(ids), device=device)[None],
            "attention_mask": torch.ones(1, len(ids), dtype=torch.long, device=device),
            self._handle.engine.cache_name: ProbeCache(layers, len(ids) - cached),
        }

    def _answer(self, question: Asking[T]) -> T:
        return answer_all(self._handle.engine, [question])[0]

    def _regions(self, text: str | None) -> dict[str, range]:
        exchange = self._exchange
        probe = {} if text is None else {"probe": exchange.probe(text)}
        return {"question": exchange.question, "reply": exchange.span, **probe}

    def _read(self, positions: range, layers: tuple[int, ...] | None) -> dict[int, tuple[Tensor, Tensor]]:
        layers = tuple(range(self._handle.checkpoint.architecture.layers)) if layers is None else layers
        (pairs,) = self._handle.engine.run([CacheRead(self._exchange.state, positions, layers)])
        # Cloned, since a tensor from inference mode could not be changed or trained with.
        return {layer: (keys.clone(), values.clone()) for layer, (keys, values) in zip(layers, pairs, strict=True)}


def make_states(handle: ModelHandle, exchanges: list[Exchange]) -> list[StaleState]:
    """A state for each exchange. Where the user can change the model, the K/V are computed now, and kept."""
    if handle.may_change:
        layers = tuple(range(handle.checkpoint.architecture.layers))
        reads = ((own, [CacheRead(own.state, range(len(own.state.ids)), layers)]) for own in exchanges)
        exchanges = [
            exchange.holding(Held.on_cpu(pairs)) for job in handle.engine.stream(reads) for exchange, (pairs,) in job
        ]
    return [StaleState(handle, exchange) for exchange in exchanges]


def indices(chosen: Indices, what: str) -> tuple[int, ...] | None:
    """One number or several, in order. None stands for all."""
    if chosen is None:
        return None
    try:
        return tuple(sorted(set(map(operator.index, chosen if isinstance(chosen, Iterable) else [chosen]))))
    except TypeError:
        raise KvspliceError(f"{what} are whole numbers, such as 3 or range(8, 16).") from None


def as_vectors(by_layer: Mapping[int, Any], scale: float) -> tuple[Vector, ...]:
    """Each layer has a tensor for its values, or a (keys, values) tuple in which either may be None."""
    import torch

    if not isinstance(by_layer, Mapping):
        raise KvspliceError("The vectors are a dictionary from each layer to a tensor, or to a (keys, values) tuple.")
    vectors = []
    for layer, given in by_layer.items():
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
