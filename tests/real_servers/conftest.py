import os

import pytest

READY = os.environ.get("KVSPLICE_ISOLATED") == "1" and "KVSPLICE_SERVERS" in os.environ
collect_ignore_glob = [] if READY else ["*"]


def pytest_runtest_setup():
    # pytest collects a file that is named on the command line in spite of the glob.
    if not READY:
        pytest.skip("runs only under tests/real_servers/run.sh")
