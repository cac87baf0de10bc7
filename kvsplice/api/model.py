"""A loaded model, and the conversations that can be spliced on it."""

from __future__ import annotations

from kvsplice.api.state import StaleState
from kvsplice.interventions.states import with_stale_reply
from kvsplice.runner.missing_rows import reply_query
from kvsplice.runner.model_handle import ModelHandle


class Model:
    """A loaded model whose splice checks have passed. Get one from `load`."""

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<kvsplice.Model {self._handle.checkpoint.name}, {self._handle.dtype}>"

    def splice(self, question: str, visible: str, *, reply: str | None = None) -> StaleState:
        """A conversation that shows `visible`, while the reply keeps the K/V that it had after `question`.

        By default the reply is the model's own greedy one. If the two questions differ in token
        length, the reply's keys are rotated to their new positions.
        """
        chat = self._handle.chat
        chat.require_template()
        if reply is None:
            ids = self._handle.engine.run([reply_query(chat, question)])[0].ids
        else:
            ids = chat.encode_reply(reply)
        return StaleState(
            self._handle, with_stale_reply(chat.opening(visible), chat.opening(question), ids), chat.decode(ids)
        )
