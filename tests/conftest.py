import gc
import os

import pytest

from tests.cli import invoke, on
from tests.tiny import build

# The client's default host is the public service, which no test may reach.
if os.environ.get("KVSPLICE_ISOLATED") != "1":
    os.environ["NDIF_HOST"] = "http://127.0.0.1:9"


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks all of torch and transformers again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Qwen3's real vocabulary makes every pass of a tiny model slow, and running every bed takes most of a minute."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_template = "real" in given or "real_templates" in item.path.name
        real_vocabulary = not is_template and "qwen3" in map(str, given.values())
        if real_vocabulary or "everything" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def away_from_the_users_cache(tmp_path_factory):
    os.environ["KVSPLICE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def passed_folder(tmp_path_factory, monkeypatch):
    """The folder of passed proofs and checks. No test relies on what another has passed."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KVSPLICE_CACHE", str(folder))
    return folder / "passed"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **options)` is the folder of `tests.tiny.build`, made once. Do not write to it."""
    folders = {}

    def folder(family, **options):
        key = repr((family, sorted(options.items())))
        if key not in folders:
            folders[key] = build(family, tmp_path_factory.mktemp("model") / f"tiny-{family}", **options)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def everything(tiny, tmp_path_factory):
    """A folder in which every bed has run on a random model. Copy it before writing to it."""
    out = tmp_path_factory.mktemp("everything") / "run"
    invoke("bed", "all", "--items", 30, "--readout", "words", *on(tiny("plain"), out))
    return out


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any weights are loaded."""
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
