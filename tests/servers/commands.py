"""Runs `check-server` into the folder `run`."""

from tests.cli import as_json, invoke


def checked(server, *flags, code=0):
    return as_json("check-server", server.url, "--out", "run", *flags, code=code)


def failure(url, *flags):
    """The one line with which the command fails."""
    result = invoke("check-server", url, "--out", "run", *flags, code=2)
    error = result.stderr.partition("Error: ")[2]
    assert error.count("\n") == 1
    assert len(error) < 600
    assert "Verdict" not in result.output
    return error
