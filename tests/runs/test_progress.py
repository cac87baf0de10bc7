"""Progress as a log shows it."""

from kvsplice.runner import progress


def test_an_item_under_way_is_not_logged_as_done(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_EVERY_SECONDS", 0)
    with progress.step("thinking", 2) as step:
        step.under_way(1.99)
        step.advance(2)
    logged = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert [(words[1], words[-1]) for words in logged] == [("1/2,", "left"), ("2/2,", "taken")]
