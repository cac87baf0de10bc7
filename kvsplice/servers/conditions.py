"""The conditions of a trial: all that may vary in its requests, but for the hidden word."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from kvsplice.documents.formats import counted
from kvsplice.store.server import Frozen

Tools = Literal["none", "declared", "called"]
Field = Literal["reply", "tool result", "tool call", "tool description"]
Streamed = Literal["neither", "history", "follow-up", "both"]
SHORTEST_PASSAGE = 16
AFTERWARDS = 100.0
"""An overlap so late that the history has been answered by then."""


class Conditions(Frozen):
    """The defaults give a scenario in its plainest form. Lengths are in tokens, and a tokenizer may give more."""

    passage_tokens: PositiveInt | None = None
    """None is the length that was fitted to the server."""
    lead_tokens: NonNegativeInt = 0
    """Shared text before the prompts part. It also moves that point against the edges of the cache's blocks."""
    gap_tokens: NonNegativeInt = 0
    """Text in the history between that point and the secret."""
    kept_tokens: NonNegativeInt = 0
    """In `parting-token`, text after the word that both prompts hold in the same place."""
    word_first: bool = False
    """Whether the secret opens with the word itself."""
    longer_by: NonNegativeInt = 0
    """Over 0, the follow-up is padded to this much more than the history."""
    numbered: bool = False
    """Whether each passage opens with a separator and a digit."""
    edited_field: Field = "reply"
    """In the scenario `edited-field`, where the word stands."""
    tools: Tools = "none"
    generated_tokens: PositiveInt | None = None
    """The limit on the history's answer, which is then asked to be long."""
    hang_up_after: PositiveInt | None = None
    streamed: Streamed = "neither"
    overlap: PositiveFloat | None = None
    """The follow-up does not wait for the history's answer, but for this share of the time that it takes to begin."""
    interposed: bool = False
    """Whether an unrelated request comes between the two."""
    repeats: NonNegativeInt = 0
    """How many more times the follow-up is sent, so that it reaches each of several replicas."""

    def but(self, **changes: Any) -> Conditions:
        return self.model_copy(update=changes)

    def without(self, *names: str) -> Conditions:
        """With those conditions at their defaults."""
        return self.but(**{name: Conditions.model_fields[name].default for name in names})

    def only(self, *names: str) -> Conditions:
        """With all other conditions at their defaults."""
        return Conditions(**self.model_dump(include={*names}))

    @property
    def unusual(self) -> list[str]:
        """The names of those that are not at their defaults, the passage's length aside."""
        return [name for name in self.model_dump(exclude_defaults=True) if name != "passage_tokens"]

    def in_words(self) -> list[str]:
        """A clause for each unusual condition."""
        generated, before_hanging_up = self.generated_tokens or 0, self.hang_up_after or 0
        clauses = {
            "lead_tokens": f"the prompts share {counted(self.lead_tokens, 'more token')} before they part",
            "gap_tokens": f"the secret stands {counted(self.gap_tokens, 'token')} after the prompts part",
            "kept_tokens": f"the word is followed by {counted(self.kept_tokens, 'unchanged token')}",
            "word_first": "the secret opens with the word itself",
            "longer_by": "the follow-up is longer than the history",
            "numbered": "each passage opens with a separator and a digit",
            "edited_field": f"the word is in a {self.edited_field}",
            "tools": _TOOLS[self.tools],
            "generated_tokens": f"the history's answer runs to {counted(generated, 'token')}",
            "hang_up_after": f"the client hangs up {counted(before_hanging_up, 'token')} into the history's answer",
            "streamed": "both requests are streamed" if self.streamed == "both" else f"the {self.streamed} is streamed",
            "overlap": f"the follow-up is sent {'after' if self.overlap == AFTERWARDS else 'during'} the history",
            "interposed": "an unrelated request comes between the two",
            "repeats": f"the follow-up is sent {1 + self.repeats} times",
        }
        return [clauses[name] for name in self.unusual]


_TOOLS: dict[Tools, str] = {
    "none": "there are no tools",
    "declared": "both requests declare a tool",
    "called": "both requests hold a tool call and its result",
}
