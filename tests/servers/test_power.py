"""The default check, on mock servers whose faults and conditions it knows nothing of.

`python -m tests.servers.test_power` measures it on more of them than the tests do.
"""

import tempfile
from collections import Counter
from pathlib import Path

import pytest

from kvsplice.client.server import Server
from kvsplice.servers.design import CheckDesign
from kvsplice.servers.task import Check
from tests.servers.random_faults import faulty, sound


def verdict_on(mock):
    with mock as running, Server(running.url) as server, tempfile.TemporaryDirectory() as folder:
        check = Check(server, Path(folder), CheckDesign())
        promised, verdict = check.cost().requests, check.run(shown=False).verdict
        assert running.requests <= promised
    return verdict


@pytest.mark.slow
def test_most_random_faults_are_found_and_no_sound_server_is_stale():
    # Requests do not overlap here, so the bound leaves room for a fault that needs them to.
    assert Counter(verdict_on(faulty(seed)) for seed in range(6))["STALE"] >= 4
    assert [verdict_on(sound(seed)) for seed in range(3)] == ["NONE-FOUND"] * 3


if __name__ == "__main__":
    for kind, seeds in ((faulty, 100), (sound, 200)):
        verdicts = Counter()
        for seed in range(seeds):
            verdicts[str(verdict := verdict_on(kind(seed)))] += 1
            print(kind.__name__, seed, verdict, flush=True)
        print(kind.__name__, dict(verdicts))
