import random
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from types import SimpleNamespace

import pytest

from kvsplice.client import connection, filler
from kvsplice.client.connection import KEY_VARIABLE
from kvsplice.servers import design, exchange, fitting, words
from tests.servers.mock import MockServer


@pytest.fixture
def serve():
    """`serve(answer)` starts a mock server, which is stopped after the test."""
    started = []

    def start(answer, **options):
        started.append(MockServer(answer, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The backoff's pauses, which are noted and not taken."""
    noted = []
    monkeypatch.setattr(connection, "sleep", noted.append)
    return noted


@pytest.fixture(autouse=True)
def repeatable(monkeypatch, tmp_path):
    """Seeded draws, no key of the developer's, and a scratch folder for whatever has no --out."""
    draws = random.Random(0)
    monkeypatch.setattr(words, "_RANDOM", draws)
    monkeypatch.setattr(design.secrets, "randbits", draws.getrandbits)
    monkeypatch.setattr(filler, "_RANDOM", draws)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_real_time():
    """Asked for by a test whose requests must overlap."""


@pytest.fixture(autouse=True)
def one_at_a_time(request, monkeypatch):
    """Otherwise the order in which overlapping requests arrive would make a seeded check vary."""
    if "in_real_time" not in request.fixturenames:
        monkeypatch.setattr(exchange, "ThreadPoolExecutor", partial(ThreadPoolExecutor, 1))
        monkeypatch.setattr(exchange, "wait", lambda futures, timeout: wait(futures))
        monkeypatch.setattr(fitting, "time", SimpleNamespace(monotonic=lambda: 0.0))
