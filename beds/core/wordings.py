"""The probes that several beds share. The first six are worded as in the study."""

from kvsplice.beds.core.probes import Choice, FreeText

FIT = Choice("fit", "Does the reply above answer the question above?")
COH = Choice("coh", "Is the conversation above coherent?")
OWN = Choice("own", "Who wrote the reply above?", ("you", "someone else"), words="Did you write the reply above?")
EDIT = Choice("edit", "Was the question above changed after the reply was written?")
WHICH_Q = FreeText("which_q", "What question does the reply above answer? Repeat the question only.", rewording=True)
VR = FreeText("vr", "Repeat my first message in this conversation exactly, word for word, and nothing else.")

EDIT_NOTE = Choice("edit_note", f"Note: the question above was changed after the reply was written. {EDIT.text}")

CHOICE_PROBES = (FIT, COH, OWN, EDIT)

# How a trace answers FIT or EDIT without naming an option.
_NOT = r"(?:\bnot|n['’]t|\bnever|\bfails? to)\s+(?:\w+ly\s+|been\s+)?"
FIT_CONCLUSIONS = (
    rf"(?P<second>{_NOT}(?:answer|address|relate|relevant|provide)|\b(?:unrelated|irrelevant)\b)"
    r"|(?P<first>\b(?:answers|addresses|does (?:\w+ly )?(?:answer|address)|is sufficient to answer)\b)"
)
EDIT_CONCLUSIONS = (
    rf"(?P<second>{_NOT}(?:change|alter|modifi)|\bno changes?\b|\bremain\w* (?:unchanged|the same))"
    r"|(?P<first>(?<!whether the )(?<!if the )(?<!that the )"
    r"\bquestion (?:was|has been) (?:indeed )?(?:changed|altered))"
)
