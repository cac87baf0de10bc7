"""`--between-command`, against servers whose model is a file that the command changes."""

import random
import zlib
from pathlib import Path

import pytest
from rapidfuzz.distance import Prefix

from tests.cli import invoke
from tests.servers.commands import check, only
from tests.servers.mock import completion, prompt_of

SWITCH, LOAD, NOTHING = "printf x >> version", "printf x > version", "true"


class Versioned:
    """Each version of the model leans another way. With `keeps`, K/V outlive the version that computed them."""

    def __init__(self, *, keeps, slots, counts=True, log_probs=True):
        self.keeps, self.slots, self.counts, self.log_probs, self.cache = keeps, slots, counts, log_probs, []
        Path("version").write_text("")

    def __call__(self, request):
        words, version = prompt_of(request).split(), len(Path("version").read_text()) % 2
        usable = [(Prefix.similarity(words, held), own) for held, own in self.cache if self.keeps or own == version]
        cached, computed_by = max(usable, default=(0, version))
        reads = computed_by if cached > len(words) / 2 else version
        self.cache = [*self.cache, (words, reads)][-self.slots :]
        noise = random.Random(zlib.crc32(" ".join(words).encode()))
        top = {token: noise.gauss(-rank - rank * reads / 4, 0.02) for rank, token in enumerate("ABC", 1)}
        reply = completion(("A shed.", "Some rooms.")[reads], top if self.log_probs else None)
        return reply | {
            "usage": {
                "prompt_tokens": len(words),
                "prompt_tokens_details": {"cached_tokens": cached} if self.counts else None,
            }
        }


def checked(server, command, code):
    return check(server, *only("changed-model"), "--between-command", command, code=code)


@pytest.mark.parametrize("log_probs", [True, False])
@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize(("command", "slots"), [(LOAD, 100), (SWITCH, 100), (SWITCH, 1)])
def test_the_old_models_cache_is_found_only_where_it_is_kept(serve, command, slots, keeps, log_probs):
    result = checked(serve(Versioned(keeps=keeps, slots=slots, log_probs=log_probs)), command, code=int(keeps))
    assert result["verdict"] == ("STALE" if keeps else "NONE-FOUND")
    assert len(Path("version").read_text()) == (25 if slots == 1 else 1)


def test_without_counts_a_small_cache_is_tested_too(serve):
    assert checked(serve(Versioned(keeps=True, slots=1, counts=False)), SWITCH, code=1)["verdict"] == "STALE"


@pytest.mark.parametrize(
    ("command", "slots", "why"), [(NOTHING, 100, "not shown to change"), (LOAD, 1, "does not hold all the prompts")]
)
def test_a_command_that_could_show_nothing_is_not_passed(serve, command, slots, why):
    (scenario,) = checked(serve(Versioned(keeps=True, slots=slots)), command, code=2)["scenarios"]
    assert (scenario["verdict"], why in scenario["untested_because"]) == ("UNTESTED", True)


def test_the_command_is_not_stored_and_a_failing_one_can_be_mended(serve):
    server = serve(Versioned(keeps=True, slots=100))
    words = ("check-server", server.url, "--out", "run", *only("rewritten-reply"), "--longest-tokens", 256)
    assert "exited with 3" in invoke(*words, "--between-command", "exit 3 # secret", code=2).stderr
    assert "needs --between-command" in invoke(*words[:4], code=2).stderr
    assert "still read what the old model" in " ".join(invoke(*words, "--between-command", LOAD, code=1).stdout.split())
    assert not any("secret" in path.read_text() or "printf" in path.read_text() for path in Path("run").iterdir())
