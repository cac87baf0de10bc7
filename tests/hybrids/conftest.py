from functools import cache

import pytest

from tests.engine.bench import Bench
from tests.hybrids.oracle import Uncached


@pytest.fixture(scope="package")
def hybrid(tiny):
    """`hybrid(family)` is a loaded tiny hybrid, whose oracle uses no cache."""

    @cache
    def load(family=None):
        # Without a family it has no real template, which a bare GPU machine would lack.
        folder = tiny(family) if family else tiny("qwen3_5_text", real="")
        bench = Bench(folder)
        bench.oracle = Uncached(folder)
        return bench

    yield load
    load.cache_clear()
