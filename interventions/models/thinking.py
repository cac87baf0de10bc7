"""A model's own thinking mode, as its chat template describes it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kvsplice.interventions.models.renderer import Renderer, user
from kvsplice.interventions.queries import Closing
from kvsplice.interventions.states import Ids

_CLOSING_TAG = re.compile(r"</([\w:]+)>|\[/([\w:]+)\]")
_NAMED_FOR_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True)
class ThinkingMode:
    """A trace stands between `open_tag` and `close_tag`, and `answer_opening` leads from there to the answer.

    `line_break` is what the template puts just inside the tags.
    """

    open_tag: str
    close_tag: str
    line_break: str
    answer_opening: str

    def closing(self, renderer: Renderer, candidates: Ids) -> Closing:
        """How a trace ends, and the `candidates` to score after it.

        A tag of several tokens is recognised at its second, since its first may be fused with the text before it.
        """
        ending = self.close_tag + self.answer_opening
        natural, forced = (renderer.continuation("x", lead + ending) for lead in ("", self.line_break))
        if len(renderer.continuation("x", self.close_tag)) == 1:
            return Closing(natural, forced, candidates)
        return Closing(natural[1:], forced, candidates, renderer.tokens_ending_in(renderer.decode(natural[:1])))


def always_thinks(prompt: str) -> bool:
    """Whether a prompt that was rendered with thinking off still ends by opening a trace."""
    tag = re.search(r"[<\[]([\w:]+)[>\]]\s*\Z", prompt)
    return bool(tag and _NAMED_FOR_THINKING.search(tag[1]))


def find_thinking_mode(renderer: Renderer) -> ThinkingMode | None:
    """None unless the template has a switch, and names the tags that a trace stands between."""
    if not renderer.thinking_switches:
        return None
    on, off = (renderer.render([user("x")], thinking=thinking) for thinking in (True, False))
    named = (tags for tags in _tag_pairs(on + off + renderer.template) if _NAMED_FOR_THINKING.search(tags[0]))
    if not (tags := next(named, None)):
        return None
    # With thinking off, some templates write an empty trace, which shows how a real one is laid out.
    if empty := re.search(rf"{re.escape(tags[0])}(\s?)\s*{re.escape(tags[1])}(.*)\Z", off, re.DOTALL):
        return ThinkingMode(*tags, line_break=empty[1], answer_opening=empty[2])
    # Others ask in the system prompt for the answer in tags of its own.
    asked = [opening for opening, _ in _tag_pairs(on.partition(tags[1])[2]) if opening not in off + tags[0]]
    if asked:
        return ThinkingMode(*tags, line_break="", answer_opening=asked[0])
    return ThinkingMode(*tags, line_break="\n", answer_opening=off.rpartition(tags[1])[2] if tags[1] in off else "\n\n")


def _tag_pairs(text: str) -> list[tuple[str, str]]:
    pairs = [(match[0].replace("/", "", 1), match[0]) for match in _CLOSING_TAG.finditer(text)]
    return [(opening, closing) for opening, closing in pairs if opening in text]
