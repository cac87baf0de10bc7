"""Edits of a conversation, and what llama.cpp's rule makes of each."""

from kvsplice.client.filler import passage

BOAT = ("My boat is called Heron.", "That is a fine name.")
OVEN = ("The oven runs hot, so I bake at a lower setting.", "That should keep the crust from burning.")
TRAIN = ("I take the early train to the coast on Fridays.", "It must be quiet at that hour.")
PIANO = ("Our piano has not been tuned since the move.", "A tuner could put that right in an hour.")
ASK = "What is my boat called?"
LONG = (passage(256, "7"), "I have read it.")

# Per case: N, the cached turns, the visible turns, and how many stretches the server should move.
CASES = {
    "first exchange deleted": (8, (*BOAT, *OVEN), (*OVEN, ASK), 1),
    "middle exchange deleted": (8, (*TRAIN, *BOAT, *OVEN), (*TRAIN, *OVEN, ASK), 1),
    "two exchanges deleted together": (8, (*BOAT, *TRAIN, *OVEN), (*OVEN, ASK), 1),
    "two exchanges deleted apart": (8, (*BOAT, *OVEN, *TRAIN, *PIANO), (*OVEN, *PIANO, ASK), 2),
    "a sentence deleted": (8, (f"{OVEN[0]} {BOAT[0]}", OVEN[1]), (*OVEN, ASK), 1),
    "a word deleted": (8, ("My old boat is called Heron.", BOAT[1]), (*BOAT, ASK), 1),
    "exchanges swapped": (8, (*BOAT, *OVEN), (*OVEN, *BOAT, ASK), 1),
    "a deletion, then an edit": (8, (*BOAT, *OVEN, *TRAIN, *PIANO), (*OVEN, "Hello.", TRAIN[1], *PIANO, ASK), 1),
    "the whole prompt is in the cache": (8, (*BOAT, *OVEN, ASK, "Heron."), (*OVEN, ASK), 1),
    "a word replaced": (8, (*BOAT, *OVEN), ("My boat is called Plover.", BOAT[1], *OVEN, ASK), 0),
    "an exchange inserted": (8, (*BOAT, *OVEN), (*TRAIN, *BOAT, *OVEN, ASK), 0),
    "rolled back": (8, (*OVEN, *BOAT), (*OVEN, ASK), 0),
    "only added to": (8, BOAT, (*BOAT, ASK), 0),
    "asked again": (8, (*BOAT, ASK, "Heron."), (*BOAT, ASK), 0),
    "a long stretch kept": (256, (*BOAT, *LONG), (*LONG, ASK), 1),
    "a stretch too short to keep": (256, (*BOAT, *OVEN), (*OVEN, ASK), 0),
}
