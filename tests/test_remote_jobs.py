"""What is shipped to a server, how much of it at once, and what its failures mean."""

import pytest
import zstandard
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.backends.ndif.backend import job_payload, weightless_model
from kvsplice.interventions.backends.ndif.errors import Interrupted, ModelUnavailable, job_failure
from kvsplice.interventions.backends.ndif.limits import remote_limits
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import JobTooLarge, KvspliceError
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.queries import Score
from kvsplice.interventions.states import State


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return open_checkpoint(str(tiny("plain")))


def crash(exception, source="run()"):
    return f'Traceback (most recent call last):\n  File "splice.py", line 1, in f\n    {source}\n{exception}\n'


@pytest.mark.parametrize(
    ("description", "kind"),
    [
        ("Your job exceeded the execution timeout of 3600s.", JobTooLarge),
        (crash("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\nSee the docs."), JobTooLarge),
        (crash("RuntimeError: DefaultCPUAllocator: can't allocate memory"), JobTooLarge),
        ("Replica was evicted while processing your request.", Interrupted),
        ("Your job was cancelled or preempted by the server.", Interrupted),
        ("Critical server error occurred. Please try again later.", Interrupted),
        (crash("BrokenPipeError: [Errno 32] Broken pipe"), Interrupted),
        ("Could not deploy this model. CUDA out of memory.", ModelUnavailable),
        ("Request cancelled by operator.", KvspliceError),
        (crash("IndexError: list index out of range", source="# out of memory"), KvspliceError),
        (crash("ValueError: pass a mask and try again"), KvspliceError),
        (crash("MemoryError") + "\nDuring handling, another:\n\n" + crash("TypeError: no"), KvspliceError),
    ],
)
def test_failures_are_sorted_by_remedy(description, kind):
    failure = job_failure(description)
    assert type(failure) is kind
    assert "\n" not in str(failure)


@pytest.mark.parametrize(
    ("exception", "remedy"),
    [
        ("ValueError: `sdpa` attention does not support `softcap`.", "needs eager attention"),
        ("RuntimeError: Expected all tensors to be on the same device", "fits one GPU"),
    ],
)
def test_a_servers_own_shortcomings_are_named(exception, remedy):
    assert remedy in str(job_failure(crash(exception)))


def test_a_payload_holds_the_source_and_no_weights(checkpoint):
    model = weightless_model(checkpoint)
    assert {parameter.device.type for parameter in model._module.parameters()} == {"meta"}
    assert checkpoint.tokenizer.pad_token is None
    payload = zstandard.decompress(job_payload(model, {}))
    assert b"def overwrite(" in payload
    assert len(payload) < 4 * checkpoint.architecture.parameters


def test_a_short_time_limit_makes_jobs_smaller(checkpoint):
    hour, minutes = (remote_limits(checkpoint.architecture, "float32", seconds) for seconds in (3600, 120))
    assert minutes.job_tokens < hour.job_tokens


class Hurried:
    """Times out its first jobs, whatever their size."""

    def __init__(self, checkpoint, timeouts):
        self.local = LocalBackend.load(checkpoint, "float32", "cpu")
        self.limits = remote_limits(checkpoint.architecture, "float32")
        self.timeouts, self.jobs = timeouts, 0

    def execute(self, job, listener):
        self.jobs += 1
        if self.jobs <= self.timeouts:
            raise JobTooLarge("time")
        return self.local.execute(job)


def test_time_outs_do_not_shrink_later_jobs_without_end(checkpoint):
    queries = [Score(State(tuple(range(start, start + 8))), ((1,),)) for start in range(8)]
    backend = Hurried(checkpoint, timeouts=0)
    engine = Engine(checkpoint.architecture, backend)
    for _ in range(10):
        backend.timeouts = backend.jobs + 1
        engine.run(queries[:2])
    before = backend.jobs
    list(engine.stream((index, [query]) for index, query in enumerate(queries)))
    assert backend.jobs == before + 1


def test_a_server_that_times_out_everything_ends_the_run(checkpoint):
    engine = Engine(checkpoint.architecture, Hurried(checkpoint, timeouts=100))
    with pytest.raises(KvspliceError, match="single measurement"):
        engine.run([Score(State((1, 2, token)), ((1,),)) for token in range(4)])
