"""What a test of a live server's cache can conclude."""

from enum import StrEnum


class ServerVerdict(StrEnum):
    STALE = "STALE"
    NONE_FOUND = "NONE-FOUND"
    UNTESTED = "UNTESTED"
    """The answers could not have shown a stale cache."""
    INCOMPLETE = "INCOMPLETE"
    """Trials are missing. No series is judged before its last, since each look would be a chance of a false alarm."""
