"""Sorts an NDIF server's failures, which arrive as text, by what to do about them."""

from __future__ import annotations

from kvsplice.interventions.errors import JobTooLarge, KvspliceError

KEY_REMEDY = "Set NDIF_API_KEY to a valid key; the public service issues them at https://login.ndif.us."
NOT_EAGER = (
    "This model needs eager attention, for its soft-capping or attention sinks, and the server does not run it so. "
    "Use another model, or a server with nnsight 0.8.1 or newer."
)
_LONGEST_DETAIL = 300
_TRACEBACK = "Traceback (most recent call last)"
_TRANSIENT = ("try again", "was evicted", "cancelled or preempted", "temporarily unavailable")
_NOT_FOR_THIS_KEY = ("not pinned", "not dedicated", "hotswap")
_OUT_OF_MEMORY = ("out of memory", "memoryerror", "can't allocate memory")
_LOST_SANDBOX = ("connectionerror", "connectionreseterror", "brokenpipeerror", "eoferror")


class Interrupted(KvspliceError):
    """A dropped connection, an outage or a lost worker: the same job may yet succeed."""


class ModelUnavailable(KvspliceError):
    """The server cannot, or will not, run this model for this key."""


class NotPinned(ModelUnavailable):
    """An older server's rule: a standard key reaches only pinned models."""


class StartFailed(Interrupted, ModelUnavailable):
    """The server says to try again, but says so too of a model that will never load."""


def job_failure(description: str) -> KvspliceError:
    """The error for a job that the server accepted and then reported as failed."""
    if description.lower().startswith("could not deploy"):
        return ModelUnavailable(one_line(description.partition(_TRACEBACK)[0]))
    crashed = _TRACEBACK in description
    detail = _exception_line(description) if crashed else one_line(description)
    lowered = detail.lower()
    if any(word in lowered for word in _NOT_FOR_THIS_KEY):
        return NotPinned(detail)
    if "exceeded the execution timeout" in lowered:
        return JobTooLarge(f"the server stopped it at its time limit ({detail}). Ask for a longer limit.")
    if any(words in lowered for words in _OUT_OF_MEMORY):
        return JobTooLarge("the server ran out of memory. Use a smaller model, or ask for more room beside it.")
    if "error starting model" in lowered:
        return StartFailed("The model did not start.")
    if lowered.startswith(_LOST_SANDBOX) if crashed else any(words in lowered for words in _TRANSIENT):
        return Interrupted(f"the server lost the job ({detail})")
    if "no attention weights" in lowered:
        return KvspliceError(
            "Reading attention needs eager attention, and the server does not run this model so. "
            "Use a server with nnsight 0.8.1 or newer, or run without remote."
        )
    if "softcap" in lowered:
        return KvspliceError(NOT_EAGER)
    if "same device" in lowered:
        return KvspliceError(
            f"The server spreads this model over several GPUs, and a tensor reached the wrong one ({detail}). "
            "Use a model that fits one GPU, and report a bug."
        )
    if crashed:
        return KvspliceError(f"The job failed on the server ({detail}). If it runs without --remote, report a bug.")
    return KvspliceError(f"The server did not run the job ({detail}). Ask its operator, or run without --remote.")


def http_failure(status: int, detail: str) -> KvspliceError:
    """The error for a request that the server answered with an HTTP error."""
    detail = one_line(detail)
    if status >= 500 or status in (408, 429):
        return Interrupted(f"HTTP {status}: {detail}")
    if any(word in detail.lower() for word in _NOT_FOR_THIS_KEY):
        return NotPinned(detail)
    # The server's own words are left out here, since they can quote the key.
    if status == 401:
        return KvspliceError(f"The server needs an API key. {KEY_REMEDY}")
    if status == 403 or "api key" in detail.lower():
        return KvspliceError(f"The server does not accept this API key. {KEY_REMEDY}")
    if status == 404 or status < 400:
        return KvspliceError(f"This is no NDIF API (HTTP {status}). Check --host or NDIF_HOST.")
    return KvspliceError(f"The server refused the request (HTTP {status}: {detail}).")


def one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_DETAIL else line[:_LONGEST_DETAIL] + "…"


def _exception_line(traceback: str) -> str:
    """The exception that ended a traceback; the quoted source lines above it could say anything."""
    lines = traceback.rpartition(_TRACEBACK)[2].splitlines()[1:]
    return one_line(next((line for line in lines if line and not line[0].isspace()), "no reason given"))
