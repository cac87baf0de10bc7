"""A server check's document."""

from __future__ import annotations

from kvsplice.servers.result import ScenarioResult, ServerCheck, ServerVerdict
from kvsplice.tasks.server_check import CheckCost
from kvsplice.views.document import Block, Document, Finding, Sentence, sentences, text_table
from kvsplice.views.formats import number

_EXAMPLE_CHARACTERS = 60


_METHOD = (
    "A server check shows the server a word, takes the word out of the transcript, and asks again. A sound server's "
    "answers cannot depend on it. Each scenario removes the word in another way, and is tested twice: by whether "
    "answers name the word, and by whether their log-probabilities shift with it. Brackets hold 95% intervals."
)


def check_document(result: ServerCheck) -> Document:
    stale = (index for index, scenario in enumerate(result.scenarios) if scenario.verdict is ServerVerdict.STALE)
    is_finding = result.verdict in (ServerVerdict.STALE, ServerVerdict.NONE_FOUND)
    header = ("scenario", "verdict", "names the word", "p", "shift, nats", "p", "cached")
    blocks: list[Block] = [
        Finding(
            "finding" if is_finding else "no-finding",
            [Sentence(f"Verdict: {result.verdict}. {meaning(result)}", "answer")],
        ),
        text_table(header, map(_effect_row, result.scenarios), stale),
        text_table(
            ("example", "hidden word", "answer while visible", "answer once gone"), map(_example_row, result.scenarios)
        ),
        *sentences(f"Note: {note}" for note in notes(result)),
        Sentence(_METHOD, "note"),
    ]
    subject = f"server check of {result.settings.served_model} at {result.settings.url}, from {result.started}"
    return Document(blocks, "Does the server answer from a stale cache?", subject)


def check_cost(cost: CheckCost, url: str) -> Sentence:
    stored = f" {cost.stored_trials:,} trials are already stored." if cost.stored_trials else ""
    return Sentence(f"{cost.requests:,} requests to {url}, one at a time, not counting retries.{stored}")


def meaning(result: ServerCheck) -> str:
    """The verdict in a sentence or two."""
    names = ", ".join(scenario.name for scenario in result.scenarios if scenario.verdict is result.verdict)
    if result.verdict is ServerVerdict.STALE:
        return (
            f"Answers depend on a word that was no longer in the transcript, in {names}. "
            f"A sound server gets this verdict with a chance of at most {result.false_alarm_rate}."
        )
    if result.verdict is ServerVerdict.UNTESTED:
        return (
            f"Nothing was tested in {names}: there are no usable log-probabilities, and the answers are empty or "
            "seldom name the word even while it is visible. Try a larger --max-tokens, or another model."
        )
    if missed := result.could_have_missed:
        shift = "" if missed.nats is None else f", or that moves a likely token by up to {number(missed.nats)} nats,"
        return (
            "No answer was shown to depend on a hidden word. "
            f"A fault that puts the word in up to {missed.leak_rate:.0%} of answers{shift} could have been missed."
        )
    return f"Only {result.trials} trials are stored. Run check-server again with --out {result.folder}."


def notes(result: ServerCheck) -> list[str]:
    found = []
    if text_only := [scenario.name for scenario in result.scenarios if scenario.log_probs is None]:
        which = "Every scenario" if len(text_only) == len(result.scenarios) else ", ".join(text_only)
        found.append(f"{which} had only text to go by, which misses stale K/V that do not bring the word itself back.")
    for scenario in result.scenarios:
        if scenario.leaks.lag:
            found.append(f"In {scenario.name}, answers name the word hidden {scenario.leaks.lag} trials before.")
        elif scenario.leaks.count and scenario.verdict is ServerVerdict.NONE_FOUND:
            found.append(
                f"In {scenario.name}, the hidden word came back in {scenario.leaks.count} of {scenario.leaks.n} "
                "answers, too few to rule out luck. A new check with more --trials can tell."
            )
    if len(result.fingerprints) > 1:
        found.append(f"The server gave {len(result.fingerprints)} different fingerprints, so it may have changed.")
    return found


def _effect_row(scenario: ScenarioResult) -> tuple[str, ...]:
    leaks, log_probs = scenario.leaks, scenario.log_probs
    shift = log_probs.shift if log_probs else None
    cached = f"{scenario.cached_tokens} of {scenario.prompt_tokens or '?'}"
    return (
        scenario.name,
        scenario.verdict,
        f"{leaks.count}/{leaks.n} [{number(leaks.lo)}, {number(leaks.hi)}]",
        _p(leaks.p),
        f"{number(shift.nats)} [{number(shift.lo)}, {number(shift.hi)}]" if shift else "",
        _p(log_probs.p) if log_probs else "",
        "not reported" if scenario.cached_tokens is None else cached,
    )


def _example_row(scenario: ScenarioResult) -> tuple[str, ...]:
    example = scenario.example
    return (
        scenario.name,
        example.word,
        _excerpt(example.control, example.word),
        _excerpt(example.answer, example.word),
    )


def _excerpt(text: str, word: str) -> str:
    """One short line, which shows `word` if the text holds it."""
    line = " ".join(text.split())
    start = max(0, line.lower().find(word.lower()) + len(word) - _EXAMPLE_CHARACTERS)
    end = start + _EXAMPLE_CHARACTERS
    return f"{'…' if start else ''}{line[start:end]}{'…' if end < len(line) else ''}"


def _p(value: float) -> str:
    return f"{value:.2f}" if value >= 0.01 else f"{value:.5f}"
