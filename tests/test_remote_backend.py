"""The remote backend against a scripted stand-in. tests/ndif has the real server."""

import json
import logging
import traceback
from dataclasses import replace

import pytest
import tenacity
from kvsplice.interventions.backends.ndif import backend as remote
from kvsplice.interventions.backends.ndif import preflight as remote_preflight
from kvsplice.interventions.backends.ndif import service as remote_service
from kvsplice.interventions.backends.ndif.backend import RemoteBackend
from kvsplice.interventions.engine import Listener
from kvsplice.interventions.errors import JobTooLarge, KvspliceError
from kvsplice.interventions.models.checkpoint import open_checkpoint
from nnsight import CONFIG

from tests.ndif.standin import DROP, SILENCE, StandIn, deployment

KEY = "0f0e0d0c-secret-key"
OURS, THEIRS = "a" * 40, "b" * 40
NOT_PINNED = (403, "This model is not pinned, and your key cannot hotswap.")
SANDBOX = "ndif.services.ray.sandbox.model.SandboxModelActor"
TENSOR_PARALLEL = "ndif.services.ray.tp.model.SandboxedTPModelActor"
FACTS = {"facts": {"dtype": "bfloat16", "heads": 2}}
DONE = {"output": {"scores": [0.5]}}
LOST_WORKER = "Error submitting request to model deployment. Please try again later. Sorry for the inconvenience."


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return open_checkpoint(str(tiny("plain")))


@pytest.fixture
def hub_checkpoint(checkpoint, monkeypatch):
    model = remote.weightless_model(checkpoint)
    monkeypatch.setattr(remote, "weightless_model", lambda *_: model)
    commits = {None: OURS, "early": THEIRS}
    monkeypatch.setattr(remote_preflight, "cached_file", lambda name, file, revision: f"{commits[revision]}/{file}")
    return replace(checkpoint, name="org/tiny-instruct", revision=OURS)


@pytest.fixture
def server(checkpoint, monkeypatch):
    monkeypatch.setenv("NDIF_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote_service, "BACKOFF", tenacity.wait_none())
    standin = StandIn()
    standin.host(deployment(checkpoint.name))
    yield standin
    standin.close()


def refusal(checkpoint, host):
    with pytest.raises(KvspliceError) as caught:
        RemoteBackend.connect(checkpoint, host)
    assert "\n" not in str(caught.value)
    assert KEY not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_connecting_reads_the_real_dtype_and_prints_nothing(server, checkpoint, monkeypatch, capfd):
    monkeypatch.setattr(CONFIG.APP, "DEBUG", True)
    server.host(deployment(checkpoint.name, dtype="float32"))
    backend = RemoteBackend.connect(checkpoint, server.url.replace("//", "//user:password@") + "/")
    assert backend.limits.dtype == "bfloat16"
    assert backend.describe() == {
        "backend": "ndif",
        "device": server.url,
        "versions": {"torch": "2.13.0", "transformers": "5.22.2", "nnsight": "0.8.0", "python": "3.12.9"},
        "server_revision": None,
    }
    assert server.requests[0]["key"] == KEY
    assert server.requests[0]["env"] == {"attn_implementation": "sdpa"}
    assert capfd.readouterr().out == ""


def test_host_and_key_fall_back_to_the_environment_and_then_to_nnsight(server, checkpoint, monkeypatch):
    monkeypatch.setenv("NDIF_HOST", server.url)
    monkeypatch.setattr(CONFIG.API, "APIKEY", "configured")
    RemoteBackend.connect(checkpoint, None)
    monkeypatch.setattr(CONFIG.API, "HOST", server.url)
    monkeypatch.delenv("NDIF_HOST")
    monkeypatch.delenv("NDIF_API_KEY")
    RemoteBackend.connect(checkpoint, None)
    assert [request["key"] for request in server.requests] == [KEY, "configured"]


def test_a_server_that_is_down(server, checkpoint):
    server.close()
    assert f"server at {server.url} is not answering" in refusal(checkpoint, server.url)


@pytest.mark.parametrize("host", ["localhost:8001", "http://", "http://127.0.0.1:port", KEY])
def test_a_host_that_is_no_url(checkpoint, host):
    assert "not a URL" in refusal(checkpoint, host)


@pytest.mark.parametrize(
    ("path", "page", "expected"),
    [
        ("/env", (503, "Service temporarily unavailable"), "temporarily unavailable"),
        ("/env", (404, "Not Found"), "no NDIF API"),
        ("/env", ["something", "else"], "does not answer like an NDIF API"),
        ("/env", {"packages": {"nnsight": "0.5.9", "transformers": "5.22.2"}}, "has nnsight 0.5.9"),
        ("/env", {"packages": {"nnsight": "0.8.0", "transformers": "4.57.0"}}, "has transformers 4.57.0"),
        ("/status", (400, f"Invalid API key format: '{KEY}'."), "does not accept this API key"),
    ],
)
def test_preflight_failures_come_before_any_job(server, checkpoint, path, page, expected):
    server.pages[path] = page
    assert expected in refusal(checkpoint, server.url)
    assert not server.requests


def test_a_model_that_is_not_pinned_is_left_to_the_first_job(server, checkpoint):
    server.host(running := deployment(checkpoint.name, pinned=False))
    RemoteBackend.connect(checkpoint, server.url)
    assert server.requests[0]["model_key"] == running["model_key"]


def test_a_key_for_pinned_models_is_told_those_that_beds_run_on(server, checkpoint):
    server.script = [NOT_PINNED]
    server.host(
        deployment(checkpoint.name, pinned=False),
        deployment("org/Llama-70B-Instruct", gpus=4, actor_class=SANDBOX),
        deployment("org/gemma-3-27b-it", task="image-text-to-text"),
        deployment("org/Llama-70B"),
        deployment("org/Qwen3-8B-Base"),
        deployment("org/Qwen3-4B-Thinking"),
        deployment("org/DeepSeek-R1-Distill-Qwen3"),
        deployment("org/Split-Instruct", gpus=2, actor_class=TENSOR_PARALLEL),
        deployment("org/Unpinned-Instruct", pinned=False),
        deployment("org/Recurrent-Instruct", model_type="mamba"),
        deployment("org/Novel-Instruct", model_type="not_yet_released"),
        {"deployment_level": "COLD", "repo_id": "org/Cold-Instruct"},
    )
    assert refusal(checkpoint, server.url).endswith("chat models: org/Llama-70B-Instruct, org/gemma-3-27b-it.")
    assert len(server.requests) == 1


def test_a_tensor_parallel_replica_is_refused_before_any_job(server, checkpoint):
    whole = deployment(checkpoint.name, gpus=2, actor_class=SANDBOX)
    server.host(whole, deployment(checkpoint.name, gpus=2, actor_class=TENSOR_PARALLEL))
    assert "runs tensor-parallel" in refusal(checkpoint, server.url)
    assert not server.requests
    server.host(whole)
    RemoteBackend.connect(checkpoint, server.url)


def test_heads_that_the_status_page_did_not_show_to_be_split(server, checkpoint):
    server.script = [{"facts": {"dtype": "bfloat16", "heads": 1}}]
    assert "has 1 K/V heads of 2" in refusal(checkpoint, server.url)


def test_an_adapter_is_refused_before_any_job(server, checkpoint):
    assert "LoRA adapter" in refusal(replace(checkpoint, adapter=checkpoint.weights), server.url)
    assert not server.requests


def test_a_model_that_also_reads_images_is_found(server, tiny):
    sighted = open_checkpoint(str(tiny("gemma3_own")))
    server.host(running := deployment(sighted.name, task="image-text-to-text"))
    RemoteBackend.connect(sighted, server.url)
    assert server.requests[0]["model_key"] == running["model_key"]


def test_jobs_fit_the_shortest_time_limit_of_any_replica(server, checkpoint):
    server.host(*(deployment(checkpoint.name, execution_timeout_seconds=limit) for limit in (None, 3600, 100)))
    assert RemoteBackend.connect(checkpoint, server.url).limits.job_tokens == 2000


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        ("Could not deploy this model. No such repo.", 1),
        ("Could not deploy this model. No room.\nTraceback (most recent call last):\n  File 'x'", 1),
        ("Error starting model. Please try again later.", 3),
    ],
)
def test_a_failed_deployment_lists_the_chat_models(server, checkpoint, error, attempts):
    server.host(deployment("org/Other-Instruct"))
    server.script = [error]
    assert refusal(checkpoint, server.url).endswith("chat models: org/Other-Instruct.")
    assert len(server.requests) == attempts


@pytest.mark.parametrize("revision", [THEIRS, "early"])
def test_another_revision_is_never_used(server, hub_checkpoint, revision):
    server.host(deployment(hub_checkpoint.name, revision=revision))
    assert RemoteBackend.connect(hub_checkpoint, server.url).describe()["server_revision"] == OURS
    assert json.loads(server.requests[0]["model_key"].partition(":")[2])["revision"] == OURS
    server.script = [NOT_PINNED]
    assert f"Pass --revision {revision}." in refusal(hub_checkpoint, server.url)


def test_the_servers_own_spelling_of_a_model_is_used(server, hub_checkpoint):
    hosted = deployment("Org/Tiny-Instruct")
    server.host(deployment("Org/Tiny-Instruct", revision=THEIRS), hosted)
    RemoteBackend.connect(hub_checkpoint, server.url)
    assert server.requests[0]["model_key"] == hosted["model_key"]


def test_soft_capping_needs_proof_of_eager_attention(server, tiny):
    capped = open_checkpoint(str(tiny("gemma2")))
    server.script = [{"facts": {"dtype": "float32", "heads": 2, "eager": eager}} for eager in (False, True)]
    assert "needs eager attention" in refusal(capped, server.url)
    RemoteBackend.connect(capped, server.url)
    assert server.requests[-1]["env"] == {"attn_implementation": "eager"}


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ((401, "Missing or invalid API key."), "needs an API key"),
        ((400, f"Invalid API key format: '{KEY}'. API keys must be UUIDs."), "does not accept this API key"),
        ((403, "Invalid API key."), "does not accept this API key"),
        ((400, "Client nnsight version 0.8.1 is below the minimum supported 0.8.5."), "below the minimum"),
        ((422, f"bad field {KEY}"), "bad field [key]"),
        (f"Traceback (most recent call last):\n  File 'x'\nKeyError: '{KEY}'", "KeyError: '[key]'"),
    ],
)
def test_refusals_are_not_retried_and_hide_the_key(server, checkpoint, caplog, capfd, outcome, expected):
    caplog.set_level(logging.DEBUG)
    server.script = [outcome]
    assert expected in refusal(checkpoint, server.url)
    assert len(server.requests) == 1
    assert KEY not in caplog.text + "".join(capfd.readouterr())


def test_a_key_that_cannot_be_a_header(server, checkpoint, monkeypatch):
    monkeypatch.setenv("NDIF_API_KEY", f"{KEY}\nsecond line")
    assert "characters that no key has" in refusal(checkpoint, server.url)


def test_interruptions_are_retried(server, checkpoint, monkeypatch):
    server.script = [FACTS, DROP, (503, f"Unavailable to {KEY}"), LOST_WORKER, DONE]
    backend = RemoteBackend.connect(checkpoint, server.url)
    statuses = []
    assert backend.execute({}, Listener(statuses.append)) == DONE["output"]
    assert [status.partition(":")[0] for status in statuses] == [
        *("queued", "retrying", "retrying"),
        *("queued", "running", "retrying"),
        *("queued", "running"),
    ]
    assert KEY not in "".join(statuses)
    assert (backend.jobs, len(server.requests)) == (2, 5)


@pytest.mark.parametrize(("limit", "expected"), [("PING_SECONDS", "went silent"), ("NO_NEWS_SECONDS", "no news")])
def test_a_silent_socket_is_given_up_on(server, checkpoint, monkeypatch, limit, expected):
    monkeypatch.setattr(remote_service, "PING_SECONDS", 0.6)
    monkeypatch.setattr(remote_service, limit, 0.5)
    monkeypatch.setattr(remote_service, "RETRY_SECONDS", -1)
    server.script = [SILENCE]
    assert expected in refusal(checkpoint, server.url)


def test_retries_have_a_deadline(server, checkpoint, monkeypatch):
    monkeypatch.setattr(remote_service, "RETRY_SECONDS", 0)
    server.script = [LOST_WORKER]
    assert "after 2 attempts" in refusal(checkpoint, server.url)


def test_a_time_out_is_left_to_the_engine(server, checkpoint):
    server.script = [FACTS, "Your job exceeded the execution timeout of 3600s."]
    backend = RemoteBackend.connect(checkpoint, server.url)
    with pytest.raises(JobTooLarge):
        backend.execute({})
    assert len(server.requests) == 2
