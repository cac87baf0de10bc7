"""The request loop: one unit of work at a time, begun again whole after an outage."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import sleep
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.progress import step
from kvsplice.servers.errors import Outage

Unit = TypeVar("Unit")
Result = TypeVar("Result")

ATTEMPTS = 8
_BACKOFF = wait_exponential(max=60)
_LONGEST_WAIT_SECONDS = 300


def completed(units: Sequence[Unit], perform: Callable[[Unit], Result], label: str) -> Iterator[Result]:
    """Each unit's result, with progress. The next unit starts only once the caller has stored the last.

    `perform` sends all of a unit's requests. After an outage nobody knows what the cache holds, so it is called
    again from its start, and should draw anew whatever it draws.
    """
    if not units:
        return
    with step(label, len(units)) as progress:
        for unit in units:
            yield with_retries(partial(perform, unit), progress.status)
            progress.advance(1)


def with_retries(work: Callable[[], Result], tell: Callable[[str], None]) -> Result:
    """`work`, tried again after each outage with a growing wait, of which `tell` is told."""

    def pause(seconds: float) -> None:
        tell(f"retrying in {seconds:.0f} s, since the server is busy or down")
        sleep(seconds)

    retrying = Retrying(
        retry=retry_if_exception_type(Outage), stop=stop_after_attempt(ATTEMPTS), wait=_wait, sleep=pause, reraise=True
    )
    try:
        return retrying(work)
    except Outage as outage:
        raise KvspliceError(f"Gave up after {ATTEMPTS} attempts. {outage}") from None


def _wait(state: RetryCallState) -> float:
    outage = state.outcome.exception() if state.outcome else None
    asked = outage.retry_after if isinstance(outage, Outage) else 0
    return max(_BACKOFF(state), min(asked, _LONGEST_WAIT_SECONDS))
