"""`splice.py` and its jobs travel to NDIF, which restricts what they may hold."""

import ast
from pathlib import Path

from kvsplice.interventions import splice
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.queries import CacheDistance, Closing, Divergence, Generate
from kvsplice.interventions.states import Part, Span, State

# On the import allow-list of older NDIF servers.
ALLOWED = {"collections", "math", "numpy", "torch", "typing"}


def test_splice_imports_only_what_older_servers_allow():
    nodes = list(ast.walk(ast.parse(Path(splice.__file__).read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    # nnsight ships functions one by one, so the __future__ line stays behind and only keeps annotations as text.
    assert {name.partition(".")[0] for name in imported} - {"__future__"} <= ALLOWED


def test_jobs_and_outputs_are_plain_values(bench):
    model, source = bench(), State((5, 6, 7, 8))
    state = State((9, 7, 8, 9), (Span(1, 2, source, 2), Span(1, 1, source, 0, Part(layers=(1,), heads=(0,)))))
    queries = [
        model.score(state),
        Generate(state, 2, (3,), Closing((4,), (5,), (6, 7))),
        Divergence(state, source),
        CacheDistance(state, source, range(1, 3)),
    ]
    job = Plan(model.architecture, queries).job(model.backend.limits)
    for value in (job, model.backend.execute(job)):
        assert ast.literal_eval(repr(value)) == value
