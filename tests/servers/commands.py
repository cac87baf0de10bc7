"""Runs `check-server` into the folder `run`."""

from tests.cli import as_json, invoke

FIVE = ("rolled-back-turn", "deleted-turn", "edited-turn", "reordered-passages", "fresh-conversation")
# A short check, for the tests that are not about its scenarios.
BRIEF = ("--trials", 20, *(word for name in FIVE for word in ("--scenario", name)))
# How many requests fit a check to `mock.Model`: a pair each for counts, for cuts, for reuse and for large blocks.
FITTING = 8


def checked(server, *flags, code=0):
    return as_json("check-server", server.url, "--out", "run", *BRIEF, *flags, code=code)


def failure(url, *flags):
    """The one line with which the command fails."""
    result = invoke("check-server", url, "--out", "run", *BRIEF, *flags, code=2)
    error = result.stderr.partition("Error: ")[2]
    assert error.count("\n") == 1
    assert len(error) < 600
    assert "Verdict" not in result.output
    return error
