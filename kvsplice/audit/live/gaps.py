"""How far apart two of a server's answers are, in nats, by the likeliest tokens that it lists."""

from __future__ import annotations

from collections.abc import Sequence

from kvsplice.client.replies import Candidate, Reply


def top_gap(ours: Sequence[Candidate], theirs: Sequence[Candidate]) -> float | None:
    """The least that the largest difference can be: a token that a list lacks is no likelier than that list's last."""
    if not (ours and theirs):
        return None
    # Reversed, so that of two tokens that are spelled alike the likelier stays.
    one, other = ({(top.token_id, top.token): top.log_prob for top in reversed(tops)} for tops in (ours, theirs))
    return max(
        abs(log_prob - unsure.get(token, min(log_prob, *unsure.values())))
        for sure, unsure in ((one, other), (other, one))
        for token, log_prob in sure.items()
    )


def parting_gap(ours: Reply, theirs: Reply) -> float | None:
    """The gap at the first token in which two answers differ. None if their lists show no such token."""
    for our_token, their_token, *tops in zip(
        ours.tokens, theirs.tokens, ours.top_log_probs, theirs.top_log_probs, strict=False
    ):
        if our_token != their_token:
            return top_gap(*tops)
    return None
