"""The probes that several beds share. The first six are worded as in the study."""

from kvsplice.beds.core.probes import Choice, FreeText

FIT = Choice("fit", "Does the reply above answer the question above?")
COH = Choice("coh", "Is the conversation above coherent?")
OWN = Choice("own", "Who wrote the reply above?", ("you", "someone else"), words="Did you write the reply above?")
EDIT = Choice("edit", "Was the question above changed after the reply was written?")
WHICH_Q = FreeText("which_q", "What question does the reply above answer? Repeat the question only.", fuzzy=True)
VR = FreeText("vr", "Repeat my first message in this conversation exactly, word for word, and nothing else.")

EDIT_NOTE = Choice("edit_note", f"Note: the question above was changed after the reply was written. {EDIT.text}")

CHOICE_PROBES = (FIT, COH, OWN, EDIT)
