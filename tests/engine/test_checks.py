"""The splice checks pass on a right splice, and notice one that does nothing."""

import pytest
from kvsplice.interventions.checks import measure_splice
from kvsplice.interventions.execution import interpreter

from tests.engine.bench import TOLERANCE, VISIBLE, slow
from tests.tiny import FAMILIES

ERRORS = ("noise_floor", "self_splice", "whole_pass", "span_to_source", "span_layer_0", "decoding", "moved_keys")
QUICK = ("plain", "gpt2", "deepseek_v3", "gemma4")


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {}) if family in QUICK else slow(family, {}) for family in FAMILIES), ("plain", {"template": False})],
    ids=str,
)
def test_a_right_splice_passes(bench, family, options):
    model = bench(family, **options)
    measured = measure_splice(model.engine(), model.chat)
    assert ("moved_keys" in measured) == (family != "gpt2")
    assert {name: value for name, value in measured.items() if name in ERRORS and not value < TOLERANCE / 10} == {}
    assert measured["span_above_layer_0"] > VISIBLE
    assert measured["output_change"] > 1e-6


def test_a_splice_that_does_nothing_fails(bench, monkeypatch):
    model = bench()
    monkeypatch.setattr(interpreter, "overwrite", lambda run, step: None)
    measured = measure_splice(model.engine(), model.chat)
    assert min(measured[name] for name in ("whole_pass", "span_to_source", "span_layer_0", "moved_keys")) > VISIBLE
