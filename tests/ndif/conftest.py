import os

import pytest

from tests.ndif.server import Server

# Outside isolated.sh, a remote call could reach the public service.
ISOLATED = os.environ.get("KVSPLICE_ISOLATED") == "1"
collect_ignore_glob = [] if ISOLATED else ["*"]


def pytest_runtest_setup():
    # pytest collects a file that is named on the command line in spite of the glob.
    if not ISOLATED:
        pytest.skip("runs only under tests/ndif/isolated.sh")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("ndif"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def deployed(server):
    """`deployed(folder)` makes that the only pinned model, since each one keeps two processes in memory."""

    def deploy(folder):
        if server.deployed != [folder]:
            for other in server.deployed:
                server.evict(other)
            server.deploy(folder)
        return folder

    return deploy
