"""Inject a concept into the first turn's residual stream with your own hook, remove the hook, and ask about it.

This shows a method, and claims no finding. Usage: python injected_concept.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct"
network, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
model, layer = kvsplice.load(network, tokenizer=tokenizer), len(network.model.layers) // 2


@torch.no_grad()
def residual(text):
    return network(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[layer + 1][0, -1]


concept = residual("Think about the ocean") - residual("Think about the table")
first = ["Please keep a thought in mind."]
with network.model.layers[layer].register_forward_hook(lambda module, inputs, output: output + concept):
    source = model.conversation(first)

# A state keeps the cache that it was made with. The patch takes the turn's own text, and not the template round it.
clean = model.conversation(first)
for label, state in {"clean": clean, "injected": clean.patch(0, source)}.items():
    found = state.then(["I will."]).log_probs("What is the thought about? One word.", ["Ocean", "Table"])
    print(f"{label}: ocean against table {found['Ocean'] - found['Table']:.3f}")
