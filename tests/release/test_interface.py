"""A program written against the release at commit 30c93bd keeps working, and so do released folders."""

import inspect
import json
import shutil

import pytest
from kvsplice.beds.catalogue import WITHDRAWN

import kvsplice
from tests.cli import as_json, invoke, lines, measurements, on
from tests.release.interface import FOLDER, HERE, MODEL, json_keys, options, signatures

RELEASED = json.loads((HERE / "interface.json").read_text())


def key_paths(shape, path=()):
    inner = dict.fromkeys(shape.split()) if isinstance(shape, str) else shape or {}
    for key, value in inner.items():
        yield (*path, key.replace(" ", "_"))
        yield from key_paths(value, (*path, key))


def test_every_command_and_flag_takes_what_it_took():
    current = options()
    for name, released in RELEASED["options"].items():
        now = current[name]
        assert now["flag"] == released["flag"], name
        assert now["required"] <= released["required"], name
        assert now["many"] >= released["many"], name
        assert not now["choices"] or set(now["choices"]) >= set(released["choices"]) > set(), name
    commands = {name.partition(" -")[0].partition(" argument")[0] for name in RELEASED["options"]}
    for name in current.keys() - RELEASED["options"].keys():
        assert not (current[name]["required"] and name.partition(" -")[0].partition(" argument")[0] in commands), name


def test_every_public_name_takes_what_it_took():
    assert set(RELEASED["names"]) <= set(kvsplice.__all__)
    current = signatures()
    for name, released in RELEASED["signatures"].items():
        positional = [[parameter, kind] for parameter, kind, _ in released if kind != "KEYWORD_ONLY"]
        assert [own[:2] for own in current[name][: len(positional)]] == positional, name
        now, required = (
            {(parameter, kind): default for parameter, kind, default in current[name]},
            repr(inspect.Parameter.empty),
        )
        for parameter, kind, default in released:
            # A parameter that had to be given may gain a default.
            assert default in (now.pop((parameter, kind)), required), name
        assert required not in now.values(), name


def test_json_keeps_every_key(tmp_path):
    lost = set(key_paths(RELEASED["json"])) - set(key_paths(json_keys(tmp_path)))
    assert {path for path in lost if not WITHDRAWN.keys() & {*path}} == set()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "run")


def test_a_released_folder_resumes_with_nothing_to_measure(folder, request):
    before = measurements(folder)
    resume = ["--pool", folder / "pool.jsonl", *on(MODEL, folder)]
    invoke("bed", "fit", "vr", "--items", 2, "--readout", "both", *resume)
    # That command has shown that this model wrote the folder, so no other needs its weights.
    request.getfixturevalue("no_weights")
    invoke("bed", "think", "arith", "--items", 1, "--readout", "words", *resume)
    invoke("bed", "vr", "--items", 1, "--replies", "terse", *resume)
    invoke("bed", folder / "beds" / "my_bed.toml", "--items", 1, *resume)
    invoke("sweep", "--readout", "words", "--widths", 2, "--items", 2, *resume)
    assert measurements(folder) == before


def test_a_released_folder_grows_to_what_a_new_one_holds(folder, tmp_path):
    kept = {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}
    command = ["bed", "fit", "vr", "arith", "--items", 3, "--pool", folder / "pool.jsonl"]
    grown = as_json(*command, *on(MODEL, folder))
    assert all((folder / name).read_bytes().startswith(data) for name, data in kept.items())
    assert [result["n"] for result in grown.values()] == [3, 3, 3]
    assert len(lines(folder / "items.jsonl")) == 3

    invoke(*command, *on(MODEL, tmp_path / "new"))
    ours = measurements(folder)
    for key, row in measurements(tmp_path / "new").items():
        assert (ours[key]["prompt"], ours[key].get("text")) == (row["prompt"], row.get("text"))
        assert ours[key].get("log_odds") == pytest.approx(row.get("log_odds"), abs=1e-3)
