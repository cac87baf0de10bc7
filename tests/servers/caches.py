"""Mock servers with one slot, which report their reuse and can be asked for a cold answer."""

import json

from rapidfuzz.distance import Prefix

from tests.servers.mock import completion


class Slot:
    """`reply(request, held)` makes the completion, where `held` is the last request if its cache may be read."""

    def __init__(self, reply, switch="cache_prompt"):
        self.reply, self.switch, self.last = reply, switch, None

    def __call__(self, request):
        held, self.last = self.last, request
        if self.switch == "cache_prompt":
            cold = request.get("cache_prompt") is False
        else:
            cold = held is not None and held.get("cache_salt") != request.get("cache_salt")
        return self.reply(request, None if cold else held)


def with_counts(reply, prompt_tokens, cached_tokens):
    usage = {"prompt_tokens": prompt_tokens, "prompt_tokens_details": {"cached_tokens": cached_tokens}}
    return {**reply, "usage": usage}


def by_characters(say):
    """A character is a token. `say(prompt, held prompt)` gives the completion, or only its text."""

    def reply(request, held):
        prompt, before = json.dumps(request["messages"]), json.dumps(held["messages"]) if held else ""
        said = say(prompt, before)
        cached = min(Prefix.similarity(prompt, before), len(prompt) - 1)
        return with_counts(completion(said) if isinstance(said, str) else said, len(prompt), cached)

    return reply


class RealModel:
    """Answers with one token from plain transformers.

    With `skips`, it also reuses the longest stretch of the held prompt that goes on from the common prefix.
    `warm_error` is added to one log-probability of each warm answer.
    """

    def __init__(self, oracle, *, skips=False, warm_error=0, ids=True, **template):
        self.oracle, self.skips, self.warm_error, self.ids, self.template = oracle, skips, warm_error, ids, template

    def __call__(self, request, held):
        prompt, before = self._encode(request), self._encode(held) if held else ()
        prefix = min(Prefix.similarity(prompt, before), len(prompt) - 1)
        matches = [(Prefix.similarity(before[at:], prompt[prefix:-1]), at) for at in range(prefix, len(before))]
        length, start = max(matches) if self.skips and matches else (0, 0)
        past = self.oracle.spliced(prompt, [(prefix, length, before, start)] if length else [])
        values, tokens = (part.tolist() for part in self.oracle.log_probs(past).topk(20))
        values[0] += self.warm_error if held else 0
        top = [
            {"token": self.oracle.tokenizer.decode([token]), "logprob": value, **({"id": token} if self.ids else {})}
            for token, value in zip(tokens, values, strict=True)
        ]
        reply = completion(top[0]["token"])
        reply["choices"][0]["logprobs"] = {"content": [{**top[0], "top_logprobs": top}]}
        return with_counts(reply, len(prompt), prefix + length)

    def _encode(self, request):
        text = self.oracle.tokenizer.apply_chat_template(
            request["messages"], tokenize=False, add_generation_prompt=True, **self.template
        )
        return self.oracle.encode(text)
