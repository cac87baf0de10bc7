"""A model's own thinking mode, as its checkpoint describes it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kvsplice.interventions.models.renderer import SLOT, Renderer, assistant, calling, user
from kvsplice.interventions.queries import Closing
from kvsplice.interventions.states import Ids

_CLOSING_TAG = re.compile(r"</([\w:]+)>|\[/([\w:]+)\]")
_NAMED_FOR_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THOUGHT, _ANSWER = "Zthought", "Zanswer"
_REASONING = dict.fromkeys(REASONING_KEYS, _THOUGHT)
# Some templates show reasoning only beside a call.
_REPLIES = (assistant(_ANSWER), calling((_ANSWER, {})))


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
    """None unless the template has a switch, and the checkpoint shows the tags that a trace stands between."""
    if not renderer.thinking_switches or not (tags := find_trace_tags(renderer)):
        return None
    open_tag, close_tag = tags
    on, off = (renderer.render([user("x")], thinking=thinking) for thinking in (True, False))
    # With thinking off, some templates write an empty trace, which shows how a real one is laid out.
    if empty := re.search(rf"{re.escape(open_tag)}(\s?)\s*{re.escape(close_tag)}(.*)\Z", off, re.DOTALL):
        return ThinkingMode(*tags, line_break=empty[1], answer_opening=empty[2])
    # Others ask in the system prompt for the answer in tags of its own.
    asked = [opening for opening, _ in _tag_pairs(on.partition(close_tag)[2]) if opening not in off + open_tag]
    if asked:
        return ThinkingMode(*tags, line_break="", answer_opening=asked[0])
    if close_tag not in off and (shown := re.search(rf"(\s?){re.escape(close_tag)}(\s*)", _with_trace(renderer))):
        return ThinkingMode(*tags, line_break=shown[1], answer_opening=shown[2])
    answer_opening = off.rpartition(close_tag)[2] if close_tag in off else "\n\n"
    return ThinkingMode(*tags, line_break="\n", answer_opening=answer_opening)


def find_trace_tags(renderer: Renderer) -> tuple[str, str] | None:
    """What opens a reasoning trace and what closes it, if the checkpoint shows that in any way."""
    on, off = (renderer.render([user("x")], thinking=thinking) for thinking in (True, False))
    for opening, closing in _tag_pairs(on + off + renderer.template):
        if _NAMED_FOR_THINKING.search(opening):
            return opening, closing
    return _rendered_tags(renderer) or _declared_tags(renderer) or _emptied_tags(renderer) or _opened_tags(on)


def _rendered_tags(renderer: Renderer) -> tuple[str, str] | None:
    """What the template puts around a reply's reasoning, beyond what it puts around any reply."""
    for reply in _REPLIES:
        plain, reasoned = (renderer.written_after(reply | extra, thinking=True) or "" for extra in ({}, _REASONING))
        before, found, after = reasoned.partition(_THOUGHT)
        prompt = Renderer.render(renderer, [user(SLOT)], thinking=True).partition(SLOT)[2]
        if found and before.startswith(prompt) and plain.startswith(prompt):
            tags = before.removeprefix(prompt).strip(), after.removesuffix(plain.removeprefix(prompt)).strip()
            if all(tags) and _ANSWER not in tags[1]:
                return tags
    return None


def _declared_tags(renderer: Renderer) -> tuple[str, str] | None:
    """From the tokenizer's `response_template`, where that spells them out."""
    fields = (getattr(renderer.checkpoint.tokenizer, "response_template", None) or {}).get("fields", {})
    for name, field in fields.items():
        opening, closing = field.get("open"), field.get("close")
        if name in REASONING_KEYS and isinstance(opening, str) and isinstance(closing, str):
            return opening.strip(), closing.strip()
    return None


def _emptied_tags(renderer: Renderer) -> tuple[str, str] | None:
    """With thinking off, a prompt may end in an empty trace."""
    on, off = (Renderer.render(renderer, [user(SLOT)], thinking=switch).partition(SLOT)[2] for switch in (True, False))
    tags = off.removeprefix(on).split() if off.startswith(on) else []
    return (tags[0], tags[1]) if len(tags) == 2 and all(map(renderer.has_control_token, tags)) else None


def _opened_tags(prompt: str) -> tuple[str, str] | None:
    """A prompt may end by opening a trace that the template never closes."""
    last_bracket = max(prompt.rfind("<"), prompt.rfind("["))
    tag = re.search(r"([<\[])(\S+?)\s*\Z", prompt[last_bracket:])
    if not (tag and always_thinks(prompt)):
        return None
    bracket, rest = tag.groups()
    return bracket + rest, f"{bracket}/{rest}"


def _with_trace(renderer: Renderer) -> str:
    return "".join(renderer.written_after(reply | _REASONING, thinking=True) or "" for reply in _REPLIES)


def _tag_pairs(text: str) -> list[tuple[str, str]]:
    pairs = [(match[0].replace("/", "", 1), match[0]) for match in _CLOSING_TAG.finditer(text)]
    return [(opening, closing) for opening, closing in pairs if opening in text]
