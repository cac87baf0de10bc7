"""K/V that stay in the bank from one job to the next, so that a state is computed once however often it is asked."""

from __future__ import annotations

from typing import Any

from kvsplice.interventions.compile.graph import Graph, Node

# The prefix tree takes about half a kilobyte of Python's memory a token, which a tiny model's bank would not limit.
_MOST_TOKENS = 200_000


class KeptTokens:
    """One prefix tree for many jobs, and the slots of the tokens that they have computed.

    Nothing is evicted singly: an engine drops the whole of it when it is full, and begins another.

    Attributes:
        slots: by a node's serial number. They are the bank's first slots.
        scores: each log-probability that has been read, by node and next token. A question that is asked again then
            gets the same answer to the last bit, which another shape of pass would not give.
        bank: the tensors, which a backend fills and grows in place.
    """

    def __init__(self) -> None:
        self.graph = Graph()
        self.slots: dict[int, int] = {}
        self.scores: dict[tuple[Node, int], float] = {}
        self.bank: dict[int, Any] = {}
        self.bank_size = 0

    def is_overgrown(self, most_slots: int) -> bool:
        """The tree also has tokens that never reach the bank, and holds on to any K/V that states have brought."""
        return self.graph.size + len(self.scores) > min(_MOST_TOKENS, 2 * most_slots)

    def size_for(self, needed: int, most: int) -> int:
        """The size of a bank that has `needed` slots. It is over `most` only if they are."""
        if needed <= self.bank_size:
            return self.bank_size
        # A bank is copied when it grows, so it gets room for as many again.
        return max(needed, min(2 * needed, most))
