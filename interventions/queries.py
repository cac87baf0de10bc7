"""What the engine can be asked about a state, and what comes back."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from kvsplice.interventions.states import Ids, State


@dataclass(frozen=True)
class Score:
    """A request for scores. It is answered by each continuation's log-probability, as a tuple of floats."""

    state: State
    continuations: tuple[Ids, ...]


@dataclass(frozen=True)
class Closing:
    """How a reasoning trace is closed, and which tokens are scored after it.

    A trace ends by itself where it would write the first token of `natural`, and then `natural` is fed. With
    `only_after`, that token must directly follow one of those. Any other end is closed by `forced`.
    """

    natural: Ids
    forced: Ids
    candidates: Ids
    only_after: Ids = ()


@dataclass(frozen=True)
class Sampler:
    """Draws each token at `temperature`. The noise at each step follows from `seed` alone, and not from the batch."""

    temperature: float
    seed: str

    def step_seeds(self, steps: int) -> list[int]:
        draw = random.Random(self.seed)
        return [draw.getrandbits(32) for _ in range(steps)]


@dataclass(frozen=True)
class Generate:
    """A request for text. It is answered by the greedy or sampled continuation, as a `Generation`.

    A `draft` is a likely answer, for speculative decoding. It changes only how fast the text comes.
    `written` is what the model has already decoded after the state, and goes on from.
    """

    state: State
    max_tokens: int
    stops: Ids
    closing: Closing | None = None
    sampler: Sampler | None = None
    draft: Ids = ()
    written: Ids = ()

    @property
    def max_steps(self) -> int:
        """The most decoding passes that it can take, its closing included."""
        if not self.closing:
            return self.max_tokens
        return self.max_tokens + max(len(self.closing.natural), len(self.closing.forced)) + 1


@dataclass(frozen=True)
class Generation:
    """A continuation that the model wrote.

    `ids` excludes the stop token; `log_probs` are those of the closing's candidates.
    """

    ids: Ids
    truncated: bool
    log_probs: tuple[float, ...] = ()


@dataclass(frozen=True)
class TopTokens:
    """A request for the model's own choices along a given text.

    It is answered, in one pass, by the likeliest token after the state and after each of `ids` on top of it.
    """

    state: State
    ids: Ids


@dataclass(frozen=True)
class Distribution:
    """A request for the next token's log-probabilities. It is answered by a tensor of [vocab]."""

    state: State


@dataclass(frozen=True)
class Divergence:
    """A request to compare two predictions. It is answered by KL(reference ‖ state) of the next token, in nats."""

    state: State
    reference: State


@dataclass(frozen=True)
class CacheDistance:
    """A request to compare two caches.

    It is answered, per layer that keeps anything, by the relative distance between two states' K/V at `indices`.
    """

    state: State
    reference: State
    indices: range


@dataclass(frozen=True)
class CacheRead:
    """A request for cached tensors.

    It is answered, for each of `layers`, by the keys and the values at `indices`: tensors of [kv_heads, tokens, width].
    A recurrent layer gives its input, as [1, tokens, hidden], after any keys and values that it has.
    """

    state: State
    indices: range | tuple[int, ...]
    layers: tuple[int, ...]


@dataclass(frozen=True)
class SnapshotRead:
    """A request for a hybrid's `RecurrentStates` after the state's first `length` tokens."""

    state: State
    length: int


@dataclass(frozen=True)
class Attention:
    """A request for attention weights.

    It is answered by how much the fresh tokens at `indices` attend to each of `regions`.

    That is a tensor of [tokens, layers, query heads, regions].
    """

    state: State
    indices: range
    regions: tuple[range, ...]


Query = Score | Generate | TopTokens | Distribution | Divergence | CacheDistance | CacheRead | SnapshotRead | Attention


def choice(log_probs: tuple[float, ...]) -> tuple[float, float]:
    """The log-odds of the first of two candidates, and the probability of both together."""
    first, second = log_probs
    return first - second, math.exp(first) + math.exp(second)
