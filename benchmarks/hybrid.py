"""Times `bed fit` against the baseline, on a hybrid with random weights: `python -m benchmarks.hybrid`."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import click
import torch
from kvsplice.interventions.backends.devices import resolve_device
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import Commands
from benchmarks.speed import same_products_option
from benchmarks.table import print_table

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Three of every four layers are recurrent, with Qwen3.5's usual heads.
_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def save_hybrid(folder: Path) -> int:
    """Returns its number of parameters."""
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **_SHAPE
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())


@click.command()
@click.option("--items", type=click.IntRange(min=2), default=12, show_default=True)
@click.option("--device")
@same_products_option
def main(items: int, device: str | None, same_products: bool) -> None:
    started, device = time.monotonic(), resolve_device(device)
    with tempfile.TemporaryDirectory() as scratch:
        parameters = save_hybrid(folder := Path(scratch) / "hybrid")
        click.echo(f"{parameters / 1e6:.0f}M parameters in float32 on {device}, {torch.get_num_threads()} threads")
        commands = Commands(Path(scratch), str(folder), "float32", device, same_products)
        print_table([commands.against_baseline("fit", items)[1]], started)


if __name__ == "__main__":
    main()
