"""Runs `check-server` into the folder `run`."""

from tests.cli import as_json, invoke
from tests.servers.mock import Raw

FIVE = ("rolled-back-turn", "deleted-turn", "edited-turn", "reordered-passages", "fresh-conversation")


def only(*scenarios):
    return tuple(word for name in scenarios for word in ("--scenario", name))


# A short check, for the tests that are not about its scenarios.
BRIEF = ("--trials", 20, "--longest-tokens", 400, *only(*FIVE))


def checked(server, *flags, code=0):
    return as_json("check-server", server.url, "--out", "run", *BRIEF, *flags, code=code)


def check(server, *flags, code=0):
    """With no options but `flags`."""
    return as_json("check-server", server.url, "--out", "run", *flags, code=code)


def with_verdict(result, verdict):
    return {scenario["name"] for scenario in result["scenarios"] if scenario["verdict"] == verdict}


def failure(url, *flags):
    """The one line with which the command fails."""
    result = invoke("check-server", url, "--out", "run", *BRIEF, *flags, code=2)
    error = result.stderr.partition("Error: ")[2]
    assert error.count("\n") == 1
    assert len(error) < 600
    assert "Verdict: NONE-FOUND" not in result.output
    return error


def in_trials(failures, answer):
    """`answer`, but for the requests whose numbers, from the first trial's history, are keys of `failures`."""
    sent = []

    def failing(request):
        # A fit's requests ask for two tokens, and come before any that asks for more.
        if sent or request["max_tokens"] != 2:
            sent.append(request)
        return failures.get(len(sent) - 1) or answer(request)

    failing.sent = sent
    return failing


def down_after(requests, answer):
    """A server that refuses everything from that request of its trials on."""
    return in_trials(dict.fromkeys(range(requests, requests + 9), Raw(400, "gone")), answer)
