"""How large a job on NDIF may be. It needs no server and no torch, so dry runs can use it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvsplice.interventions.limits import Limits, weight_bytes
from kvsplice.interventions.models.architecture import Architecture

# By default a deployment may use this much beside its weights.
_HEADROOM_SHARE, _HEADROOM_BYTES = 0.15, 500 * 2**20
RETURNED_BYTES = 256 * 2**20
_JOB_TOKENS, _FEWEST_JOB_TOKENS = 6000, 1000
# Well below a GPU's rate, because the sandbox copies the cache and the logits of every pass.
_TOKENS_PER_SECOND = 20


@dataclass(frozen=True)
class RemoteLimits(Limits):
    """Limits that stop shrinking where smaller would only be slower.

    Every job and every pass has a fixed cost on a server, so without floors a few time-outs would
    bring on more of them. A job that fails at the floors is still split, down to one measurement.
    """

    least_memory: int = 0

    def halved(self) -> RemoteLimits:
        return replace(
            self,
            memory=max(self.least_memory, self.memory // 2),
            pass_tokens=max(256, self.pass_tokens // 2),
            decode_rows=max(24, self.decode_rows // 2),
            job_tokens=max(_FEWEST_JOB_TOKENS, self.job_tokens // 2),
        )


def remote_limits(architecture: Architecture, dtype: str, timeout: float | None = None) -> Limits:
    """`timeout` is the seconds that the server allows a job, if it says. Its default limit is not published."""
    # Half, because the sandbox writes a second copy of each pass's output back to the device.
    memory = int(_HEADROOM_SHARE * weight_bytes(architecture, dtype) + _HEADROOM_BYTES) // 2
    tokens = min(_JOB_TOKENS, int(timeout * _TOKENS_PER_SECOND)) if timeout else _JOB_TOKENS
    return RemoteLimits(
        dtype,
        memory,
        pass_tokens=1024,
        causal_factor=1,
        job_tokens=max(_FEWEST_JOB_TOKENS, tokens),
        least_memory=memory // 2,
        returned=RETURNED_BYTES,
        timed=True,
    )
