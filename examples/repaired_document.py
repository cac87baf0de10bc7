"""Repair a stale document by encoding a few of its tokens again: a window at its start, or scattered ones.

This shows a method, and claims no finding. Usage: python repaired_document.py [MODEL]
"""

import random
import sys

import kvsplice

model = kvsplice.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32")
document = (
    "The meeting will be held in that city, in the hall by the river. Guests should book their own trains, and "
    "rooms are kept for them near the station. The city's mayor will open the meeting at nine."
)
stale = model.conversation(["Our host city is Paris.", "Noted.", document, "Noted."]).edit(0, "Our host city is Rome.")
length, budget = int((stale.tokens().turn == 2).sum()), 8

states = {
    "stale": stale,
    "a window": stale.refresh(2, range(budget)),
    "scattered tokens": stale.refresh(2, random.Random(0).sample(range(length), budget)),
    "the whole document": stale.refresh(2),
    "recomputed": stale.recomputed(),
}
found = model.log_probs_all(states.values(), "Where is the meeting? One word.", ["Rome", "Paris"])
for name, log_probs in zip(states, found, strict=True):
    print(f"{name}: Rome against Paris {log_probs['Rome'] - log_probs['Paris']:.3f}")
