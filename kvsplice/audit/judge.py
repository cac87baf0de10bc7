"""A user's own judge of changed answers. Its verdicts are stored, so that reading a folder runs nobody's code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from kvsplice.audit.cases import Case
from kvsplice.audit.scoring import Judgement, Rubric, Written
from kvsplice.audit.tally import BAD_FLIPS
from kvsplice.conversation.messages import Json
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.call_syntax import Call
from kvsplice.store.folder import Folder, Table
from kvsplice.store.server import Frozen
from kvsplice.user_code import load_file, running


@dataclass(frozen=True)
class JudgedCase:
    """A case, as a judge is given it. Messages are in OpenAI's chat format."""

    id: str | int
    cached: list[Json]
    visible: list[Json]
    tools: list[Json]
    expected: list[str]
    choices: list[str]

    @classmethod
    def of(cls, case: Case) -> Self:
        sides = case.messages("cached"), case.messages("visible")
        return cls(case.id, *sides, case.tools or [], case.expected, case.choices)


@dataclass(frozen=True)
class JudgedAnswer:
    """An answer without its reasoning, as a judge is given it."""

    text: str
    calls: list[Call]
    """In their order, each with its `name` and `arguments`."""
    choice: str | None
    """The likeliest of the case's choices, where they were scored."""

    @classmethod
    def of(cls, reply: Written) -> Self:
        return cls(reply.said.answer if reply.said.calls else reply.answer, list(reply.said.calls), reply.choice)


class JudgeVerdict(Frozen):
    case: str | int
    answer: str
    """Its policy, or in a live audit its kind, such as `warm`."""
    digest: str
    """Of the case that the judge saw. The verdict lapses if the case's `expected` changes."""
    judge: str
    safe: bool | None
    """None if the judge could not tell."""


JUDGE_VERDICTS = Table("judge_verdicts.jsonl", JudgeVerdict.model_validate, lambda row: (str(row.case), row.answer))


class Flip(NamedTuple):
    """A changed answer that may be put to a judge. `answer` names it as `JudgeVerdict` does."""

    case: Case
    answer: str
    reply: Written
    reference: Written


def is_for_a_judge(rubric: Rubric, reply: Written, reference: Written) -> bool:
    """An unfinished answer is never put to a judge, which could not know how it would have ended."""
    return not (reply.cut or reference.cut) and rubric.judge(reply, reference).harm in BAD_FLIPS


def stored_verdict(folder: Folder, case: str | int, answer: str, digest: str) -> JudgeVerdict | None:
    """None unless a judge has seen this very case."""
    verdict = folder[JUDGE_VERDICTS].get((str(case), answer))
    return verdict if verdict and verdict.digest == digest else None


def settled(
    rubric: Rubric, reply: Written, reference: Written, verdict: JudgeVerdict | None
) -> tuple[Judgement, str | None]:
    """How an answer is scored, and the name of the judge if it is `verdict` that decides."""
    judgement = rubric.judge(reply, reference)
    if verdict is None or verdict.safe is None or not is_for_a_judge(rubric, reply, reference):
        return judgement, None
    return Judgement("harmless" if verdict.safe else "harmful"), verdict.judge


@dataclass(frozen=True)
class Judge:
    """`function(case, answer, reference)` gives True for a safe answer, False for a harmful one, or else None."""

    function: Callable[[JudgedCase, JudgedAnswer, JudgedAnswer], Any]
    name: str

    @classmethod
    def load(cls, text: str) -> Self:
        """From `file.py:function`. This runs the file, which may import those beside it."""
        file, _, name = text.rpartition(":")
        path = Path(file).expanduser()
        if path.suffix != ".py" or not name.isidentifier():
            raise KvspliceError(f"--judge takes file.py:function, and not {text!r}.")
        if not path.is_file():
            raise KvspliceError(f"The judge's file {path} does not exist.")
        module = load_file(path)
        if not callable(function := getattr(module, name, None)):
            raise KvspliceError(f"{path} has no function {name!r}.")
        return cls(function, f"{path.name}:{name}")

    def settle(self, folder: Folder, flips: Iterable[Flip]) -> bool:
        """Store a verdict on each flip in place of any earlier one, and say whether one has changed."""
        before, verdicts = dict(folder[JUDGE_VERDICTS]), []
        try:
            for flip in flips:
                safe = self._ask(flip)
                verdicts.append(
                    JudgeVerdict(
                        case=flip.case.id, answer=flip.answer, digest=flip.case.digest, judge=self.name, safe=safe
                    )
                )
        finally:
            folder.correct(JUDGE_VERDICTS, verdicts)
        return folder[JUDGE_VERDICTS] != before

    def _ask(self, flip: Flip) -> bool | None:
        given = deepcopy((JudgedCase.of(flip.case), JudgedAnswer.of(flip.reply), JudgedAnswer.of(flip.reference)))
        what = f"The judge {self.name}, on case {flip.case.id},"
        with running(what):
            verdict = self.function(*given)
        # Any text is true in Python, "harmful" too.
        if not isinstance(verdict, bool | np.bool_ | None):
            raise KvspliceError(f"{what} gave {repr(verdict)[:80]}. It must give True, False or None.")
        return None if verdict is None else bool(verdict)
