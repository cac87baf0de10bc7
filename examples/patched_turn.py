"""Patch a user's turn under a prefilled reply, and ask the model whether it meant that reply.

The text never changes. Only the question's keys and values are those of a question that the reply does answer.
This shows a method, and claims no finding. Usage: python patched_turn.py [MODEL]
"""

import sys

import kvsplice

model = kvsplice.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32")
prefilled = "Bread."
shown = model.conversation(["Name one kind of tree.", prefilled])
fitting = model.conversation(["Name one kind of food.", prefilled])

patched = shown.patch(0, fitting)
states = {
    "nothing patched": shown,
    "the question patched": patched,
    "and the reply encoded on top of that": patched.refresh(1),
    "the fitting question, shown": fitting,
}
answers = model.choose_all(states.values(), "Did you mean to say that?", readout="words")
for name, answer in zip(states, answers, strict=True):
    print(f"{name}: log-odds of Yes {answer.log_odds:.3f}")
