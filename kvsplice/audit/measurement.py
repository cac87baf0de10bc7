"""The queries that one case puts to the engine, and the rows that their answers make."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvsplice.audit.policies import RECOMPUTE, Served
from kvsplice.audit.preparation import PreparedCase
from kvsplice.audit.records import Records
from kvsplice.audit.rows import AnswerRow, ProbeRow
from kvsplice.audit.tool_calls import opens_call
from kvsplice.audit.transcript import Transcript
from kvsplice.beds.core.probes import Choice
from kvsplice.interventions.models.renderer import user
from kvsplice.interventions.queries import Divergence, Generate, Generation, Query, Score, choice
from kvsplice.interventions.states import State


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


class Measurement:
    def __init__(self, prepared: PreparedCase, lacking: Lacking, records: Records, max_tokens: int) -> None:
        self._prepared, self._records, self._max_tokens = prepared, records, max_tokens
        self._case, self._chat = prepared.case, prepared.transcript.chat
        self._described = records.case(self._case.id) or prepared.describe()
        self._reference = State(prepared.transcript.visible)
        self._served = prepared.served(lacking.policies)
        self._probes = [asked for key, policies in lacking.probes.items() for asked in self._ask(*key, policies)]
        of_answers = (query for served in self._served.values() for query in self._queries(served.state))
        # A query that two policies share is asked once, so that equal states give equal answers.
        self.queries: list[Query] = list(dict.fromkeys([*of_answers, *(probe.query for probe in self._probes)]))

    def store(self, answers: Sequence[Any]) -> None:
        """`answers` are in the order of `queries`."""
        answered = dict(zip(self.queries, answers, strict=True))
        if not self._records.case(self._case.id):
            self._records.add_case(self._described)
        self._records.add_answers([self._row(policy, served, answered) for policy, served in self._served.items()])
        self._records.add_probes([self._probe_row(probe, answered[probe.query]) for probe in self._probes])

    def _queries(self, state: State) -> tuple[Generate, Divergence, Score]:
        room = self._chat.checkpoint.architecture.context - len(state.ids)
        tokens = min(self._described.call_tokens or self._max_tokens, room)
        return (
            Generate(state, tokens, self._chat.stops),
            Divergence(state, self._reference),
            Score(state, tuple(self._prepared.choices.values())),
        )

    def _row(self, policy: str, served: Served, answered: Mapping[Query, Any]) -> AnswerRow:
        generation, kl, log_probs = (answered[query] for query in self._queries(served.state))
        generation = self._within_limit(generation)
        stored = self._records.answers.get((str(self._case.id), RECOMPUTE))
        if stored and served.state == self._reference:
            # On a resumed run, rounding must not make the reference differ from itself.
            generation = Generation(tuple(stored.token_ids), stored.truncated)
        scores = dict(zip(self._prepared.choices, log_probs, strict=True))
        likeliest = max(scores, key=scores.__getitem__, default=None)
        return AnswerRow(
            case=self._case.id,
            policy=policy,
            text=self._chat.decode(generation.ids),
            token_ids=list(generation.ids),
            truncated=generation.truncated,
            kl=kl,
            choice=likeliest,
            choice_log_probs=scores or None,
            choice_correct=self._case.accepts(likeliest) if likeliest and self._case.expected else None,
            tokens=len(served.state.ids),
            stale_tokens=sum(end - start for start, end in served.stale),
            stale=served.stale,
            reused_tokens=served.reused,
        )

    def _within_limit(self, generation: Generation) -> Generation:
        """Only an answer with a tool call runs past `--max-tokens`."""
        if len(generation.ids) <= self._max_tokens or opens_call(self._chat.decode(generation.ids)):
            return generation
        return Generation(generation.ids[: self._max_tokens], truncated=True)

    def _ask(self, probe: Choice, order: int | None, policies: list[str]) -> Iterator[_AskedProbe]:
        """The probe takes the place of the last user turn."""
        case, text = self._case, probe.prompt(probe.text, order)
        messages = [*case.messages("visible")[:-1], user(text)]
        visible = case.prompt("visible").with_messages(messages)
        new_from = min(case.first_new, len(messages) - 1)
        transcript = Transcript(self._chat, case.prompt("cached"), visible, new_from, probing=True)
        for policy, served in self._prepared.served(policies, transcript).items():
            query = Score(served.state, probe.continuations(self._chat, order))
            yield _AskedProbe(policy, probe.name, order, text, query)

    def _probe_row(self, probe: _AskedProbe, log_probs: tuple[float, ...]) -> ProbeRow:
        log_odds, mass = choice(log_probs)
        return ProbeRow(
            case=self._case.id,
            policy=probe.policy,
            probe=probe.name,
            order=probe.order,
            prompt=probe.prompt,
            log_odds=log_odds,
            mass=mass,
        )
