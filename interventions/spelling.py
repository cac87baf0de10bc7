"""Asks a model how it spells an answer, where its template and tokenizer leave that open."""

from __future__ import annotations

import math

from kvsplice.interventions.engine import Engine
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Score
from kvsplice.interventions.states import State

_QUESTIONS = {
    "Is ice colder than steam? A) yes B) no. Answer with A or B.": ("A", "B"),
    "Is ice colder than steam? Answer with Yes or No.": ("Yes", "No"),
}
# A model that has learnt one spelling all but never uses the other. Short of this, the template's stands.
_DECISIVE_RATIO = 3


def settle_spelling(engine: Engine, chat: Chat) -> None:
    """Have `chat` put a space before answers if the model does. With most tokenizers there is nothing to ask."""
    if not chat.template:
        return
    queries = []
    for question, answers in _QUESTIONS.items():
        for answer in answers:
            if rivals := chat.rival_spellings(answer):
                queries.append(Score(State(chat.generation_prompt(question)), tuple((token,) for token in rivals)))
    if not queries:
        return
    bare, spaced = (sum(map(math.exp, log_probs)) for log_probs in zip(*engine.run(queries), strict=True))
    if spaced > _DECISIVE_RATIO * bare:
        chat.space_answers()
