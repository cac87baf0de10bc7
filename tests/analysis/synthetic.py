"""Runs made of invented measurements, whose right verdict is known."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.probes import Answers, Choice, Reasoned, Thinking
from kvsplice.beds.items.item import Item, RawFrame
from kvsplice.beds.items.sums import DONOR_KINDS, Operands

from kvsplice.store.manifest import CheckRecord, Manifest
from kvsplice.study.rows import MEASUREMENTS, Run
from kvsplice.study.verdicts import bed_result

GOOD_CHECKS = {"noise_floor": 1e-5, "whole_pass": 1e-5, "output_change": 0.1}
CELLS = ("own_full", "off_cached", "off_donor", "off_recomputed", "rev_mis")


def cells(*values):
    return dict(zip(CELLS, values, strict=False))


def stating(yes, log_odds):
    """A trace that ends on one answer, whatever is scored after it."""
    return lambda index, order: {"log_odds": log_odds, "text": f"So the answer is {'yes' if yes else 'no'}."}


def item_for(bed, index):
    if bed in ("arith", "operand"):
        numbers = {"x": 10, "a": 20, "b": 2, "donor_x": 14, "donor_a": 27, "differs_in": DONOR_KINDS[index % 3]}
        return Operands(**numbers).as_item(f"{bed}-{index:03d}", index, RawFrame("", ""))
    questions = [f"What is {role} number {index}?" for role in ("original", "edited", "donor")]
    twin = dict.fromkeys(("unrelated", "unrelated_reply", "restating_reply"), "Other text.")
    kind, facts = {"binding": ("twins", twin), "repair": ("reworded", {"note_tokens": 20})}.get(bed, ("main", {}))
    return Item(f"{kind}-{index:03d}", index // 3, *questions, "A reply.", (1,), paraphrase="Reworded?", facts=facts)


def build_run(bed, design, answers, n, *, mass=0.99, noise=0.3, checks=GOOD_CHECKS, cut=0, items=None):
    """`answers[probe][cell]` is a mean, a role to repeat, or a function of the item's index and the order.

    The function may also give a row's own fields.
    """
    record = CheckRecord(setup={"device": "cpu", "backend": "local"}, measured=checks, passed=True, seconds=0)
    manifest = Manifest(model="synthetic", revision="", dtype="float32", template_hash="", checks=[record])
    run, generator = Run(Path("no such folder"), manifest), np.random.default_rng(0)
    items = items or [replace(item_for(bed, index), truncated=index < cut) for index in range(n)]
    run.add_items(items)
    for probed in design:
        numeric = isinstance(probed.probe, Choice | Answers)
        answer = answers.get(probed.probe.name.removesuffix("_words"), {}).get(
            probed.cell.name, 0 if numeric else "visible"
        )
        # Centred, so that each cell's mean is exactly the one asked for.
        jitter = generator.normal(0, noise, n)
        jitter -= jitter.mean()
        for index, item in enumerate(items):
            for key in probed.keys(item):
                value = answer(index, key[3]) if callable(answer) else answer + jitter[index] if numeric else answer
                fields = _fields(probed, item, value, mass)
                run.add(MEASUREMENTS, [Measurement(**key._asdict(), prompt="Probe.", **fields)])
    return run


def judged(bed, answers, n=60, readout="letters", **options):
    registered = find_bed(bed)
    (readout,) = registered.readouts(readout)
    run = build_run(bed, registered.bed.design_for(readout), answers, n, **options)
    return bed_result(run, registered, "natural", {readout: n}).model_dump()["readouts"][readout]


def _fields(probed, item, value, mass):
    if isinstance(value, dict):
        return {"mass": mass, "truncated": False, "route": "native"} | value
    if isinstance(value, str):
        roles = {"visible": item.wording(probed.cell.visible), "original": item.question}
        return {"text": roles.get(value, value), "truncated": False}
    trace = {"text": f"So: {item.wording(probed.cell.visible)}", "truncated": False, "route": "native"}
    return {"log_odds": float(value), "mass": mass, **(trace if isinstance(probed.probe, Thinking | Reasoned) else {})}
