"""A server check's document."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from operator import itemgetter
from typing import cast

from kvsplice.client.verdict import ServerVerdict
from kvsplice.documents.document import Block, Document, Finding, Script, Sentence, headed, sentences, text_table
from kvsplice.documents.formats import number
from kvsplice.servers.result import Reproduction, ScenarioResult, ServerCheck
from kvsplice.servers.scenarios import REWRITTEN_REPLY
from kvsplice.servers.task import CheckCost

_EXAMPLE_CHARACTERS = 60
_LISTED_TURNS, _LISTED_SENTENCES = 6, 6
_MANNERS = {
    "in turn": "Send one after the other.",
    "abandoned": "Stream the first, hang up at its first token, and then send the second.",
    "together": "Send the second and the first at once, and the second again while they are being answered.",
}


_METHOD = (
    "A server check shows the server a word, takes the word out of the transcript, and asks again. A sound server's "
    "answers cannot depend on it. Each scenario removes the word in another way, and is tested twice: by whether "
    "answers name the word, and by whether their log-probabilities, or else their wording, shift with it. "
    "Brackets hold 95% intervals."
)


def check_document(result: ServerCheck) -> Document:
    stale = (index for index, scenario in enumerate(result.scenarios) if scenario.verdict is ServerVerdict.STALE)
    is_finding = result.verdict in (ServerVerdict.STALE, ServerVerdict.NONE_FOUND)
    second = "p of the shift" if any(scenario.log_probs for scenario in result.scenarios) else "p, by wording"
    header = ("scenario", "verdict", "names the word", "p of naming", "shift, nats", second, "cached tokens")
    examples = ("scenario", "hidden word", "answer while visible", "answer once gone")
    pair = result.reproduction
    blocks: list[Block] = [
        Finding(
            "finding" if is_finding else "no-finding",
            [Sentence(f"Verdict: {result.verdict}. {meaning(result)}", "answer")],
        ),
        *(_shown(pair, result.scenarios) if pair else ()),
        *headed("Each scenario's tests", text_table(header, map(_effect_row, result.scenarios), stale)),
        *headed("An example from each scenario", text_table(examples, map(_example_row, result.scenarios))),
        *(_reproduced(pair, result.settings.url) if pair else ()),
        *sentences(f"Note: {note}" for note in notes(result)),
        Sentence(_METHOD, "note"),
    ]
    subject = f"server check of {result.settings.served_model} at {result.settings.url}, from {result.started}"
    return Document(blocks, "Does the server answer from a stale cache?", subject)


def check_cost(cost: CheckCost, url: str) -> Sentence:
    stored = f" {cost.stored_trials:,} trials are already stored." if cost.stored_trials else ""
    return Sentence(
        f"{('Up to ' if cost.requests else '')}{cost.requests:,} requests to {url}, not counting retries.{stored}"
    )


def meaning(result: ServerCheck) -> str:
    """The verdict in a sentence or two."""
    names = ", ".join(scenario.name for scenario in result.scenarios if scenario.verdict is result.verdict)
    if result.verdict is ServerVerdict.STALE:
        return (
            f"Answers depend on text that was no longer in the transcript, in {names}. "
            f"A sound server gets this verdict with a chance of at most {result.false_alarm_rate}."
        )
    if result.verdict is ServerVerdict.UNTESTED:
        reasons = _by_value({s.name: s.untested_because for s in result.scenarios if s.untested_because})
        return " ".join(f"Nothing was tested in {', '.join(names)}: {why}." for why, names in reasons.items())
    if missed := result.could_have_missed:
        shift = "" if missed.nats is None else f", or that moves a likely token by up to {number(missed.nats)} nats,"
        return (
            "No answer was shown to depend on a hidden word. "
            f"A fault that puts the word in up to {missed.leak_rate:.0%} of answers{shift} could have been missed."
        )
    return f"Only {result.trials} trials are stored. Run check-server again with --out {result.folder}."


def notes(result: ServerCheck) -> list[str]:
    found, fit = [], result.settings.fit
    for why, names in _by_value(result.not_run).items():
        found.append(f"Not tested: {', '.join(names)}, since {why}.")
    if fit and fit.passage_tokens != result.settings.passage_tokens:
        why = (
            "cuts or refuses longer prompts"
            if fit.passage_tokens < result.settings.passage_tokens
            else "caches no shorter one"
        )
        found.append(f"The passage has {fit.passage_tokens:,} tokens, since the server {why}.")
    if fit and fit.reuses is None and result.verdict is ServerVerdict.NONE_FOUND:
        found.append(
            "The server does not say what it reuses. If it caches only blocks of over "
            f"{fit.passage_tokens:,} tokens, they were not tested: raise --passage-tokens."
        )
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


def _shown(pair: Reproduction, scenarios: Sequence[ScenarioResult]) -> list[Block]:
    """What the two requests share and what they do not, and what the second gives away."""
    first, second = _sentences_of(pair.history), _sentences_of(pair.follow_up)
    rows: list[tuple[str, str, str]] = []
    for change, start, end, new_start, new_end in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        sides = {"first only": first[start:end], "second only": second[new_start:new_end]}
        for where, said in ({"both": first[start:end]} if change == "equal" else sides).items():
            turns = [(where, role, _ends([text for _, text in texts])) for role, texts in groupby(said, itemgetter(0))]
            unlisted = len(turns) - _LISTED_TURNS
            rows += [*turns[:_LISTED_TURNS], *([(where, "", f"… {unlisted} more turns")] if unlisted > 0 else [])]
    table = text_table(("request", "role", "text"), rows, (i for i, row in enumerate(rows) if row[0] != "both"))
    scenario = next(scenario for scenario in scenarios if scenario.name == pair.scenario)
    return headed(f"A pair of requests that shows it, from {pair.scenario}", table, Sentence(_given_away(scenario)))


def _sentences_of(body: Mapping[str, object]) -> list[tuple[str, str]]:
    """Each with its message's role."""
    messages = cast(list[dict[str, str]], body["messages"])
    return [
        (message["role"], text)
        for message in messages
        for text in re.split(r"(?<=[.?])\s+|\n+", message["content"])
        if text
    ]


def _ends(said: Sequence[str]) -> str:
    return " ".join(said if len(said) <= _LISTED_SENTENCES else [said[0], "…", *said[-2:]])


def _given_away(scenario: ScenarioResult) -> str:
    leaks, shift = scenario.leaks, scenario.log_probs.shift if scenario.log_probs else None
    if leaks.count:
        example = _excerpt(scenario.example.answer, scenario.example.word)
        return f"The second answer names a hidden word in {leaks.count} of {leaks.n} such trials, as in “{example}”\n"
    effect = f"a log-probability shifts with it by {number(shift.nats)} nats" if shift else "it depends on it"
    return f"In {leaks.n} such trials the second answer never names the hidden word, but {effect}.\n"


def _reproduced(pair: Reproduction, url: str) -> list[Block]:
    requests = (
        shlex.join(["curl", f"{url}/chat/completions", "-H", "Content-Type: application/json", "-d", json.dumps(body)])
        for body in (pair.history, pair.follow_up)
    )
    advice = (
        f"For a bug report, this pair is from {pair.scenario}. {_MANNERS[pair.manner]} The second answer, or its "
        "log-probabilities, should be those of a freshly started server.\n"
    )
    return [Sentence("To reproduce it", "heading"), Sentence(advice), Script("\n".join(requests))]


def _by_value(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    return {why: [name for name in reasons if reasons[name] == why] for why in reasons.values()}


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
        _p(log_probs.p if log_probs else scenario.wording_p or 1),
        "not reported" if scenario.cached_tokens is None else cached,
    )


def _example_row(scenario: ScenarioResult) -> tuple[str, ...]:
    example = scenario.example
    return (
        scenario.name,
        "(its own reply)" if scenario.name == REWRITTEN_REPLY else example.word,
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
