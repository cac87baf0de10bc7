"""What the loading tests share: plain transformers readings, and ways to alter a model's folder."""

import json
import shutil

import torch
from kvsplice.interventions.queries import Score
from kvsplice.interventions.states import State
from safetensors.torch import load_file, save_file

from kvsplice.runner.handle import ModelHandle, ModelOptions
from tests.tiny import DEVICE

IDS, TOKENS = tuple(range(20, 32)), (7, 40, 90)


def handle_of(folder):
    return ModelHandle(ModelOptions(str(folder), dtype="float32", device=DEVICE))


def engine_reading(handle):
    return list(handle.engine.run([Score(State(IDS), tuple((token,) for token in TOKENS))])[0])


def plain_reading(module):
    with torch.no_grad():
        return module(torch.tensor([IDS])).logits[0, -1].log_softmax(-1)[list(TOKENS)].tolist()


def altered(source, folder, weights=lambda stored: stored, **settings):
    """A copy of `source`, whose stored tensors go through `weights`, with `settings` in its config."""
    shutil.copytree(source, folder)
    save_file(weights(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    update_json(folder / "config.json", **settings)
    return folder


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
