"""A state's tokens, attention and next token as DataFrames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvsplice.conversation.conversation import Conversation
from kvsplice.conversation.layout import Layout
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Attention
from kvsplice.interventions.staleness import Holder

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor


def token_frame(conversation: Conversation, probe: str | None) -> pd.DataFrame:
    """What `StaleState.tokens` returns."""
    import pandas as pd

    layout = conversation.layout
    state = conversation.state if probe is None else conversation.probed(probe)
    regions = _question_and_reply(layout)
    if probe is not None:
        regions["probe"] = _probe_region(layout, probe)
    parts = ["other"] * len(state.ids)
    for part, place in regions.items():
        parts[place.start : place.stop] = [part] * len(place)
    turns: list[int | None] = [None] * len(state.ids)
    for turn, text in enumerate(layout.places):
        for position in text or ():
            turns[position] = turn
    columns = {
        "id": state.ids,
        "text": layout.chat.pieces(state.ids),
        "part": parts,
        "kv": [Holder(holder).name.lower() for holder in state.holders],
        "turn": pd.array(turns, dtype="Int64"),
    }
    return pd.DataFrame(columns).rename_axis("position")


def attention_frame(
    engine: Engine, conversation: Conversation, probe: str | None, turns: Sequence[int] | None
) -> pd.DataFrame:
    """By the position of each of the probe's tokens, by layer and by query head, its attention to each region."""
    import pandas as pd

    layout, state = conversation.layout, conversation.probed(probe)
    if turns is None:
        regions = _question_and_reply(layout)
    else:
        regions = {f"turn {index}": layout.text_of(index) for index in map(layout.turn_index, turns)}
    regions["probe"] = _probe_region(layout, probe)
    # A served request's prompt may come from the cache, and only a token that is computed attends.
    attending = range(max(regions["probe"].start, min(state.spliced_length, len(state.ids) - 1)), len(state.ids))
    (shares,) = engine.run([Attention(state, attending, tuple(regions.values()))], keep=True)

    _, layer_count, heads, _ = shares.shape
    layers = engine.architecture.kv_layers if engine.architecture.mixers else range(layer_count)
    index = pd.MultiIndex.from_product([attending, layers, range(heads)], names=["position", "layer", "head"])
    return pd.DataFrame(shares.flatten(0, 2).numpy(), index=index, columns=list(regions))


def next_token_frame(chat: Chat, log_probs: Tensor) -> pd.DataFrame:
    """What `StaleState.next_token` returns, from `log_probs` [vocab]."""
    import pandas as pd

    # A model may have more outputs than its tokenizer has tokens.
    texts = [*chat.spellings, *[""] * len(log_probs)][: len(log_probs)]
    frame = pd.DataFrame(
        {"text": texts, "log_prob": log_probs.double().numpy(), "probability": log_probs.double().exp().numpy()}
    )
    return frame.rename_axis("id").sort_values("log_prob", ascending=False, kind="stable")


def _question_and_reply(layout: Layout) -> dict[str, range]:
    """The last reply, and the turn before it. A turn that the template leaves out has no tokens."""
    places, last = [place or range(0) for place in layout.places], layout.reply
    if layout.chat.template and layout.messages[last]["role"] != "assistant":
        return {"question": places[last], "reply": range(0)}
    return {"question": places[last - 1] if last else range(0), "reply": places[last]}


def _probe_region(layout: Layout, text: str | None) -> range:
    """From where the probe's text starts to the end of the generation prompt."""
    ids, places = layout.probe(text)
    place = places[-1] if text is not None else None
    return range(layout.end + (place.start if place else 0), layout.end + len(ids))
