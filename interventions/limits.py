"""How large jobs and batches may be, and how much memory one needs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvsplice.interventions.job import Decode, Job, Prefill, TakeSnapshots
from kvsplice.interventions.models.architecture import Architecture

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
GIB = 2**30
# Tokens times parameters that one thread of a CPU computes in a minute or two.
_THREAD_WORK = 4.5e12
_FEWEST_JOB_TOKENS, _FEWEST_FILLED_ROWS, _TOKENS_A_ROW = 1000, 16, 200


@dataclass(frozen=True)
class Limits:
    """How large a job may be.

    `memory` is the bytes that it may use beside the weights, and `returned` the most that it may send back.
    A packed pass has at most `pass_tokens`, and a causal one `causal_factor` times as many.
    A job ends at about `job_tokens`. Unless it is `timed`, it may go on until it decodes `filled_rows` together.
    A hybrid's state gets a snapshot where that saves replaying `snapshot_worth` tokens.
    With `keeps_tokens`, K/V can stay in the bank between jobs. `packed_bytes` are taken by copies of the weights.
    """

    dtype: str
    memory: int
    pass_tokens: int = 384
    causal_factor: int = 16
    decode_rows: int = 192
    job_tokens: int = 10_000
    filled_rows: int = 192
    returned: int | None = None
    timed: bool = False
    snapshot_worth: int = 32
    keeps_tokens: bool = False
    packed_bytes: int = 0

    def halved(self) -> Limits:
        return replace(
            self,
            memory=self.memory // 2,
            pass_tokens=max(16, self.pass_tokens // 2),
            causal_factor=max(1, self.causal_factor // 2),
            decode_rows=max(1, self.decode_rows // 2),
            job_tokens=max(1, self.job_tokens // 2),
        )

    def causal_tokens(self, model: Architecture) -> int:
        """The most tokens in a pass that starts one conversation. It needs no mask, so it may be a long one."""
        if model.attention == "eager" or model.mixers or model.masking["window"] or model.masking["chunk"]:
            return self.pass_tokens
        that_fit = self.memory // 4 // _activation_bytes(model, self.dtype)
        return max(self.pass_tokens, min(that_fit, self.causal_factor * self.pass_tokens))

    def kept_slots(self, model: Architecture) -> int:
        """The most tokens that stay in the bank between jobs, which is half of the memory."""
        return self.memory // 2 // slot_bytes(model, self.dtype)

    def rows_that_fit(self, model: Architecture, length: int) -> int:
        """How many rows of `length` tokens to decode together, leaving a quarter for the bank."""
        row = _decoded_row_bytes(model, self.dtype, length) + model.recurrent_bytes.state
        return max(1, min(self.decode_rows, int(0.75 * self.memory) // row))


def sized_for(dtype: str, free_bytes: int, *, accelerator: bool) -> Limits:
    """Limits for a device with `free_bytes` left after the weights."""
    # A CPU is already saturated by short passes, whose attention is cheaper.
    return Limits(dtype, memory=max(0, int(0.75 * free_bytes)), pass_tokens=1024 if accelerator else 384)


def brief_on_a_cpu(limits: Limits, parameters: int, threads: int) -> Limits:
    """With jobs so short that a kill loses about a minute. No clock is read, so a rerun packs its rows alike."""
    tokens = max(_FEWEST_JOB_TOKENS, int(_THREAD_WORK * threads / parameters))
    rows = max(_FEWEST_FILLED_ROWS, tokens // _TOKENS_A_ROW)
    return replace(limits, job_tokens=min(limits.job_tokens, tokens), filled_rows=min(limits.filled_rows, rows))


def weight_bytes(model: Architecture, dtype: str) -> int:
    return model.parameters * DTYPE_BYTES[dtype]


def job_bytes(model: Architecture, dtype: str, job: Job) -> int:
    """An upper estimate of a job's peak memory beside the weights."""
    largest_step = kept_distributions = 0
    for step in job["steps"]:
        if step["op"] == "prefill":
            largest_step = max(largest_step, _prefill_bytes(model, dtype, step))
            kept_distributions += sum(readout["keeps_distribution"] for readout in step["readouts"])
        elif step["op"] == "take_snapshots":
            largest_step = max(largest_step, _snapshot_bytes(model, dtype, step))
        elif step["op"] == "decode":
            largest_step = max(largest_step, _decode_bytes(model, dtype, step))
    banks = job["slots"] * slot_bytes(model, dtype) + (job["snapshots"] + 1) * model.recurrent_bytes.state
    distributions = kept_distributions * model.vocabulary * DTYPE_BYTES["float32"]
    return banks + largest_step + distributions + returned_bytes(model, dtype, job)


def returned_bytes(model: Architecture, dtype: str, job: Job) -> int:
    """The size of the tensors in a job's output."""
    total = 0
    for step in job["steps"]:
        if step["op"] == "read_cache":
            shapes = (shape for layer in step["layers"] for shape in model.shapes_read(layer))
            total += len(step["reads"]) * sum(heads * width for heads, width in shapes) * DTYPE_BYTES[dtype]
        elif step["op"] == "read_distribution":
            total += model.vocabulary * DTYPE_BYTES["float32"]
        elif step["op"] == "read_snapshot":
            total += model.recurrent_bytes.state
        elif step["op"] == "prefill":
            regions = sum(len(attended["regions"]) for attended in step["attended"])
            total += regions * model.layers * model.heads * DTYPE_BYTES["float32"]
    return total


def slot_bytes(model: Architecture, dtype: str) -> int:
    """What the bank keeps of one token: its K/V, and its input to each recurrent layer."""
    return _token_kv_bytes(model, dtype) + len(model.mixers) * model.hidden_size * DTYPE_BYTES[dtype]


def _prefill_bytes(model: Architecture, dtype: str, step: Prefill) -> int:
    new = len(step["ids"])
    columns = len(step["reads"]) + new
    total = _pass_bytes(model, dtype, new, columns, len(step["readouts"]))
    if step["is_causal"] and not (step["reads"] or model.masking["window"] or model.masking["chunk"]):
        total -= new * columns * _mask_bytes(dtype)
    weights_of_one_layer = model.heads * new * columns * DTYPE_BYTES["float32"]
    if step["readers"]:
        # Each head then has a mask of its own, in several forms.
        total += 4 * weights_of_one_layer
    if step["attended"]:
        total += (model.layers + 3) * weights_of_one_layer
    scans = (_scan_bytes(model, len(batch), len(batch[-1]["tokens"])) for batch in step["paths"])
    return total + max(scans, default=0)


def _snapshot_bytes(model: Architecture, dtype: str, step: TakeSnapshots) -> int:
    rows = len(step["starts"])
    return rows * _decoded_row_bytes(model, dtype, 1) + _scan_bytes(model, rows, len(step["reads"]) // rows)


def _decode_bytes(model: Architecture, dtype: str, step: Decode) -> int:
    rows = step["rows"]
    length = max(row["prefix_length"] for row in rows) + max(row["max_steps"] for row in rows)
    total = len(rows) * _decoded_row_bytes(model, dtype, length)
    if drafted := min(len(step["spare"]), step["pass_tokens"]):
        # A pass that verifies drafts holds no more of the cache than decoding all the rows does.
        verifying = _pass_bytes(model, dtype, drafted, length, drafted) - length * _token_kv_bytes(model, dtype)
        total += verifying + _scan_bytes(model, 1, drafted)
    return total


def _token_kv_bytes(model: Architecture, dtype: str) -> int:
    return sum(layer.heads * (layer.key_width + layer.value_width) for layer in model.cache) * DTYPE_BYTES[dtype]


def _decoded_row_bytes(model: Architecture, dtype: str, length: int) -> int:
    # A step holds several copies of one recurrent layer's state.
    state, layers = model.recurrent_bytes.state, len(model.mixers) or 1
    return _pass_bytes(model, dtype, 1, length, 1) + state + 5 * state // layers


def _scan_bytes(model: Architecture, rows: int, length: int) -> int:
    return rows * (model.recurrent_bytes.least_work + length * model.recurrent_bytes.work_a_token)


def _pass_bytes(model: Architecture, dtype: str, new: int, columns: int, readouts: int) -> int:
    size = DTYPE_BYTES[dtype]
    # One layer at a time is copied as it grows, and repeated for grouped query heads.
    one_layer = 2 * (model.kv_heads + model.heads) * model.head_dim * size
    cache = columns * (_token_kv_bytes(model, dtype) + one_layer)
    activations = new * _activation_bytes(model, dtype)
    masks = new * columns * _mask_bytes(dtype)
    if model.attention == "eager":
        masks += new * columns * 12 * model.heads
    return cache + activations + masks + readouts * model.vocabulary * size * 2


def _activation_bytes(model: Architecture, dtype: str) -> int:
    """What one token needs while it goes through a layer."""
    size = DTYPE_BYTES[dtype]
    return 3 * model.mlp_size * size + 4 * model.hidden_size * (size + 4)


def _mask_bytes(dtype: str) -> int:
    """Of one entry, in all its forms. A CPU also keeps a copy of the mask, and its blocks in float32."""
    return 10 + 3 * DTYPE_BYTES[dtype]
