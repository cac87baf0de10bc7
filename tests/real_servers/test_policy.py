"""The audit's `llama.cpp:N` policy and the engine, against the server that they simulate. `-s` prints the gaps."""

import httpx
import pytest
from kvsplice.interventions.queries import Score

from kvsplice.audit.preparation import Earlier, PreparedCase
from kvsplice.client.server import Server
from kvsplice.conversation.messages import Prompt
from kvsplice.conversation.transcript import Transcript
from kvsplice.policies.names import RECOMPUTE
from kvsplice.policies.serving import serve
from tests.audit.conversations import audit, chat, read
from tests.audit.test_formats import SETTINGS
from tests.engine.bench import TOLERANCE, VISIBLE, Bench, gap
from tests.real_servers.cases import CASES
from tests.real_servers.server import EXACT, llama_server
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


def test_the_policy_predicts_every_request_of_a_sliding_window(smol, tmp_path):
    """The replies are the server's own, so its cache holds what the log says."""
    places = ("France", "Spain", "Italy", "Japan", "Egypt", "Peru", "Kenya", "Norway")
    kept, log, warm = [], [], []
    with llama_server(tmp_path / "server.log", *EXACT, "--cache-reuse", 8) as url, Server(url) as server:
        for place in places:
            messages = chat(*kept, f"What is the capital of {place}? Answer in one short sentence.")
            log.append({"messages": messages})
            warm.append(server.ask(messages, max_tokens=200))
            kept = [*(message["content"] for message in messages), warm[-1].text][-4:]
    assert not any(reply.cut for reply in warm)

    earlier, forgetful_gaps, policy = None, [], "llama.cpp:8"
    for case, reply in zip(read(tmp_path, log).cases, warm[1:], strict=True):
        prepared, top = PreparedCase(smol.chat, case, SETTINGS), reply.top_log_probs[0]
        earlier = Earlier(prepared.transcript, prepared.served([policy], earlier))
        states = (earlier.served[policy].state, prepared.served([policy])[policy].state)
        answers = smol.engine().run([Score(state, tuple((entry.token_id,) for entry in top)) for state in states])
        predicted, forgetful = (gap(answer, [entry.log_prob for entry in top]) for answer in answers)
        print(f"\n{case.id}: {reply.cached_tokens} reused; gap {predicted:.5f}, and {forgetful:.5f} from a fresh cache")
        assert (earlier.served[policy].reused, predicted < 1e-3) == (reply.cached_tokens, True)
        forgetful_gaps.append(forgetful)
    assert max(forgetful_gaps) > VISIBLE

    rows = audit(SMOL, tmp_path, log, "--policy", policy, "--max-tokens", 200)[1]
    assert [row["text"] for (_, own), row in rows.items() if own == policy] == [reply.text for reply in warm[1:]]
