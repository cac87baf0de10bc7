import random

import pytest

from kvsplice.servers import connection, words
from kvsplice.servers.connection import KEY_VARIABLE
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
    monkeypatch.setattr(words, "_RANDOM", random.Random(0))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)
