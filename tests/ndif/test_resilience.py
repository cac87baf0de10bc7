"""A run that the server and the network disturb ends with the same measurements as a calm one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ndif.commands import CHECKOUT, assert_same, rows
from tests.ndif.proxy import Proxy

COMMAND = "bed vr --items 4"
# Seconds. A limit that ends before the sandbox has taken the job can hang the server's worker.
SHORT_LIMIT = {"trusted": 0.001, "sandboxed": 0.25}


@pytest.fixture(scope="module")
def calm(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("calm") / "run"
    CHECKOUT.run(COMMAND, tiny("plain"), out)
    return rows(out)


@pytest.mark.parametrize("mode", ["trusted", "sandboxed"])
def test_a_run_survives_a_dropped_websocket_a_time_out_and_a_restart(server, deployed, tiny, calm, tmp_path, mode):
    model, out = deployed(tiny("plain")), tmp_path / "run"
    # The splice checks go first and undisturbed, so that the failures hit jobs that measure.
    with Proxy(server.url, sandboxed=False) as proxy:
        CHECKOUT.run("bed vr --items 2", model, out, proxy.url)

    lifted, restarts = [], []
    with ThreadPoolExecutor(1) as background, Proxy(server.url, mode == "sandboxed") as proxy:

        def disturb(job):
            if job == 3:
                server.deploy(model, timeout_seconds=SHORT_LIMIT[mode])
            # The limit stays until it has been hit: a job that it kills may count as a lost worker instead.
            elif proxy.timeouts and not lifted:
                lifted.append(server.deploy(model))
            elif lifted and not restarts:
                server.stop()
                restarts.append(background.submit(server.start))

        proxy.drop_websocket_at_job = 2  # The first job only asks for the dtype.
        proxy.on_job = disturb
        CHECKOUT.run(COMMAND, model, out, proxy.url)

    assert [restart.result() for restart in restarts] == [None]
    assert proxy.timeouts == 1
    assert_same(rows(out), calm)
