"""Shipped code and its jobs travel to NDIF, which restricts what they may hold."""

import ast
from pathlib import Path

import pytest
from kvsplice.interventions.backends.ndif.backend import SHIPPED_MODULES
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.queries import CacheDistance, Closing, Divergence, Generate
from kvsplice.interventions.states import Part, Span, State

# On the import allow-list of older NDIF servers.
ALLOWED = {"collections", "math", "numpy", "torch", "typing"}


@pytest.mark.parametrize("module", SHIPPED_MODULES, ids=lambda module: module.__name__)
def test_shipped_code_imports_only_what_older_servers_allow(module):
    body = ast.parse(Path(module.__file__).read_text()).body
    run = [node for node in body if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")]
    nodes = [node for statement in run for node in ast.walk(statement)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    # nnsight ships functions one by one, so the __future__ line stays behind and only keeps annotations as text.
    assert imported - {"__future__", *(shipped.__name__ for shipped in SHIPPED_MODULES)} <= ALLOWED
    assert not any(isinstance(node, ast.ClassDef) for node in nodes)


def test_an_unknown_step_is_an_error(bench):
    job = Plan(bench().architecture).job(bench().backend.limits)
    with pytest.raises(ValueError, match="unknown step 'twist'"):
        bench().backend.execute({**job, "steps": [{"op": "twist", "reads": [0, 0]}]})


def test_a_cache_with_other_heads_than_the_config_is_not_spliced_by_head(bench):
    model, source = bench(), State((5, 6, 7))
    state = State((9, 6, 7, 8), (Span(1, 2, source, 1), Span(1, 2, State((4, 6, 7)), 1, Part(heads=(0,)))))
    job = Plan(model.architecture, [model.score(state)]).job(model.backend.limits)
    with pytest.raises(ValueError, match="split by head"):
        bench(num_key_value_heads=1).backend.execute(job)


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
