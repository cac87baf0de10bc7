"""The remote backend on the real server, below the commands."""

import json
import shutil

import pytest
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.backends.ndif.backend import RemoteBackend
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.engine import Engine, Listener
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.queries import CacheDistance, Divergence, Generate, Score
from kvsplice.interventions.states import Span, State, with_stale_reply

from tests.ndif.proxy import Proxy
from tests.tiny import WINDOW


def test_every_kind_of_step_and_an_error_in_shipped_code(server, deployed, tiny, capfd):
    # Gemma 2 is the hard case: it mixes sliding and full attention, and soft-caps it.
    checkpoint = open_checkpoint(str(deployed(tiny("gemma2"))))
    question, edited, reply = (tuple(range(start, start + WINDOW)) for start in (10, 40, 70))
    plain = State(question + reply)
    stale = with_stale_reply(edited, question, reply).then((7, 8))
    moved = State(plain.ids, (Span(0, len(plain.ids), plain, 0),), first_position=5).then((7,))
    queries = [
        Score(stale, ((11,), (12, 13))),
        Score(moved, ((11,),)),
        CacheDistance(stale, State(edited + reply), stale.spans[0].indices),
        Divergence(stale, plain.then((7, 8))),
        Generate(stale, 6, ()),
    ]
    local = Engine(checkpoint.architecture, LocalBackend.load(checkpoint, "float32", "cpu")).run(queries)

    for sandboxed in (False, True):
        with Proxy(server.url, sandboxed) as proxy:
            backend = RemoteBackend.connect(checkpoint, proxy.url)
            statuses = []
            remote = Engine(checkpoint.architecture, backend).run(queries, Listener(statuses.append))
            assert remote[:-1] == [pytest.approx(answer, abs=1e-4) for answer in local[:-1]]
            assert remote[-1].ids == local[-1].ids
            assert statuses == ["queued", "running"]

            # The context's pass, then a pass a token; or in the sandbox, one draft and one check.
            writing = Plan(checkpoint.architecture, [Generate(plain, 6, ()), Generate(State(reply), 6, ())])
            assert backend.execute(writing.job(backend.limits))["traces"] == (3 if sandboxed else 7)

            broken = Plan(checkpoint.architecture, queries).job(backend.limits) | {"scores": 0}
            with pytest.raises(KvspliceError, match=r"failed on the server \(IndexError: [^\n]*$"):
                backend.execute(broken)
            assert backend.jobs == proxy.jobs == 4

    assert backend.limits.dtype == "float32"
    assert backend.describe()["versions"]["nnsight"] == "0.8.0"
    assert capfd.readouterr().out == ""


def test_a_model_that_also_reads_images_is_deployed_on_demand(server, tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral3"), tmp_path / "sighted")
    # The server needs some processor, and Mistral's own needs torchvision.
    processor = {"processor_class": "LlavaProcessor", "image_processor_type": "CLIPImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    checkpoint = open_checkpoint(str(folder))
    question, edited, reply = (tuple(range(start, start + 8)) for start in (10, 40, 70))
    query = Score(with_stale_reply(edited, question, reply).then((7, 8)), ((11,), (12,)))
    local = Engine(checkpoint.architecture, LocalBackend.load(checkpoint, "float32", "cpu")).run([query])
    try:
        with Proxy(server.url, sandboxed=True) as proxy:
            remote = Engine(checkpoint.architecture, RemoteBackend.connect(checkpoint, proxy.url)).run([query])
    finally:
        server.evict(folder, "image-text-to-text")
    assert remote[0] == pytest.approx(local[0], abs=1e-4)
