"""Times calls from Python against plain transformers, on one loaded model each: `python -m benchmarks.calls`."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import click
import torch
from kvsplice.interventions.backends.devices import default_dtype, resolve_device
from kvsplice.interventions.backends.local import without_cudnn_attention
from transformers import DynamicCache

import kvsplice
from benchmarks.plain import Plain, layers_of, parting_margin
from benchmarks.scripts import audit_script, sweep_script
from benchmarks.table import Line, print_table
from benchmarks.task import AGREEMENT, Gaps

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REPLY, _ANSWER = "Noted, thank you.", "Yes"
_OPTIONS = ("Yes", "No")
_GOODS = ("nails", "hinges", "brushes", "candles", "buttons", "ropes", "tiles", "jars")


@dataclass(frozen=True)
class Race:
    """One task done in both ways. `gaps` takes the two results."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    gaps: Callable[[Any, Any], Gaps]


@dataclass(frozen=True)
class Races:
    """Each method draws its own texts, so that no run meets what an earlier one has computed."""

    model: kvsplice.Model
    plain: Plain
    draw: random.Random

    def document(self, sentences: int) -> str:
        """Of about 13 tokens a sentence."""
        numbers = partial(self.draw.randrange, 10, 100)
        shelves = (
            f"Shelf {numbers()} holds {numbers()} boxes of {self.draw.choice(_GOODS)}." for _ in range(sentences)
        )
        return " ".join(shelves)

    def probes(self, states: int, probes: int, sentences: int) -> Race:
        """One state is asked in a call for each probe, and several states in one call for all."""
        pairs = [
            (f"The code is 41. {text}", f"The code is 93. {text}") for text in map(self.document, [sentences] * states)
        ]
        texts = [f"Does shelf {number} hold any boxes?" for number in self.draw.sample(range(10, 100), probes)]
        (token,) = self.plain.encode(_ANSWER)

        def ours() -> list[float]:
            made = [self.model.conversation([old, _REPLY]).edit(0, new) for old, new in pairs]
            if states == 1:
                return [made[0].log_probs(text, [_ANSWER])[_ANSWER] for text in texts]
            found = self.model.log_probs_all([state for state in made for _ in texts], texts * states, [_ANSWER])
            return [scores[_ANSWER] for scores in found]

        def theirs() -> list[float]:
            scores = []
            for old, new in pairs:
                cache = self.plain.spliced(old, new, _REPLY)
                scores += [
                    self.plain.probed(cache, self.plain.prompt(new, _REPLY, text))[token].item() for text in texts
                ]
            return scores

        return Race(ours, theirs, _score_gaps)

    def chat(self, turns: int) -> Race:
        texts, (token,) = [self.document(6) for _ in range(turns)], self.plain.encode(_ANSWER)

        def ours() -> list[float]:
            state = self.model.conversation(texts[:1])
            scores = [state.log_probs(None, [_ANSWER])[_ANSWER]]
            for text in texts[1:]:
                state = state.then([_REPLY, text])
                scores.append(state.log_probs(None, [_ANSWER])[_ANSWER])
            return scores

        def theirs() -> list[float]:
            said, cache, scores = [], DynamicCache(), []
            for text in texts:
                said.append(text)
                scores.append(
                    self.plain.log_probs(self.plain.prompt(*said)[cache.get_seq_length() :], cache)[token].item()
                )
                said.append(_REPLY)
            return scores

        return Race(ours, theirs, _score_gaps)

    def long_answer(self, tokens: int) -> Race:
        request = (
            f"Write a long story about a lighthouse, {self.draw.randrange(100)} {self.draw.choice(_GOODS)} and a cat."
        )

        def gaps(text: str, written: tuple[list[int], torch.Tensor]) -> Gaps:
            ids, logits = written
            # The text is compared by its tokens, and the model may spell it otherwise than the tokenizer does.
            alike = next(n for n in range(len(ids), -1, -1) if text.startswith(self.plain.tokenizer.decode(ids[:n])))
            rest = self.plain.encode(text.removeprefix(self.plain.tokenizer.decode(ids[:alike])))
            stops = [self.plain.tokenizer.eos_token_id]
            return Gaps(texts=[parting_margin(ids[:alike] + rest, ids, logits, stops)], choices=[])

        ours = partial(self.model.conversation([request]).ask, max_tokens=tokens)
        return Race(ours, lambda: self.plain.greedy(self.plain.prompt(request), DynamicCache(), tokens), gaps)

    def long_pass(self, sentences: int) -> Race:
        text, (token,) = self.document(sentences), self.plain.encode(_ANSWER)
        return Race(
            lambda: [self.model.conversation([text]).log_probs(None, [_ANSWER])[_ANSWER]],
            lambda: [self.plain.log_probs(self.plain.prompt(text), DynamicCache())[token].item()],
            _score_gaps,
        )

    def audit(self, requests: int, sentences: int) -> Race:
        """An agent whose window holds three exchanges, so that each request drops the oldest."""
        turns = []
        for _ in range(requests + 3):
            question = f"{self.document(sentences)} What does the first of these shelves hold?"
            turns += [{"role": "user", "content": question}, {"role": "assistant", "content": self.document(2)}]
        log = [{"id": f"r{first}", "messages": turns[2 * first : 2 * first + 7]} for first in range(requests)]
        return Race(*audit_script(self.model, self.plain, log))

    def sweep(self, items: int) -> Race:
        return Race(*sweep_script(self.model, self.plain, items, self.draw.randrange(1000)))

    def effect_map(self, words: int) -> Race:
        """By layer and token. The script changes its one cache in place, and reads the probe once for each part."""
        old, new = (f"What does shelf {number} hold?" for number in self.draw.sample(range(10, 100), 2))
        reply, probe = " ".join(self.draw.choices(_GOODS, k=words)), "Does the reply answer the question?"
        (yes,), (no,) = map(self.plain.encode, _OPTIONS)

        def ours() -> list[float]:
            return self.model.splice(old, new, reply=reply).effect_map(probe, _OPTIONS).effect.tolist()

        def theirs() -> list[float]:
            stale, cache = layers_of(self.plain.spliced(old, new, reply)), self.plain.spliced(new, new, reply)
            fresh, ids = (
                [[tensor.clone() for tensor in pair] for pair in layers_of(cache)],
                self.plain.prompt(new, reply, probe),
            )

            def log_odds() -> float:
                log_probs = self.plain.probed(cache, ids)
                return float(log_probs[yes] - log_probs[no])

            def put(source: Sequence[torch.Tensor], layer: int, position: int) -> None:
                for held, given in zip(layers_of(cache)[layer], source, strict=True):
                    held[:, :, position] = given[:, :, position]

            baseline, effects = log_odds(), []
            for layer, position in product(
                range(len(stale)), range(len(self.plain.prompt(new)), cache.get_seq_length())
            ):
                put(stale[layer], layer, position)
                effects.append(log_odds() - baseline)
                put(fresh[layer], layer, position)
            return effects

        return Race(ours, theirs, _score_gaps)


def _score_gaps(ours: list[float], theirs: list[float]) -> Gaps:
    return Gaps(texts=[], choices=[abs(one - other) for one, other in zip(ours, theirs, strict=True)])


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def measure_calls(name: str, dtype: str, device: str, scale: float = 1.0, only: str = "") -> Iterator[Line]:
    """A line for each kind of call whose label holds `only`, at `scale` times its usual size."""
    races = Races(kvsplice.load(name, dtype=dtype, device=device), Plain(name, dtype, device), random.Random(0))

    def sized(count: int) -> int:
        return max(1, round(count * scale))

    # By label: how the race is drawn, and how many times it is run.
    kinds: dict[str, tuple[Callable[[], Race], int]] = {
        "Ten probes of a short state": (partial(races.probes, 1, 10, sized(2)), 7),
        "Ten probes of a document": (partial(races.probes, 1, 10, sized(80)), 3),
        "A chat of twelve turns": (partial(races.chat, sized(12)), 5),
        "One long answer": (partial(races.long_answer, sized(128)), 3),
        "One long pass": (partial(races.long_pass, sized(300)), 3),
        "20 states by 4 probes, in one call": (partial(races.probes, max(2, sized(20)), 4, 2), 3),
        "An audit of a 20-request log under four policies": (
            partial(races.audit, min(20, max(3, sized(20))), sized(6)),
            1,
        ),
        "A sweep of layers": (partial(races.sweep, sized(6)), 1),
        "An exact map by layer and token": (partial(races.effect_map, sized(8)), 1),
    }
    _race(races.probes(1, 2, 1), dtype)
    for label, (draw, repeats) in kinds.items():
        if only in label:
            ours, theirs, gaps = zip(*(_race(draw(), dtype) for _ in range(repeats)), strict=True)
            together = Gaps(texts=[t for g in gaps for t in g.texts], choices=[c for g in gaps for c in g.choices])
            detail = f"{median(ours):.2f} s against {median(theirs):.2f} s; {together.summary()}"
            click.echo(f"{label}: {detail}")
            yield Line(label, f"{median(theirs) / median(ours):.2f}× as fast", detail)


def _race(race: Race, dtype: str) -> tuple[float, float, Gaps]:
    our_seconds, ours = _timed(race.ours)
    with torch.inference_mode(), without_cudnn_attention():
        their_seconds, theirs = _timed(race.theirs)
    gaps = race.gaps(ours, theirs)
    if not gaps.largest <= AGREEMENT[dtype]:
        raise click.ClickException(f"kvsplice and plain transformers disagree, by up to {gaps.largest:.2g} nats.")
    return our_seconds, their_seconds, gaps


@click.command()
@click.option("--model", default=SMALL_MODEL, show_default=True)
@click.option("--dtype", type=click.Choice(list(AGREEMENT)), help="Default: bf16 where the hardware computes in it.")
@click.option("--device")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Of each input's size.")
@click.option("--only", default="", help="Only the rows whose label holds this text.")
def main(model: str, dtype: str | None, device: str | None, scale: float, only: str) -> None:
    started, device = time.monotonic(), resolve_device(device)
    print_table(list(measure_calls(model, dtype or default_dtype(device), device, scale, only)), started)


if __name__ == "__main__":
    main()
