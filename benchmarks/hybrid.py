"""Times `bed fit` against the baseline, on a hybrid with random weights: `python -m benchmarks.hybrid`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click
import torch
from kvsplice.beds.catalogue import find_bed
from kvsplice.interventions.backends.devices import resolve_device
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import Commands
from benchmarks.task import task_of
from kvsplice.store.run import Run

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
def main(items: int, device: str | None) -> None:
    device = resolve_device(device)
    with tempfile.TemporaryDirectory() as scratch:
        parameters = save_hybrid(folder := Path(scratch) / "hybrid")
        click.echo(f"{parameters / 1e6:.0f}M parameters in float32 on {device}, {torch.get_num_threads()} threads")
        commands, chat = Commands(Path(scratch), str(folder), device), Chat(open_checkpoint(str(folder)))
        ours = commands.bed("fit", items, "float32")
        seconds, _ = commands.baseline(
            task_of(Run.read(ours.folder), find_bed("fit").bed.design, chat, "float32", device)
        )
    click.echo(f"kvsplice is {seconds / ours.seconds:.2f} times as fast.")


if __name__ == "__main__":
    main()
