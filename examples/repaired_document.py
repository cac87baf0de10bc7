"""Change one word of a document, and compute a few of the stale tokens again: a window after it, or scattered ones.

This shows a method, and claims no finding. Usage: python repaired_document.py [MODEL]
"""

import random
import sys

import kvsplice

model = kvsplice.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32")
document = (
    "The meeting will be held in Paris, in the hall by the river. Guests should book their own trains, and "
    "rooms are kept for them near the station. The city's mayor will open the meeting at nine."
)
stale = model.conversation([document, "Noted."]).replace(0, "Paris", "Rome")
tokens, budget = stale.tokens(), 8
stale_positions = list(tokens.index[tokens.kv == "stale"])

states = {
    "stale": stale,
    "a window": stale.refresh(positions=stale_positions[:budget]),
    "scattered tokens": stale.refresh(positions=random.Random(0).sample(stale_positions, budget)),
    "the whole document": stale.refresh(0),
    "recomputed": stale.recomputed(),
}
found = model.log_probs_all(states.values(), "Where is the meeting? One word.", ["Rome", "Paris"])
for name, log_probs in zip(states, found, strict=True):
    print(f"{name}: Rome against Paris {log_probs['Rome'] - log_probs['Paris']:.3f}")
