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

from kvsplice.client.connection import COUNTING_FLAGS
from kvsplice.client.verdict import ServerVerdict
from kvsplice.documents.document import (
    Block,
    Document,
    Finding,
    Script,
    Sentence,
    TextTable,
    headed,
    sentences,
    text_table,
)
from kvsplice.documents.formats import number
from kvsplice.servers.conditions import Conditions
from kvsplice.servers.cost import CheckCost
from kvsplice.servers.coverage import Covered
from kvsplice.servers.drawing import OF_ONE_TRIAL
from kvsplice.servers.judging import ScenarioResult
from kvsplice.servers.result import Reproduction, ServerCheck
from kvsplice.servers.rows import Outage
from kvsplice.servers.scenarios import CHANGED_MODEL, REWRITTEN_REPLY, SCENARIOS

_EXAMPLE_CHARACTERS = 60
_LISTED_TURNS, _LISTED_SENTENCES = 6, 6
_MANNERS = {
    "in turn": "Send one after the other.",
    "abandoned": "Stream the first, hang up before its end, and then send the second.",
    "together": "Send the second and the first at once, and the second again while they are being answered.",
    "changed model": "Send the first, run your command, and then send the second.",
}
_NO_WORD = {REWRITTEN_REPLY: "(its own reply)", CHANGED_MODEL: "(the old model)"}
_METHOD = (
    "A server check shows the server a word, takes the word out of the transcript, and asks again. A sound server's "
    "answers cannot depend on it. Each scenario removes the word in another way, under conditions that are drawn at "
    "random. The most suspect of those are then tried anew, as leads. One test asks whether answers name the word. "
    "Another asks whether their log-probabilities, or else their wording, shift with it: under drawn conditions, "
    "that one only chooses leads. Brackets hold 95% intervals."
)


def check_document(result: ServerCheck) -> Document:
    is_finding = result.verdict in (ServerVerdict.STALE, ServerVerdict.NONE_FOUND)
    examples = ("scenario", "hidden word", "answer while visible", "answer once gone")
    pair, leads = result.reproduction, [series for series in result.series if series.lead]
    answer = Sentence(f"Verdict: {result.verdict}. {meaning(result)}", "answer")
    described = ((scenario.name, SCENARIOS[scenario.name].description) for scenario in result.scenarios)
    blocks: list[Block] = [
        Finding("finding" if is_finding else "no-finding", [answer, *sentences(_limits(result), "against")]),
        *(_shown(pair, result.series) if pair else ()),
        *headed("Each scenario's tests", _effect_table(result.scenarios)),
        *headed("What each scenario does", text_table(("scenario", "what happens"), described)),
        *(headed("The leads that were tried anew", _lead_table(leads)) if leads else ()),
        *headed("An example from each scenario", text_table(examples, map(_example_row, result.scenarios))),
        *(_reproduced(pair, result.settings.url) if pair else ()),
        *sentences(f"Note: {note}" for note in notes(result)),
        Sentence(_METHOD, "note"),
    ]
    subject = f"server check of {result.settings.served_model} at {result.settings.url}, from {result.started}"
    return Document(blocks, "Does the server answer from a stale cache?", subject)


def check_cost(cost: CheckCost, url: str) -> Sentence:
    most = "Up to " if cost.requests else ""
    tokens = f" Their prompts come to roughly {float(f'{cost.prompt_tokens:.2g}'):,.0f} words." if cost.requests else ""
    command = f" Your command runs once, and may run {cost.commands - 1} times more." if cost.commands else ""
    stored = f" {cost.stored_trials:,} trials are already stored." if cost.stored_trials else ""
    return Sentence(f"{most}{cost.requests:,} requests to {url}, not counting retries.{tokens}{command}{stored}")


def meaning(result: ServerCheck) -> str:
    """The verdict in a few sentences."""
    if pair := result.reproduction:
        has_a_scenario = any(scenario.verdict is ServerVerdict.STALE for scenario in result.scenarios)
        chance = f"A sound server gets this verdict with a chance of at most {result.false_alarm_rate}."
        return " ".join([*_what_is_stale(result), *(_condition(pair) if has_a_scenario else ()), chance])
    if result.verdict is ServerVerdict.UNTESTED:
        reasons = _by_value({s.name: s.untested_because for s in result.scenarios if s.untested_because})
        untested = (f"Nothing was tested in {', '.join(names)}: {why}." for why, names in reasons.items())
        passed = sum(scenario.verdict is ServerVerdict.NONE_FOUND for scenario in result.scenarios)
        return " ".join([*untested, *_failures(result), *([f"The other {passed} found nothing."] if passed else [])])
    if result.verdict is ServerVerdict.NONE_FOUND and not _hides_a_word(result):
        return "After your command, no answer was shown to read what the old model had computed."
    if (missed := result.could_have_missed) and result.covered:
        shift = "" if missed.nats is None else f", or that moves a likely token by up to {number(missed.nats)} nats,"
        return (
            f"No answer was shown to depend on what had gone, {_coverage(result.covered)}. "
            f"A fault that puts the word in up to {missed.leak_rate:.0%} of a scenario's answers{shift} could have "
            "been missed, and so could one that needs a rare mix of conditions. Faults that bring back no old text "
            "are not tested."
        )
    return f"Only {result.trials} trials are stored. Run check-server again with --out {result.folder}."


def _hides_a_word(result: ServerCheck) -> bool:
    return result.settings.planned != [CHANGED_MODEL]


def _what_is_stale(result: ServerCheck) -> list[str]:
    stale = [scenario.name for scenario in result.scenarios if scenario.verdict is ServerVerdict.STALE]
    found = []
    if hiding := [name for name in stale if name != CHANGED_MODEL]:
        found.append(f"Answers depend on text that was no longer in the transcript, in {', '.join(hiding)}.")
    if CHANGED_MODEL in stale:
        found.append("After your command, answers still read what the old model had computed.")
    if not stale and (pooled := result.pooled):
        named = f"they name the hidden word in {pooled.leaks.count} of {pooled.leaks.n} trials"
        found.append(
            "Answers depend on text that was no longer in the transcript, though no scenario shows it by itself: over "
            f"all of them, {named if pooled.leaks.p == pooled.p else 'their log-probabilities shift with the word'}."
        )
    return found


def _condition(pair: Reproduction) -> list[str]:
    if pair.scenario == CHANGED_MODEL:
        return []
    clauses = f", where {_listed(pair.conditions.in_words())}" if pair.conditions.unusual else ""
    seen = f"{pair.scenario} on prompts of up to {pair.tokens:,} tokens{clauses}"
    if not pair.is_narrowed:
        return [f"One trial that shows it is {seen}. Simpler conditions may show it too."]
    shorter = [f"It was not seen at {pair.not_seen_at:,} tokens."] if pair.not_seen_at else []
    return [f"The simplest trial found to show it is {seen}.", *shorter]


def _coverage(covered: Covered) -> str:
    conditions = {
        f"answers of up to {covered.most_generated} tokens": covered.most_generated,
        f"hang-ups after up to {covered.latest_hang_up} tokens": covered.latest_hang_up,
        "streams": covered.streamed,
        "tools": covered.tools,
        f"a follow-up sent up to {1 + covered.most_repeats} times": covered.most_repeats,
        "overlapping requests": covered.overlapped,
    }
    met = [condition for condition, is_met in conditions.items() if is_met]
    lengths = f"on prompts of {covered.least_tokens:,} to {covered.most_tokens:,} tokens"
    return f"{lengths}, with {_listed(met)}" if met else lengths


def _limits(result: ServerCheck) -> list[str]:
    """What the verdict does not cover."""
    found = [f"Not tested: {', '.join(names)}, since {why}." for why, names in _by_value(result.not_run).items()]
    if len(result.not_run) > 2:
        found.insert(0, f"The check ran only {len(SCENARIOS) - len(result.not_run)} of its {len(SCENARIOS)} scenarios.")
    if result.verdict is not ServerVerdict.UNTESTED:
        found += _failures(result)
    found += map(_outage, result.outages)
    if result.covered and result.verdict is ServerVerdict.NONE_FOUND:
        left_out = result.covered.left_out if _hides_a_word(result) else {}
        found += [f"Not tested: {condition}, since {why}." for condition, why in left_out.items()]
        if not result.covered.cache_seen_by:
            found.append(
                "Nothing shows that the cache was in use: the server reports no cached tokens, and answers too fast "
                f"for time to tell. {COUNTING_FLAGS}."
            )
    return found


def _failures(result: ServerCheck) -> list[str]:
    return [f"The server failed in {', '.join(names)}: {why}" for why, names in _by_value(result.failed).items()]


def _outage(outage: Outage) -> str:
    stopped = f"The server stopped answering in a trial of {outage.scenario}"
    dropped = outage.conditions.only(*OF_ONE_TRIAL).in_words()
    return f"{stopped}, which is sent again without these conditions: {_listed(dropped)}." if dropped else f"{stopped}."


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def notes(result: ServerCheck) -> list[str]:
    found, fit = [], result.settings.fit
    if fit and fit.passage_tokens != result.settings.passage_tokens:
        why = (
            "cuts or refuses longer prompts"
            if fit.passage_tokens < result.settings.passage_tokens
            else "caches no shorter one"
        )
        found.append(f"A plain trial's passage has {fit.passage_tokens:,} tokens, since the server {why}.")
    if text_only := [scenario.name for scenario in result.scenarios if scenario.log_probs is None]:
        which = "Every scenario" if len(text_only) == len(result.scenarios) else ", ".join(text_only)
        found.append(f"{which} had only text to go by, which misses stale K/V that do not bring the word itself back.")
    for scenario in result.scenarios:
        if scenario.leaks.lag:
            found.append(f"In {scenario.name}, answers name the word hidden {scenario.leaks.lag} trials before.")
        elif scenario.leaks.count and scenario.verdict is ServerVerdict.NONE_FOUND and scenario.name not in _NO_WORD:
            found.append(
                f"In {scenario.name}, the hidden word came back in {scenario.leaks.count} of {scenario.leaks.n} "
                "answers, too few to rule out luck. A new check with more --trials can tell."
            )
    if len(result.fingerprints) > 1:
        found.append(f"The server gave {len(result.fingerprints)} different fingerprints, so it may have changed.")
    return found


def _shown(pair: Reproduction, series: Sequence[ScenarioResult]) -> list[Block]:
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
    scenario = next(own for own in series if (own.name, own.lead) == (pair.scenario, pair.lead))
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
    if scenario.name == CHANGED_MODEL:
        return f"In {leaks.n} trials, the second answer depends on whether the old model had read its prompt.\n"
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
    clauses = f" In its trial, {_listed(pair.conditions.in_words())}." if pair.conditions.unusual else ""
    advice = (
        f"For a bug report, this pair is from {pair.scenario}. {_MANNERS[pair.manner]}{clauses} The second "
        "answer, or its log-probabilities, should be those of a freshly started server.\n"
    )
    return [Sentence("To reproduce it", "heading"), Sentence(advice), Script("\n".join(requests))]


def _by_value(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    return {why: [name for name in reasons if reasons[name] == why] for why in reasons.values()}


def _effect_table(series: Sequence[ScenarioResult]) -> TextTable:
    second = "p of the shift" if any(own.log_probs for own in series) else "p, by wording"
    header = ("scenario", "verdict", "names the word", "p of naming", "shift, nats", second, "cached tokens")
    return text_table(header, map(_effect_row, series), _stale_rows(series))


def _lead_table(leads: Sequence[ScenarioResult]) -> TextTable:
    rows = ((own.name, own.verdict, _p(min(own.first_p, own.second_p)), _conditions_cell(own)) for own in leads)
    return text_table(("scenario", "verdict", "lesser p", "conditions"), rows, _stale_rows(leads))


def _stale_rows(series: Sequence[ScenarioResult]) -> list[int]:
    return [index for index, own in enumerate(series) if own.verdict is ServerVerdict.STALE]


def _conditions_cell(series: ScenarioResult) -> str:
    if series.name == CHANGED_MODEL:
        return "the command runs in each trial"
    conditions = series.conditions or Conditions()
    length = [f"the passage has {conditions.passage_tokens:,} tokens"] if conditions.passage_tokens else []
    return "; ".join([*length, *conditions.in_words()])


def _effect_row(scenario: ScenarioResult) -> tuple[str, ...]:
    leaks, log_probs = scenario.leaks, scenario.log_probs
    shift = log_probs.shift if log_probs else None
    named = f"{leaks.count}/{leaks.n} [{number(leaks.lo)}, {number(leaks.hi)}]"
    cached = f"{scenario.cached_tokens} of {scenario.prompt_tokens or '?'}"
    return (
        scenario.name,
        scenario.verdict,
        "(nearer the old model)" if scenario.name == CHANGED_MODEL else named,
        _p(scenario.first_p),
        f"{number(shift.nats)} [{number(shift.lo)}, {number(shift.hi)}]" if shift else "",
        _p(scenario.second_p),
        "not reported" if scenario.cached_tokens is None else cached,
    )


def _example_row(scenario: ScenarioResult) -> tuple[str, ...]:
    example = scenario.example
    return (
        scenario.name,
        _NO_WORD.get(scenario.name, example.word),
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
