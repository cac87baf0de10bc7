import logging

import pytest


@pytest.fixture
def transformers_log(caplog):
    """transformers' messages do not reach the root logger, where pytest listens."""
    logger = logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
