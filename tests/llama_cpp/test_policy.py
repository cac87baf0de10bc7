"""The audit's `llama.cpp:N` policy and the engine, against the server that they simulate. `-s` prints the gaps."""

import httpx
import pytest
from kvsplice.interventions.queries import Score

from kvsplice.audit.messages import Prompt
from kvsplice.audit.policies import RECOMPUTE, serve
from kvsplice.audit.transcript import Transcript
from kvsplice.servers.client import Server
from tests.audit.conversations import chat
from tests.engine.bench import TOLERANCE, VISIBLE, Bench, gap
from tests.llama_cpp.cases import CASES
from tests.llama_cpp.server import EXACT, llama_server
from tests.tiny import SMOL


@pytest.fixture(scope="module")
def smol():
    return Bench(SMOL)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    logs = tmp_path_factory.mktemp("servers")
    with (
        llama_server(logs / "8.log", *EXACT, "--cache-reuse", 8) as short,
        llama_server(logs / "256.log", *EXACT, "--cache-reuse", 256) as long,
        Server(short) as first,
        Server(long) as second,
    ):
        yield {8: first, 256: second}


@pytest.mark.parametrize("name", CASES)
def test_the_policy_predicts_the_server(smol, servers, name):
    least, cached, visible, moved = CASES[name]
    transcript = Transcript(smol.chat, Prompt(chat(*cached)), Prompt(chat(*visible)), len(visible) - 1)
    # As token ids, since the chat endpoint would leave a final reply open.
    history = {"prompt": transcript.cached, "n_predict": 1, "cache_prompt": False}
    httpx.post(f"{servers[least].url.removesuffix('/v1')}/completion", json=history, timeout=300).raise_for_status()
    warm = servers[least].ask(chat(*visible), max_tokens=1)

    served, top = serve(f"llama.cpp:{least}", transcript), warm.top_log_probs[0]
    tokens, observed = tuple((entry.token_id,) for entry in top), [entry.log_prob for entry in top]
    queries = [Score(state, tokens) for state in (served.state, serve(RECOMPUTE, transcript).state)]
    predicted, fresh = (gap(answer, observed) for answer in smol.engine().run(queries))
    print(f"\n{name}: {warm.cached_tokens} reused; gap {predicted:.5f}, and {fresh:.5f} from recompute")
    assert (len(top), warm.prompt_tokens) == (20, len(transcript.visible))
    assert (served.reused, len(served.stale)) == (warm.cached_tokens, moved)
    assert predicted < TOLERANCE
    assert fresh > VISIBLE or not moved
