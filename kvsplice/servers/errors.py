"""The ways in which a server can fail to answer."""

from __future__ import annotations

from kvsplice.interventions.errors import KvspliceError


class Outage(KvspliceError):
    """A rate limit, a timeout or a server error, which may pass. `retry_after` is the wait asked for, in seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unparsed(Outage):
    """The server read the prompt, and then failed on its own model's answer. Only another prompt can fare better."""


class Rejected(KvspliceError):
    """The server will not take this request as it stands."""


class NoColdAnswer(KvspliceError):
    """The server cannot be shown to answer without its cache."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"No cold answer can be had: {reason}. `kvsplice check-server` needs none.")
