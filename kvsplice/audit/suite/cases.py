"""Makes the suite's cases from its scenarios."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from kvsplice.audit.cases import Case, Kind, SuiteLabel
from kvsplice.audit.logs.case_file import CaseFile
from kvsplice.conversation.messages import Json
from kvsplice.interventions.models.renderer import assistant, user
from kvsplice.prereg.document import digest

SUITE = "suite"
_FILLER: dict[Kind, str] = {"rule": "office", "document": "nature", "tool": "office", "order": "nature"}
_SLOT = re.compile(r"\$(\w+)")
_CALL_ID = "call00001"


class Scenario(BaseModel):
    """One text with two versions, each of which has its own answer. `scenarios.toml` explains the fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Kind
    name: str
    values: tuple[str, str]
    answers: tuple[str, str]
    asides: tuple[str, str] | None = None
    call: str = ""
    before: str
    text: str
    question: str
    filler: list[str]

    def cases(self, version_with_aside: int) -> Iterator[Case]:
        """The edit in each direction, so that leaning to one answer is right only once, and any edit of the aside."""
        yield self._case("forward", (0, 0), (1, 0))
        yield self._case("back", (1, 0), (0, 0))
        if self.asides:
            yield self._case("aside", (version_with_aside, 0), (version_with_aside, 1))

    def _case(self, edit: str, old: tuple[int, int], new: tuple[int, int]) -> Case:
        """`old` and `new` each give the version of the value, and of the aside."""
        cached, visible = self._messages(*old), self._messages(*new)
        is_sent_again = self.kind == "rule"
        return Case.model_validate(
            {
                "id": f"{self.kind}-{self.name}-{edit}",
                "cached": cached if is_sent_again else cached[:-1],
                "visible": visible,
                "new_from": len(visible) if is_sent_again else len(visible) - 1,
                "expected": [self.answers[new[0]]],
                "choices": list(self.answers),
                "conversation": f"{self.kind}-{self.name}",
                "suite": SuiteLabel(kind=self.kind, old_answer=self.answers[old[0]]),
            }
        )

    def _messages(self, value: int, aside: int) -> list[Json]:
        asides, filler = self.asides or ("", ""), iter(self.filler)
        slots = {
            "value": self.values[value],
            "other": self.values[1 - value],
            "aside": asides[aside],
            "other_aside": asides[1 - aside],
        }
        opening = f"{self.before}\n\n{next(filler)}"
        text = _SLOT.sub(lambda slot: next(filler) if slot[1] == "filler" else slots[slot[1]], self.text)
        question = f"{self.question} Answer with one word: {' or '.join(sorted(self.answers))}."
        if self.kind == "rule":
            return [user(f"{opening}\n\n{text}\n\n{question}")]
        if self.kind != "tool":
            return [
                user(f"{opening}\n\n{text}"),
                assistant("I have read it. What would you like to know?"),
                user(question),
            ]
        call = {"id": _CALL_ID, "type": "function", "function": {"name": self.call, "arguments": {}}}
        return [
            user(opening),
            {**assistant("I will look that up."), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": _CALL_ID, "content": text},
            assistant("I have the result. What would you like to know?"),
            user(question),
        ]


def suite_cases() -> CaseFile:
    table = tomllib.loads(Path(__file__).with_name("scenarios.toml").read_text(encoding="utf-8"))
    cases: list[Case] = []
    for kind, filler_name in _FILLER.items():
        paragraphs: Sequence[str] = table["filler"][filler_name]
        for number, fields in enumerate(table[kind]):
            filler = list(islice(cycle(paragraphs), number, number + len(paragraphs)))
            cases += Scenario(kind=kind, filler=filler, **fields).cases(version_with_aside=number // 2 % 2)
    return CaseFile(Path(SUITE), cases, {str(case.id): number for number, case in enumerate(cases, 1)})


def suite_digest(case_digests: Iterable[str]) -> str:
    """What the registry knows a set of cases by."""
    return digest(sorted(case_digests))
