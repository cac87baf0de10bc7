from functools import cache

import pytest

from tests.engine.bench import Bench
from tests.tiny import SMOL


@pytest.fixture(scope="package")
def bench(tiny):
    """`bench(family, **options)` is a loaded tiny model, or SmolLM2 for "smol"."""
    load = cache(Bench)
    yield lambda family="plain", **options: load(SMOL if family == "smol" else tiny(family, **options))
    load.cache_clear()
