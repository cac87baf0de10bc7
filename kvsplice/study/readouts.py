"""A quick look at which readouts a model can do at all, where cache and text agree."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import cross
from kvsplice.beds.core.cells import OFF_RECOMPUTED, OWN_FULL
from kvsplice.beds.core.wordings import FIT, VR
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.errors import KvspliceError
from kvsplice.runner.handle import ModelHandle
from kvsplice.runner.progress import step
from kvsplice.store.manifest import Manifest
from kvsplice.study.measuring import ItemWork, measure_items
from kvsplice.study.rows import Run

_ITEMS = 9
_CELLS = (OWN_FULL, OFF_RECOMPUTED)
# Point estimates on a few items, at the levels of the `fit` and `vr` gates. They decide nothing.
_MASS, _TEXT_EFFECT, _COPIED = 0.5, 1.0, 0.5


def try_readouts(handle: ModelHandle) -> list[dict[str, Any]]:
    chat = handle.chat
    try:
        chat.require_template()
    except KvspliceError as error:
        return [{"readout": "chat beds", "usable": False, "evidence": str(error)}]
    drawn = QUESTIONS.draw(chat, Sampling(built_in_pool()), _ITEMS).items
    with tempfile.TemporaryDirectory() as empty:
        run = Run(Path(empty), Manifest(**handle.identity(handle.dtype)))
    design = list(cross(_CELLS, FIT, FIT.read_as("words"), VR))
    measure_items(run, handle.engine, chat, [ItemWork(item, design) for item in drawn], step)

    findings = []
    for readout in ("letters", "words"):
        analysis = Analysis(list(run.items.values()), run.rows, readout)
        mass = min(float(np.median(analysis.field("mass", FIT, cell))) for cell in _CELLS)
        effect = float(analysis.gap(FIT, *_CELLS).mean())
        evidence = (
            f"the two allowed answers get {mass:.2f} of the probability (needs {_MASS:g}); a real edit moves the "
            f"answer on fit by {effect:.2f} nats (needs {_TEXT_EFFECT:g}), on {_ITEMS} items"
        )
        findings.append((readout, mass >= _MASS and effect >= _TEXT_EFFECT, evidence))
    copied = min(int(analysis.gives("visible", VR, cell).sum()) for cell in _CELLS)
    findings.append(
        (
            "free text",
            copied >= _COPIED * _ITEMS,
            f"copies the question in {copied} of {_ITEMS} items (needs {math.ceil(_COPIED * _ITEMS)})",
        )
    )
    route = "has a thinking mode" if chat.thinking_mode else "none: `think` falls back on prompted reasoning"
    findings.append(("own thinking mode", chat.thinking_mode is not None, route))
    return [{"readout": name, "usable": usable, "evidence": evidence} for name, usable, evidence in findings]


def remedy(readouts: list[dict[str, Any]]) -> str:
    """What to do about those that `try_readouts` found unusable. Empty if the study's own will do."""
    usable = {own["readout"]: own["usable"] for own in readouts}
    steps = []
    if usable.get("letters") is False:
        steps.append(
            "Give beds --readout words, which asks for Yes or No in place of A or B."
            if usable["words"]
            else "Beds that ask for a choice will fail their controls: choose a larger --model."
        )
    if usable.get("free text") is False:
        steps.append("Beds that ask for a copy, such as vr, need a larger --model.")
    return " ".join(steps)
