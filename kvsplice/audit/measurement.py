"""The queries that one case puts to the engine, and the rows that their answers make."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from kvsplice.audit.preparation import Earlier, PreparedCase
from kvsplice.audit.rows import PROBE_ROWS, AnswerRow, AuditRows, ProbeRow
from kvsplice.beds.core.probes import Choice
from kvsplice.conversation.transcript import Transcript
from kvsplice.interventions.engine import Engine, Listener
from kvsplice.interventions.holding import holding, reads_to_hold
from kvsplice.interventions.models.renderer import user
from kvsplice.interventions.queries import (
    Divergence,
    Generate,
    Generation,
    Query,
    Score,
    choice,
)
from kvsplice.interventions.states import Ids, State
from kvsplice.policies.cache import Reader, Served
from kvsplice.policies.names import KEEP_ALL, RECOMPUTE
from kvsplice.policies.policy import Policy

Rounds = Generator[list[Query], Mapping[Query, Any], None]
"""Yields the queries of each round, and is sent their answers."""


# About how much of a case's work each of its rounds is.
_ROUND_SHARES = (0.4, 0.6)


class Lacking(NamedTuple):
    """What a folder does not hold yet of one case."""

    policies: list[str]
    probes: dict[tuple[Choice, int | None], list[str]]
    """By probe and order, the policies under which it is still to be asked."""


class _AskedProbe(NamedTuple):
    policy: str
    name: str
    order: int | None
    prompt: str
    query: Score


class CaseWork:
    """One case's work. `policies` are all whose caches its log carries on, whether or not the case lacks their rows."""

    def __init__(
        self, prepared: PreparedCase, policies: Sequence[Policy], earlier: Earlier | None, max_tokens: int, read: Reader
    ) -> None:
        self._policies, self._read = {policy.label: policy for policy in policies}, read
        self._prepared, self._earlier, self._max_tokens = prepared, earlier, max_tokens
        self.case, self._chat = prepared.case, prepared.transcript.chat
        self._fresh = State(prepared.transcript.visible)
        self._served = prepared.served(policies, earlier, read=read)

    @property
    def left(self) -> Earlier:
        """What the next request of its log meets."""
        return Earlier(self._prepared.transcript, self._served)

    @property
    def carried_tokens(self) -> int:
        """The length of all its states together."""
        return sum(len(state.ids) for state in {served.state for served in self._served.values()})

    def rounds(self, lacking: Lacking, records: AuditRows, *, hold: bool) -> Rounds:
        """Write the reference answer, and then each stale state's, with the reference as its draft.

        With `hold`, the stale states' K/V are kept, so that `left` does not lead back through the whole log.
        """
        # A policy may read the model, which it cannot do once a job is under way.
        probes = [asked for key, policies in lacking.probes.items() for asked in self._ask(*key, policies)]
        stored = records.answers.get((str(self.case.id), RECOMPUTE))
        writing = self._generate(self._fresh) if lacking.policies and not stored else None
        answered = dict((yield [writing, *self._scores(self._fresh)] if writing else []))
        # On a resumed run, rounding must not make the reference differ from itself.
        reference = Generation(tuple(stored.token_ids), stored.truncated) if stored else Generation((), False)
        reference = answered[writing] if writing else reference
        served = {policy: self._served[policy] for policy in lacking.policies}

        def store(answers: Mapping[State, Generation]) -> None:
            ready = {policy: served.pop(policy) for policy in list(served) if served[policy].state in answers}
            rows = [self._row(policy, cache, answers[cache.state], answered) for policy, cache in ready.items()]
            records.add_answers(rows)

        store({self._fresh: reference} if writing else {})
        stale_states = dict.fromkeys(by_policy.state for by_policy in served.values() if by_policy.stale)
        generations = {state: self._generate(state, draft=reference.ids) for state in stale_states}
        scores = [query for by_policy in served.values() for query in self._scores(by_policy.state)]
        to_hold = [by_policy.state for by_policy in self._served.values() if hold and by_policy.stale]
        reads = {state: reads_to_hold(state, self._chat.checkpoint.architecture) for state in to_hold}
        answered |= yield [*generations.values(), *scores, *(probe.query for probe in probes), *chain(*reads.values())]

        written = {state: answered[generation] for state, generation in generations.items()}
        store({by_policy.state: written.get(by_policy.state, reference) for by_policy in served.values()})
        records.folder.add(PROBE_ROWS, [self._probe_row(probe, answered[probe.query]) for probe in probes])
        held = {state: holding(state, [answered[read] for read in queries]) for state, queries in reads.items()}
        for policy, by_policy in self._served.items():
            self._served[policy] = replace(by_policy, read_out=held.get(by_policy.state))

    def _generate(self, state: State, draft: Ids = ()) -> Generate:
        cap = min(self._max_tokens, self._chat.checkpoint.architecture.context - len(state.ids))
        return Generate(state, cap, self._prepared.replies.stops, draft=draft)

    def _scores(self, state: State) -> tuple[Divergence, Score]:
        choices = tuple(self._prepared.choices.values())
        return Divergence(state, self._fresh), Score(state.then(self._prepared.transcript.header), choices)

    def _row(self, policy: str, served: Served, answer: Generation, answered: Mapping[Query, Any]) -> AnswerRow:
        kl, log_probs = (answered[query] for query in self._scores(served.state))
        scores, transcript = dict(zip(self._prepared.choices, log_probs, strict=True)), self._prepared.transcript
        ids, text = served.state.ids, self._chat.decode(answer.ids)
        texts = ending = None
        is_stored_with_the_case = policy == KEEP_ALL and ids == transcript.cached + transcript.new_turns
        if served.stale and served.keeps_old_text and not is_stored_with_the_case:
            start, end, pieces = served.stale[0][0], served.stale[-1][1], self._chat.pieces(ids)
            texts = "".join(pieces[:start]), "".join(pieces[start:end]), "".join(pieces[end:])
        elif served.stale and not served.keeps_old_text and ids != transcript.visible:
            ending = "".join(self._chat.pieces(ids)[served.stale[-1][1] :])
        by_a_prefix_cache, choosing = len(transcript.visible) - transcript.identical, served.cache.choosing
        saved = by_a_prefix_cache - (len(ids) - served.reused) if served.stale else 0
        return AnswerRow(
            case=self.case.id,
            policy=policy,
            text=text,
            said=self._prepared.said(text),
            token_ids=list(answer.ids),
            truncated=answer.truncated,
            kl=kl,
            choice=max(scores, key=scores.__getitem__, default=None),
            choice_log_probs=scores or None,
            tokens=len(ids),
            stale_tokens=sum(end - start for start, end in served.stale),
            stale=served.stale,
            reused_tokens=served.reused,
            saved_tokens=saved - math.ceil(choosing),
            choosing_tokens=choosing or None,
            idle=served.idle,
            texts=texts,
            ending=ending,
        )

    def _ask(self, probe: Choice, order: int | None, policies: list[str]) -> Iterator[_AskedProbe]:
        """The probe takes the place of the last user turn."""
        case, text = self.case, probe.prompt(probe.text, order)
        messages = [*case.messages("visible")[:-1], user(text)]
        sides = case.prompt("cached"), case.prompt("visible").with_messages(messages)
        new_from = min(case.first_new, len(messages) - 1)
        transcript = Transcript(self._chat, *sides, new_from, probing=True, cache_end=case.cache_end)
        asked = [self._policies[label] for label in policies]
        for policy, served in self._prepared.served(asked, self._earlier, transcript, self._read).items():
            query = Score(served.state, probe.continuations(self._chat, order))
            yield _AskedProbe(policy, probe.name, order, text, query)

    def _probe_row(self, probe: _AskedProbe, log_probs: tuple[float, ...]) -> ProbeRow:
        log_odds, mass = choice(log_probs)
        return ProbeRow(
            case=self.case.id,
            policy=probe.policy,
            probe=probe.name,
            order=probe.order,
            prompt=probe.prompt,
            log_odds=log_odds,
            mass=mass,
        )


def run_rounds(engine: Engine, work: list[Rounds], listener: Listener) -> None:
    """Each round of all the cases together. A query that two policies share is asked once, so their answers agree."""
    asking = {rounds: next(rounds) for rounds in work}
    answered: dict[Rounds, dict[Query, Any]] = defaultdict(dict)
    asked: dict[Rounds, set[Query]] = {}

    def advance(rounds: Rounds) -> None:
        if len(answered[rounds]) == len(asked[rounds]):
            with suppress(StopIteration):
                asking[rounds] = rounds.send(answered.pop(rounds))

    def take(answers: dict[tuple[Rounds, Query], Any]) -> None:
        for (rounds, query), answer in answers.items():
            answered[rounds][query] = answer
            advance(rounds)

    for share in _ROUND_SHARES:
        groups = [{(rounds, query): query for query in asking[rounds]} for rounds in work]
        asked = {rounds: set(asking[rounds]) for rounds in work}
        for rounds in work:
            advance(rounds)
        engine.deliver(groups, take, listener.counting(share), keep=True)
