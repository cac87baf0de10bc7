from functools import cache

import pytest

from tests.engine.bench import Bench
from tests.hybrids.oracle import Uncached


@pytest.fixture(scope="package")
def hybrid(tiny):
    """`hybrid(family)` is a loaded tiny hybrid, whose oracle uses no cache."""

    @cache
    def load(family="qwen3_5_text"):
        bench = Bench(tiny(family))
        bench.oracle = Uncached(tiny(family))
        return bench

    yield load
    load.cache_clear()
