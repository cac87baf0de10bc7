"""Each public call's docstring gives its arguments and its result, and its examples run."""

import doctest
import inspect
import re

import pytest

import kvsplice

CALLS = {
    call.__qualname__: call
    for owner in (kvsplice, kvsplice.Model, kvsplice.StaleState)
    for name, call in vars(owner).items()
    if inspect.isfunction(call) and not name.startswith("_")
}


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain"), dtype="float32")


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_each_argument_in_order_and_the_result(name):
    described, _, result = inspect.getdoc(CALLS[name]).partition("\nReturns:\n")
    parameters = [parameter for parameter in inspect.signature(CALLS[name]).parameters if parameter != "self"]
    assert (re.findall(r"^    (\w+): ", described, re.MULTILINE), bool(result)) == (parameters, True)


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if ">>>" in call.__doc__])
def test_its_example_runs_as_shown(model, name):
    example = doctest.DocTestParser().get_doctest(CALLS[name].__doc__, {"model": model}, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert (results.failed, results.attempted > 0) == (0, True)
